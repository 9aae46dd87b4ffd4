"""A signer can write any log of a watch. These are the lies that a reader still sees through."""

from pathlib import Path

import msgspec
import pytest

import gpuwitness
from gpuwitness.evidence.journal import Journal
from gpuwitness.evidence.kinds import Kind
from gpuwitness.evidence.record import open_record
from gpuwitness.features.watch.decide import WATCH

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def forge(tmp_path):
    def forge(sample, change=lambda entry: [entry], reductions=1, simulated=True):
        """Signs a copy in which `change` gives what to write for each observation."""
        answers = {}
        lax = Kind("watch", WATCH.observations, {"answers/1": lambda *_: answers["value"]}, WATCH.decide)
        with (
            open_record(SAMPLES / f"{sample}-1.gwr") as record,
            Journal(tmp_path / "forged.gwr", lax, simulated=simulated) as journal,
        ):
            values = {entry.parents[0]: entry.value for entry in record.entries("answers/1")}
            for original in record.entries():
                for entry in change(original) if original.role == "observation" else ():
                    copy = journal.observe(entry.name, entry.value, blobs=[*map(record.blob, entry.blobs)])
                    for _ in range(reductions * (entry.name == "round")):
                        answers["value"] = values[entry.hash] * len(entry.blobs)
                        journal.reduce("answers/1", [copy])
        result = gpuwitness.verify(tmp_path / "forged.gwr", allow_simulated=True)
        return result.verdict, " ".join(finding.message for finding in result.findings)

    return forge


def edit(name, change):
    return lambda entry: [
        msgspec.structs.replace(entry, value=change(entry.value)) if entry.name == name else entry
    ]


def test_a_faithful_copy_passes(forge):
    assert forge("argon2")[0] == "pass"


def test_a_round_is_recomputed_only_once(forge):
    verdict, said = forge("argon2", reductions=2)
    assert (verdict, "is not the round just before it" in said) == ("fail", True)


def test_one_round_cannot_stand_for_many(forge):
    verdict, said = forge("argon2", lambda entry: [entry] * (1 + (entry.name == "round")))
    assert (verdict, "repeats an earlier one's nonce" in said) == ("fail", True)


def test_a_card_answers_once_a_round(forge):
    def twice(entry):
        if entry.name != "round":
            return [entry]
        value = entry.value | {"attempts": entry.value["attempts"] * 2}
        return [msgspec.structs.replace(entry, value=value, blobs=entry.blobs * 2)]

    verdict, said = forge("argon2", twice)
    assert (verdict, "names a card twice" in said) == ("fail", True)


def test_a_lottery_that_the_settings_lack_is_refused(forge):
    # It would have no count of winners to reach, so a round with none would be on time.
    verdict, said = forge("lottery", edit("settings", lambda value: value | {"lottery": None}))
    assert (verdict, "does not follow the settings' lottery" in said) == ("fail", True)


def test_one_designs_products_do_not_pass_for_anothers(forge):
    def as_a100(value):
        return {"cards": [value["cards"][0] | {"name": "NVIDIA A100-SXM4-80GB", "capability": [8, 0]}]}

    verdict, said = forge("gemm", edit("inventory", as_a100))
    assert (verdict, "not checked against the arithmetic of the model" in said) == ("inconclusive", True)


def each_attempt(change):
    return edit(
        "round", lambda value: value | {"attempts": [each | change(each) for each in value["attempts"]]}
    )


@pytest.mark.parametrize("sample", ["argon2", "gemm", "memory", "vdf"])
def test_times_divided_by_ten_do_not_pass(forge, sample):
    faster = each_attempt(lambda each: {name: each[name] // 10 for name in ("elapsed_ns", "control_ns")})
    verdict, said = forge(sample, faster)
    assert (verdict, "no such card exceeds" in said) == ("inconclusive", True)


def test_winners_that_come_too_soon_do_not_pass(forge):
    verdict, said = forge(
        "lottery", each_attempt(lambda each: {"elapsed_ns": 10**6} if each["terms"] else {})
    )
    assert (verdict, "no such card exceeds" in said) == ("inconclusive", True)


@pytest.mark.parametrize("sample", ["gemm", "memory", "vdf"])
def test_rounds_small_enough_for_a_cpu_show_nothing_of_a_real_card(forge, sample):
    verdict, said = forge(sample, simulated=False)
    assert (verdict != "pass", "not of a shape or size" in said) == (True, True)


@pytest.mark.parametrize(
    ("sample", "changes"),
    [("argon2", {"round_s": 60}), ("gemm", {"round_s": 60}), ("lottery", {"difficulty": 20})],
)
def test_rounds_that_are_easier_than_the_settings_say_do_not_pass(forge, sample, changes):
    verdict, said = forge(sample, edit("settings", lambda value: value | changes))
    assert (verdict, "not of a shape or size" in said) == ("inconclusive", True)


@pytest.mark.parametrize("sample", ["argon2", "lottery"])
def test_rounds_that_come_to_no_work_at_all_are_no_watch(forge, sample):
    assert forge(sample, simulated=False)[0] == "fail"


def test_one_table_does_not_stand_for_two_cards(monkeypatch, tmp_path):
    monkeypatch.setattr("gpuwitness.features.watch.run.table_key", lambda *_: bytes(32))
    result = gpuwitness.watch("sim:honest-8", probe="memory", memory="1GiB", rounds=1, out=tmp_path / "w.gwr")
    assert (result.verdict, result.findings[0].code) == ("inconclusive", "unplanned")
