"""The commands: a soak, `--from`, the differential, and records that are old or forged."""

from pathlib import Path

import pytest
from command import gpuwitness as command
from stored import verify_stored

import gpuwitness
from gpuwitness.core import limits
from gpuwitness.evidence.journal import Journal
from gpuwitness.evidence.record import open_record
from gpuwitness.features.bench import plan
from gpuwitness.features.bench.kind import BENCH
from gpuwitness.hosts.sim import bench_faults
from gpuwitness.hosts.sim.card import Card
from gpuwitness.workloads.bench.spec import Copy, Product

PRODUCT = Product(seed=plan.COMMON_SEED, format="bf16", side=64, depth=64)
SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_soak_counts_its_checks_and_plots_the_card():
    ran = command("bench", "sim:honest", "--soak", "31 s", "--out", "soak.gwr")
    assert ran.code == 0
    assert all(word in ran.out for word in ("(simulated)", "Temperature", "Power", "Clock", "█"))
    again = command("verify", "soak.gwr", "--allow-simulated", "--json").json
    soak, claims = again["cards"][0]["soak"], {each["name"]: each["value"] for each in again["claims"]}
    times_s = [sample["time_s"] for sample in soak["samples"]]
    assert times_s == sorted(times_s)
    assert 31 <= times_s[-1] < 32
    assert (claims["card 0 soak checks"], claims["card 0 soak errors"]) == (soak["checks"], 0)
    assert soak["checks"] == soak["samples"][-1]["checks"] > 100
    assert "holds no card's measurements" in command("bench", "cpu", "--from", "soak.gwr").err


@pytest.mark.parametrize("target", ["sim:power-capped", "CPU"])
def test_every_transferable_output_is_rebuilt(honest, target):
    ran = command("bench", target, "--from", honest.record, "--json")
    rebuilt = {each["name"]: each for each in ran.json["rebuilt"]}
    assert (ran.code, len(rebuilt)) == (0, len(honest.cards[0].measurements))
    assert rebuilt.pop("atomics of floats")["bits"] == "not comparable"
    assert {(each["bits"], each["share"]) for each in rebuilt.values()} == {("same", 1)}
    if target != "CPU":
        assert all(each["residuals"][0] == each["residuals"][1] for each in rebuilt.values())
    shown = command("verify", ran.json["record"], "--allow-simulated")
    assert (shown.code, "Beside the earlier record" in shown.out) == (0, True)


def test_a_wrong_last_bit_shows_in_a_differential_and_in_a_rebuild(run):
    good, bad = (run(each, workloads=[PRODUCT]).record for each in (Card(), bench_faults.WrongLastBit))
    ran = command("compare", good, bad)
    assert (ran.code, "first in rows 16 to 31" in ran.out) == (1, True)
    on_cpu = gpuwitness.bench("cpu", source=bad)
    assert (on_cpu.verdict, on_cpu.rebuilt[0].rows) == ("fail", (16, 31))
    on_card = gpuwitness.bench("sim:honest", source=bad)
    assert (on_card.verdict, on_card.cards[0].verdict) == ("fail", "pass")
    assert on_card.cards[0].measurements[0].recomputed > 16 * 64


def test_the_differential_is_zero_in_bits_and_not_in_rate(run):
    fast, slow = (run(Card(speed=speed), workloads=[PRODUCT]).record for speed in (1, 0.6))
    ran = command("compare", fast, slow, "--json")
    (difference,) = ran.json["differences"]
    assert (ran.code, ran.json["simulated"], difference["bits"]) == (0, True, "same")
    assert difference["rates"] == pytest.approx([620, 372])
    other = run(Card(name="A", capability=(8, 0), profile="ampere"), workloads=[PRODUCT]).record
    assert command("compare", fast, other).code == 4


def test_a_cpu_says_how_much_of_a_large_output_it_rebuilt(run, monkeypatch):
    record = run(Card(), workloads=[PRODUCT]).record
    monkeypatch.setattr(limits, "REBUILD_WORK", PRODUCT.work // 4)
    said = " ".join(command("bench", "cpu", "--from", record).out.split())
    assert all(words in said for words in ("same in 25%", "only in part"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("cpu",), "name that record with --from"),
        (("sim:honest", "--soak", "soon"), "such as 90s"),
        (("sim:honest", "--soak", "1m", "--from", "x"), "not both"),
        (("sim:honest", "--from", "absent.gwr"), "absent.gwr"),
        (("cpu", "--from", SAMPLES / "products-1.gwr"), "holds no card's measurements"),
    ],
)
def test_bad_usage_is_named_and_leaves_no_record(arguments, words):
    ran = command("bench", *arguments)
    assert (ran.code, words in ran.err, list(Path().iterdir())) == (2, True, [])


def forged(record, change, twice=None):
    """The record as its signer could rewrite it: `change` gives each entry's value, or ... to drop it."""
    with open_record(record) as old, Journal("forged.gwr", BENCH, simulated=True) as new:
        copies = {}
        for entry in old.entries():
            parents, value = [copies.get(each) for each in entry.parents], change(entry)
            if entry.role in ("observation", "reduction") and value is not ... and all(parents):
                blobs = [old.blob(each) for each in entry.blobs]
                for _ in range(1 + (entry.name == twice)):
                    copies[entry.hash] = new._append(
                        entry.role, entry.name, value, parents=parents, blobs=blobs, params=entry.params
                    )
    return gpuwitness.verify("forged.gwr", allow_simulated=True)


@pytest.mark.parametrize(
    ("name", "change", "verdict"),
    [
        ("nothing", None, "pass"),
        *(
            (name, lambda _: ..., "inconclusive")
            for name in ("output", "tiles/1", "freivalds/1", "summary/2")
        ),
        ("summary/2", lambda value: value | {"rate": 999}, "fail"),
        ("freivalds/1", lambda value: {"product": value["product"] | {"floor": 1}}, "fail"),
        ("opening", lambda value: value | {"salt": "0" * 64}, "fail"),
        (
            "inventory",
            lambda v: {"cards": [v["cards"][0] | {"name": "A", "capability": [8, 0]}]},
            "inconclusive",
        ),
    ],
)
def test_a_signer_cannot_improve_a_record(run, name, change, verdict):
    record = run(Card(), workloads=[PRODUCT]).record
    assert (
        forged(record, lambda entry: change(entry.value) if entry.name == name else entry.value).verdict
        == verdict
    )


@pytest.mark.parametrize("name", ["opening", "tiles/1"])
def test_a_signer_cannot_count_the_same_tiles_twice(run, name):
    result = forged(run(Card(), workloads=[PRODUCT]).record, lambda entry: entry.value, twice=name)
    assert (result.verdict, "twice" in result.findings[0].message) == ("fail", True)


def test_a_band_that_is_shown_and_not_recomputed_does_not_pass(run):
    record = run("wrong-last-bit", workloads=[PRODUCT]).record
    result = forged(record, lambda entry: ... if entry.name == "bands/1" else entry.value)
    assert result.cards[1].verdict != "pass"


@pytest.mark.parametrize("name", ["rebuilt/1", "earlier-figures"])
def test_a_signer_cannot_leave_out_a_rebuild_that_differs(run, name):
    source = run(bench_faults.WrongLastBit, workloads=[PRODUCT, Copy(seed="0" * 64, side=32, route="memory")])
    first = iter([...])
    record = gpuwitness.bench("cpu", source=source.record).record
    result = forged(record, lambda entry: next(first, entry.value) if entry.name == name else entry.value)
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("bench-1", "pass"), ("bench-2", "pass"), ("soak-1", "fail"), ("products-1", "pass")],
)
@pytest.mark.usefixtures("any_workload")
def test_stored_records_still_verify(name, verdict):
    result = verify_stored(SAMPLES / f"{name}.gwr")
    assert result.verdict == verdict
    assert "intact" in {finding.code for finding in result.findings}
