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
from gpuwitness.features.check.kind import CHECK


@pytest.fixture
def forge(tmp_path):
    def forge(host, change):
        """Signs a copy of a check's log in which `change` gives what to write for each entry."""
        source, copies = gpuwitness.check(f"sim:{host}", quick=True, out=tmp_path / "true.gwr").record, {}
        with (
            open_record(source) as record,
            Journal(tmp_path / "forged.gwr", CHECK, simulated=True) as journal,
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


@pytest.mark.parametrize("name", ["leaves/1", "opening", "scan", "rates/1"])
def test_leaving_out_evidence_never_passes(forge, name):
    assert forge("honest", lambda entry: [entry] * (entry.name != name)).verdict == "inconclusive"


@pytest.mark.parametrize("name", ["leaves/1", "timing", "inventory"])
def test_a_second_try_is_refused(forge, name):
    assert forge("honest", lambda entry: [entry] * (1 + (entry.name == name))).verdict == "fail"


@pytest.mark.parametrize("name", ["faults/1", "rates/1", "capacity/1"])
def test_a_record_cannot_ask_for_the_same_work_again_and_again(forge, name):
    with pytest.raises(Altered, match=f"more {name} than a check makes"):
        forge("honest", lambda entry: [entry] * (1 + limits.HOST_CARDS * (entry.name == name)))


def test_a_rival_design_under_another_name_proves_no_arithmetic(forge):
    def rename(entry):
        if entry.name != "leaves/1" or "ampere" not in entry.params:
            return [entry]
        return [msgspec.structs.replace(entry, params={"hopper": entry.params["ampere"]})]

    assert forge("renamed", rename).cards[0].proven.arithmetic is None


def test_a_record_of_the_first_version_still_verifies():
    result = verify_stored(Path(__file__).with_name("samples") / "check-1.gwr")
    assert (result.verdict, result.cards[0].proven.arithmetic) == ("pass", "hopper")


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


@pytest.mark.parametrize("field", ["bands", "chunks", "waves"])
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
