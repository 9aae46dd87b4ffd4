"""What keeps a benchmark from a pass though no answer in it is wrong."""

import msgspec
import pytest
from command import gpuwitness as command

import gpuwitness
from gpuwitness.core.home import temporary_home
from gpuwitness.core.policy import Policy
from gpuwitness.evidence import keys
from gpuwitness.features.bench import plan
from gpuwitness.features.bench.run import run_bench
from gpuwitness.hosts.session import connect
from gpuwitness.hosts.sim import bench_faults
from gpuwitness.hosts.sim.card import Card
from gpuwitness.workloads.bench.spec import Product

PRODUCT = Product(seed=plan.COMMON_SEED, format="bf16", side=64, depth=64)
STALE = [each for each in plan.workloads(plan.SMALL) if each.seed == plan.COMMON_SEED]


@pytest.mark.parametrize(
    "options",
    [
        {"workloads": [PRODUCT]},
        {"workloads": STALE},
        {"soak_s": 1, "size": msgspec.structs.replace(plan.SMALL, draws=1)},
        {"soak_s": 1, "size": msgspec.structs.replace(plan.SMALL, products=((32, 64), (32, 64)))},
    ],
    ids=["another shape", "no fresh inputs", "fewer draws", "a smaller soak"],
)
def test_work_that_was_not_planned_does_not_pass(options, tmp_path):
    with connect("sim:honest") as session:
        result = run_bench(session, Policy(), out=tmp_path / "b.gwr", **options)
    assert (result.verdict, result.findings[0].code) == ("inconclusive", "unplanned")


@pytest.mark.parametrize("options", [{"workloads": [PRODUCT]}, {"soak_s": 0.1}], ids=["table", "soak"])
def test_a_rate_beyond_the_hardware_does_not_pass(run, options):
    result = run(Card(speed=10), **options)
    assert (result.verdict, result.findings[0].code) == ("inconclusive", "impossible-rate")


@pytest.mark.parametrize(("card", "recorded"), [(Card(), "pass"), (bench_faults.WrongLastBit, "fail")])
def test_a_strangers_benchmark_neither_passes_nor_accuses(run, card, recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = run(Card(), workloads=[PRODUCT]).record
    with temporary_home():
        theirs, key = run(card, workloads=[PRODUCT]).record, keys.public_key()
    for line in (
        ("compare", mine, theirs),
        ("compare", theirs, mine),
        ("bench", "cpu", "--from", theirs),
        ("bench", "sim:honest", "--from", theirs),
    ):
        ran = command(*line, "--json")
        assert (ran.code, ran.json["recorded_verdict"]) == (4, recorded)
        if ran.json["record"]:  # This user's signature does not launder it.
            assert gpuwitness.verify(ran.json["record"], allow_simulated=True).verdict == "inconclusive"
        assert command(*line, "--key", key, "--json").json["verdict"] == recorded
