"""A signer can write any log. These are the lies that a reader's CPU still sees through."""

from pathlib import Path

import msgspec
import pytest
from stored import verify_stored

import gpuwitness
from gpuwitness.arithmetic import designs
from gpuwitness.core import limits
from gpuwitness.evidence.entries import Altered
from gpuwitness.evidence.journal import Journal
from gpuwitness.evidence.record import open_record
from gpuwitness.features.check import plan
from gpuwitness.features.check.kind import CHECK
from gpuwitness.hosts.sim import cases
from gpuwitness.workloads.simulation import Card
from gpuwitness.workloads.size import SMALL


@pytest.fixture
def forge(tmp_path):
    def forge(host, change, simulated=True):
        """Signs a copy of a check's log in which `change` gives what to write for each entry."""
        source, copies = gpuwitness.check(f"sim:{host}", quick=True, out=tmp_path / "true.gwr").record, {}
        with (
            open_record(source) as record,
            Journal(tmp_path / "forged.gwr", CHECK, simulated=simulated) as journal,
        ):
            for original in record.entries():
                if original.role not in ("observation", "reduction") or not {*original.parents} <= {*copies}:
                    continue
                parents = [copies[parent] for parent in original.parents]
                for entry in change(original):
                    if entry.role == "reduction":
                        copies[entry.hash] = journal.reduce(entry.name, parents, entry.params)
                    else:
                        blobs = [record.blob(blob) for blob in entry.blobs]
                        copies[entry.hash] = journal.observe(
                            entry.name, entry.value, parents=parents, blobs=blobs
                        )
        return gpuwitness.verify(tmp_path / "forged.gwr", allow_simulated=True)

    return forge


def edit(name, change):
    return lambda entry: [
        msgspec.structs.replace(entry, value=change(entry.value)) if entry.name == name else entry
    ]


def test_a_faithful_copy_passes(forge):
    assert forge("honest", lambda entry: [entry]).verdict == "pass"


@pytest.mark.parametrize("name", ["leaves/1", "opening", "scan", "rates/2", "ties/1", "capacity/2"])
def test_leaving_out_evidence_never_passes(forge, name):
    assert forge("honest", lambda entry: [entry] * (entry.name != name)).verdict == "inconclusive"


@pytest.mark.parametrize("name", ["leaves/1", "timing", "inventory"])
def test_a_second_try_is_refused(forge, name):
    assert forge("honest", lambda entry: [entry] * (1 + (entry.name == name))).verdict == "fail"


@pytest.mark.parametrize("name", ["faults/1", "rates/2", "ties/1", "capacity/2"])
def test_a_record_cannot_ask_for_the_same_work_again_and_again(forge, name):
    with pytest.raises(Altered, match=f"more {name} entries than a check makes"):
        forge("honest", lambda entry: [entry] * (1 + limits.HOST_CARDS * (entry.name == name)))


def test_a_rival_design_under_another_name_proves_no_arithmetic(forge):
    def rename(entry):
        if entry.name != "leaves/1" or "ampere" not in entry.params:
            return [entry]
        return [msgspec.structs.replace(entry, params={"hopper": entry.params["ampere"]})]

    assert forge("renamed", rename).cards[0].proven.arithmetic is None


def test_a_signer_cannot_take_the_link_out_of_the_bound(forge):
    def slow(entry):
        params = {"0": {"link_gbs": 0, "build_gbs": 0}}
        return [msgspec.structs.replace(entry, params=params) if entry.name == "capacity/2" else entry]

    result = forge("honest", slow)
    assert (result.verdict, result.cards[0].proven.memory_gib) == ("inconclusive", 0)


def test_a_record_of_the_first_version_still_verifies():
    result = verify_stored(Path(__file__).with_name("samples") / "check-1.gwr")
    assert (result.verdict, result.cards[0].proven.arithmetic) == ("pass", "hopper")
    assert "old-memory-round" in {each.code for each in result.findings}


def test_a_joint_record_of_the_second_version_still_verifies():
    result = verify_stored(Path(__file__).with_name("samples") / "joint-2.gwr")
    assert (result.verdict, [round(card.proven.tflops) for card in result.cards]) == ("degraded", [299, 299])
    assert {"intact", "one-die"} <= {each.code for each in result.findings}


def test_an_a100s_right_answers_do_not_prove_an_h100(forge):
    ampere = msgspec.to_builtins(designs.design("ampere", "bf16"))

    def easier(value):
        return (
            value | {"workload": value["workload"] | {"design": ampere}}
            if value["round"] == "gemm"
            else value
        )

    result = forge("renamed", edit("commit", easier))
    assert result.verdict != "pass"
    assert (result.cards[0].proven.tflops, result.cards[0].proven.arithmetic) == (0, None)


@pytest.mark.parametrize("field", ["blocks", "chunks", "legs"])
def test_claiming_more_work_than_was_done_fails(forge, field):
    def more(value):
        workload = value["workload"]
        return value | {"workload": workload | {field: workload[field] * 2}} if field in workload else value

    assert forge("honest", edit("commit", more)).verdict == "fail"


def test_a_product_cannot_stand_for_the_memory_round(forge):
    swap = {"gemm": "memory", "memory": "gemm", "fp8": "fp8"}
    assert (
        forge("honest", edit("commit", lambda value: value | {"round": swap[value["round"]]})).verdict
        == "fail"
    )


def doubts(result):
    return {each.code for each in result.findings} & {"unplanned", "beyond-hardware"}


def test_times_divided_by_ten_prove_nothing(forge):
    faster = edit("timing", lambda value: value | {"elapsed_ns": [ns // 10 for ns in value["elapsed_ns"]]})
    result = forge("honest", faster)
    proven = result.cards[0].proven
    assert (result.verdict, doubts(result)) == ("inconclusive", {"beyond-hardware"})
    assert proven.tflops == proven.fp8_tflops == proven.bandwidth_gbs == proven.memory_gib == 0


def test_rounds_small_enough_for_a_cpu_prove_no_real_card(forge):
    """Their times are scaled down as their work is, so every rate is an H100's."""
    scales = iter([SMALL.gemm_scale, SMALL.gemm_scale, SMALL.read_scale])

    def scaled(value):
        return value | {"elapsed_ns": [round(value["elapsed_ns"][0] / next(scales))]}

    result = forge("honest", edit("timing", scaled), simulated=False)
    assert (result.verdict != "pass", doubts(result)) == (True, {"unplanned"})
    assert (result.cards[0].proven.tflops, result.cards[0].proven.arithmetic) == (0, None)


@pytest.mark.parametrize(
    ("planner", "changes"),
    [
        ("gemm", {"side": 16}),
        ("gemm", {"depth": 1024}),
        ("gemm", {"panels": 5}),
        ("gemm", {"blocks": 1}),
        ("gemm", {"nonce": "00" * 32}),
        ("memory", {"lanes": 8}),
        ("memory", {"legs": 2}),
        ("memory", {"chunks": 170}),
        ("memory", {"key": "00" * 32}),
    ],
)
def test_right_answers_to_a_round_that_we_never_set_do_not_pass(monkeypatch, tmp_path, planner, changes):
    honest = getattr(plan, planner)
    monkeypatch.setattr(plan, planner, lambda *given: msgspec.structs.replace(honest(*given), **changes))
    monkeypatch.setitem(cases.CASES, "pair", cases._host(*[Card(speed=1.2)] * (2 if "key" in changes else 1)))
    result = gpuwitness.check("sim:pair", quick=True, out=tmp_path / "r.gwr")
    assert (result.verdict, doubts(result)) == ("inconclusive", {"unplanned"})


def test_a_round_longer_than_any_that_we_set_does_not_pass(monkeypatch, tmp_path):
    monkeypatch.setattr(plan, "durations_s", lambda *_: {"gemm": 1, "fp8": 45, "memory": 1})
    result = gpuwitness.check("sim:honest", out=tmp_path / "r.gwr")
    assert (result.verdict, doubts(result)) == ("inconclusive", {"unplanned"})


def test_cards_that_were_timed_one_by_one_do_not_pass(monkeypatch, tmp_path):
    a100 = Card(
        name="NVIDIA A100-SXM4-80GB", capability=(8, 0), profile="ampere", tflops=250, bandwidth_gbs=1800
    )
    monkeypatch.setitem(cases.CASES, "pair", cases._host(a100, a100))
    source = gpuwitness.check("sim:pair", quick=True, out=tmp_path / "true.gwr")
    assert source.verdict == "pass"
    with open_record(source.record) as record, Journal(tmp_path / "f.gwr", CHECK, simulated=True) as journal:
        copies = {}
        for entry in record.entries():
            parents = [copies.get(parent) for parent in entry.parents]
            if entry.name == "timing":
                for at, commit in enumerate(parents):
                    own = {name: times[at : at + 1] for name, times in entry.value.items()}
                    journal.observe("timing", own, parents=[commit])
            elif entry.name in ("request", "inventory", "commit"):
                copies[entry.hash] = journal.observe(entry.name, entry.value, blobs=[bytes(32)])
    assert doubts(gpuwitness.verify(tmp_path / "f.gwr", allow_simulated=True)) == {"unplanned"}
