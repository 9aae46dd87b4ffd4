"""An intact record of an unknown signer neither passes nor accuses, in any output."""

import base64
import json
import re
from pathlib import Path

import pytest
from command import gpuwitness as command
from evidence import toy

import gpuwitness
from gpuwitness.core.home import temporary_home
from gpuwitness.evidence import keys


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    with temporary_home():
        for name in ("honest", "power-capped", "replays"):
            gpuwitness.check(f"sim:{name}", quick=True, out=folder / f"{name}.gwr")
        (folder / "key.pub").write_text(keys.public_key())
    return folder


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verdicts_in(value):
    return set(re.findall(r'"verdict": "(\w+)"', json.dumps(value)))


@pytest.mark.parametrize(
    ("name", "recorded"), [("honest", "pass"), ("power-capped", "degraded"), ("replays", "fail")]
)
def test_every_output_withholds_the_verdict(theirs, name, recorded):
    record = (theirs / f"{name}.gwr", "--allow-simulated")
    ran = command("verify", *record, "--json")
    assert (ran.code, ran.json["recorded_verdict"]) == (4, recorded)
    assert verdicts_in(ran.json["cards"]) == {"inconclusive"}
    assert verdicts_in(ran.json) == {"inconclusive", "pass"}  # A note has `pass`.

    shown = command("report", *record, "--out", "page.html")
    page = Path("page.html").read_text()
    assert (shown.code, "<h1>Inconclusive</h1>" in page) == (4, True)
    assert all("Proven" not in text and "Recorded" in text for text in (shown.out, page))
    assert set(re.findall(r'class="badge (\w+)"', page)) == {"inconclusive"}

    assert command("report", *record, "--in-toto", "--out", "statement").code == 4
    said = json.loads(base64.b64decode(json.loads(Path("statement").read_text())["payload"]))["predicate"]
    assert (said["verdict"], said["recorded_verdict"]) == ("inconclusive", recorded)
    assert command("report", *record, "--claim", "card 0 gemm answers", "--out", "proof").code == 4

    trusted = command("verify", *record, "--key", theirs / "key.pub")
    assert (f"Verdict: {recorded}" in trusted.out, "Proven" in trusted.out) == (True, True)


def test_an_altered_record_fails_whoever_signed_it(theirs):
    members = toy.unpack(theirs / "honest.gwr")
    members["log.jsonl"] = members["log.jsonl"].replace(b"H100", b"H200", 1)
    assert command("verify", toy.pack("altered.gwr", members), "--allow-simulated").code == 1


def test_ones_own_record_needs_no_key_and_reading_makes_none(theirs, tmp_path):
    result = gpuwitness.verify(toy.write(tmp_path / "own.gwr"))
    assert (result.verdict, result.signer.trusted, result.recorded_verdict) == ("pass", True, None)
    with temporary_home() as empty:
        assert gpuwitness.verify("own.gwr").verdict == "inconclusive"
        assert not list(empty.iterdir())
