import json

import pytest
from evidence import toy
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from gpuwitness.cli.commands import app
from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.policy import Policy
from gpuwitness.core.verdict import Verdict
from gpuwitness.evidence import keys
from gpuwitness.features import kind_named, kinds
from gpuwitness.features.verify.steps import verify

SAMPLE = toy.SAMPLES / "format-1.gwr"
SIGNER = toy.SAMPLES / "signer.pub"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("verify") / "forged.gwr"


def outcome(result):
    return result.verdict, [finding.code for finding in result.findings]


def labels(result):
    return {claim.name: claim.label for claim in result.claims}


def setting(line, **fields):
    return lambda entries: entries[line - 1].update(fields)


def test_the_stored_sample_of_format_1_still_passes():
    result = verify(SAMPLE, key=SIGNER)
    assert outcome(result) == ("pass", ["intact"])
    assert result.signer.trusted
    assert [(claim.value, claim.label, claim.source) for claim in result.claims] == [
        ("Card \N{GREEK SMALL LETTER PI}", "reported", "said/name"),
        (90, "recomputed", "total/sum"),
        (0.9, "witnessed", "rate/share"),
    ]


def test_a_fresh_record_differs_from_the_sample_only_in_its_opening(tmp_path, scratch):
    opening = json.loads(toy.unpack(SAMPLE)["log.jsonl"].splitlines()[0])["value"]
    toy.forge(toy.write(tmp_path / "run.gwr"), scratch, setting(1, value=opening))
    assert toy.unpack(scratch)["log.jsonl"] == toy.unpack(SAMPLE)["log.jsonl"]


def test_without_a_key_the_verdict_is_withheld_and_rates_are_only_reported():
    result = verify(SAMPLE)
    assert outcome(result) == ("inconclusive", ["untrusted-signer", "intact"])
    assert labels(result) == {"name": "reported", "sum": "recomputed", "share": "reported"}


def test_a_record_signed_anew_fails_under_the_first_signers_key(scratch):
    toy.forge(SAMPLE, scratch, lambda entries: None)
    result = verify(scratch, key=SIGNER)
    assert outcome(result) == ("fail", ["wrong-signer", "intact"])
    assert labels(result)["share"] == "reported"
    assert verify(scratch, key=[SIGNER, keys.public_key()]).verdict == "pass"


def test_the_readers_policy_decides():
    assert outcome(verify(SAMPLE, key=SIGNER, policy=Policy(measured_rate=0.95))) == (
        "degraded",
        ["slow", "intact"],
    )


def test_a_simulation_is_inconclusive_unless_allowed(tmp_path):
    path = toy.write(tmp_path / "run.gwr", simulated=True)
    assert outcome(verify(path, key=keys.public_key())) == ("inconclusive", ["intact", "simulated"])
    allowed = verify(path, allow_simulated=True)
    assert (allowed.verdict, allowed.simulated) == ("pass", True)


def test_a_run_cut_short_cannot_pass_and_is_not_accused(scratch):
    cut_short = setting(10, value={"complete": False})
    assert verify(toy.forge(SAMPLE, scratch, cut_short)).verdict == "inconclusive"

    def before_any_rate(entries):
        cut_short(entries)
        del entries[4:9]

    result = verify(toy.forge(SAMPLE, scratch, before_any_rate), key=keys.public_key())
    assert outcome(result) == ("inconclusive", ["undecided", "intact", "incomplete"])


def claim_as_parent(entries):
    entries.insert(8, {**entries[5], "parents": [entries[7]["was"], entries[3]["was"]], "was": "new"})


FORGERIES = {
    "a wrong reduction": (setting(5, value={"sum": 91}), "wrong-reduction", 5),
    "a rate one bit off": (setting(6, value={"share": 0.9000000000000001}), "wrong-reduction", 6),
    "other parameters": (setting(6, params={"scale": 11}), "wrong-reduction", 6),
    "another time": (setting(4, value={"elapsed_ns": 999}), "wrong-reduction", 6),
    "a time of zero": (setting(4, value={"elapsed_ns": 0}), "bad-entry", 6),
    "a time in words": (setting(4, value={"elapsed_ns": "soon"}), "bad-entry", 6),
    "a wrong claim": (setting(8, value=91), "wrong-claim", 8),
    "a claim of nothing": (setting(8, params=["other"]), "bad-entry", 8),
    "a claim with no parent": (setting(8, parents=[]), "bad-entry", 8),
    "a claim on a claim": (lambda e: e[8].update(parents=[e[7]["was"]], params=[], value=90), "bad-entry", 9),
    "a reduction of a claim": (claim_as_parent, "bad-entry", 9),
    "a reduction posing as an observation": (setting(5, role="observation"), "bad-entry", 5),
    "an unlisted reduction": (setting(5, name="guess"), "bad-entry", 5),
    "an absent parent": (setting(4, parents=["1" * 64]), "bad-entry", 4),
    "an absent blob": (setting(2, blobs=["1" * 64]), "missing-blob", 2),
    "a claim with a blob": (lambda e: e[7].update(blobs=e[2]["blobs"]), "bad-entry", 8),
    "an observation with parameters": (setting(2, params=1), "bad-entry", 2),
    "two openings": (setting(2, role="opening"), "bad-entry", 2),
    "no closing": (lambda entries: entries.pop(), "bad-entry", 9),
    "a repeated key": (setting(8, respell=lambda line: b'{"value":7,' + line[1:]), "bad-entry", 8),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_signer_cannot_state_what_does_not_follow(scratch, name):
    edit, code, line = FORGERIES[name]
    result = verify(toy.forge(SAMPLE, scratch, edit), key=keys.public_key())
    assert outcome(result) == ("fail", [code])
    assert f"line {line} of log.jsonl" in result.findings[0].message
    assert result.claims == ()


def test_a_claim_cannot_stand_in_for_the_entry_that_it_is_named_after(scratch):
    def only_a_claim_of_a_rate(entries):
        entries[1]["value"] = {"share": 1}
        entries[6].update(name="rate", params=[], value={"share": 1})
        del entries[8], entries[5]

    assert outcome(verify(toy.forge(SAMPLE, scratch, only_a_claim_of_a_rate))) == ("fail", ["bad-entry"])


@given(
    st.integers(1, 10),
    st.sampled_from(["value", "params"]),
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text(max_size=3),
        lambda inner: (
            st.lists(inner) | st.dictionaries(st.sampled_from(["sum", "scale", "elapsed_ns"]), inner)
        ),
        max_leaves=3,
    ),
)
def test_whatever_a_signer_writes_fails_or_leaves_the_claims_as_they_were(scratch, line, field, value):
    result = verify(toy.forge(SAMPLE, scratch, setting(line, **{field: value})))
    assert result.verdict is Verdict.FAIL or result.claims == verify(SAMPLE, key=SIGNER).claims


def test_what_this_machine_cannot_read_is_an_error_and_not_a_failure(scratch, monkeypatch):
    with pytest.raises(WitnessError, match="kind 'future'; upgrade"):
        verify(toy.forge(SAMPLE, scratch, setting(1, name="future")))
    monkeypatch.setattr(limits, "RECORD_CLAIMS", 2)
    with pytest.raises(WitnessError, match="over 2 claims"):
        verify(SAMPLE)
    monkeypatch.setitem(toy.KIND.reductions, "total", lambda *_: __import__("an_absent_extra"))
    with pytest.raises(WitnessError, match="on this machine"):
        verify(SAMPLE)


def test_every_listed_kind_bears_its_name():
    assert [kind_named(name).name for name in kinds()] == kinds()


def command(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)])


def test_the_command_exits_with_the_verdict(tmp_path, scratch):
    (tmp_path / "strict.toml").write_text("measured_rate = 0.95")
    simulated = toy.write(tmp_path / "run.gwr", simulated=True)
    for arguments, verdict in [
        ([SAMPLE, "--key", SIGNER, "--key", keys.public_key()], Verdict.PASS),
        ([toy.forge(SAMPLE, scratch, setting(8, value=91))], Verdict.FAIL),
        ([SIGNER], Verdict.ERROR),
        ([SAMPLE, "--key", "absent.pub"], Verdict.ERROR),
        ([SAMPLE, "--key", SIGNER, "--policy", tmp_path / "strict.toml"], Verdict.DEGRADED),
        ([simulated], Verdict.INCONCLUSIVE),
        ([simulated, "--allow-simulated"], Verdict.PASS),
    ]:
        run = command(*arguments, "--json")
        assert (run.exit_code, json.loads(run.stdout)["verdict"]) == (verdict.exit_code, verdict)
    assert "1 recomputed, 1 witnessed, 1 reported" in command(SAMPLE, "--key", SIGNER).stdout


def test_a_records_text_stays_text_in_the_terminal(scratch):
    run = command(toy.forge(SAMPLE, scratch, setting(5, name="\x1b[2J[/red]\nVerdict: pass")))
    assert "\x1b" not in run.stdout
    assert "[/red] Verdict: pass" in run.stdout
