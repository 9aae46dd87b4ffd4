"""What version 0.1.0 (commit 0640daf) wrote still opens. More samples are beside their features."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from command import gpuwitness as command
from signers import signer_of
from stored import verify_stored

import gpuwitness
from gpuwitness.arithmetic.profile_file import load_profile
from gpuwitness.core.home import temporary_home
from gpuwitness.features.fleet.visit import Visitor

SAMPLES = Path(__file__).with_name("samples-0.1.0")
RECORDS = sorted(path.stem for path in SAMPLES.glob("*.gwr"))
OF_EACH_KIND = [
    *(SAMPLES / f"{name}.gwr" for name in RECORDS),
    *(
        SAMPLES.with_name("features") / feature / "samples" / f"{name}-1.gwr"
        for feature, name in [
            ("check", "check"),
            ("watch", "vdf"),
            ("identity", "identify"),
            ("identity", "leaks"),
        ]
    ),
]


@pytest.fixture(autouse=True)
def _as_its_user(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "test-only-signing-key.pem").rename(tmp_path / "signing-key.pem")
    monkeypatch.setenv("GPUWITNESS_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def test_the_key_is_the_same_key():
    assert command("key").out == Path("signer.pub").read_text()


def test_no_sample_names_a_folder_of_the_machine_that_made_it():
    for path in filter(Path.is_file, SAMPLES.rglob("*")):
        data = zipfile.Path(path, "log.jsonl").read_bytes() if path.suffix == ".gwr" else path.read_bytes()
        assert not re.search(rb"""["' =]/(home|root|tmp|usr|work)/""", data), path


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_passes_and_makes_its_page(name):
    path = f"{name}.gwr"
    assert gpuwitness.report(path, key=signer_of(path), allow_simulated=True).verdict == "pass"
    assert "<h1>Pass</h1>" in Path(f"{name}.html").read_text()


@pytest.mark.parametrize("path", OF_EACH_KIND, ids=lambda path: path.stem)
def test_to_a_stranger_no_part_of_any_kind_has_a_verdict(path):
    with temporary_home():
        ran = command("report", path, "--out", "page.html", "--allow-simulated", "--json")
    assert (ran.code, ran.json["recorded_verdict"]) == (4, verify_stored(path).verdict)
    parts = json.dumps({key: value for key, value in ran.json.items() if key != "findings"})
    assert set(re.findall(r'"verdict": "(\w+)"', parts)) == {"inconclusive"}
    page = Path("page.html").read_text()
    assert (set(re.findall(r'class="badge (\w+)"', page)), "Proven" in page) == ({"inconclusive"}, False)


@pytest.mark.parametrize("options", [{}, {"segments": 2}], ids=["whole", "from its states"])
def test_a_receipt_replays_to_the_byte(options):
    Path("train.py.txt").rename("train.py")
    assert gpuwitness.replay("said.gwr", script="train.py", **options).verdict == "pass"


def test_a_probe_gives_the_profile_that_was_written_beside_it():
    result = gpuwitness.verify("probe.gwr", key="signer.pub", allow_simulated=True)
    assert (result.verdict, result.profile) == ("pass", load_profile("probe.profile.json"))


def test_a_journal_is_sealed_with_all_that_it_held():
    assert command("seal", "killed.gwr.journal").code == 0
    result = gpuwitness.verify("killed.gwr")
    assert (result.verdict, [each.verdict for each in result.measurements]) == ("inconclusive", ["pass"])


def test_a_fleet_resumes_with_no_host_checked_again(monkeypatch):
    monkeypatch.delattr(Visitor, "connect")
    before = Path("fleet/results.jsonl").read_bytes()
    assert gpuwitness.fleet("hosts.csv", quick=True, out="fleet").hosts["degraded"] == 2
    assert Path("fleet/results.jsonl").read_bytes() == before
    (joint,) = Path("fleet/joint").iterdir()
    assert gpuwitness.verify(joint, allow_simulated=True).verdict == "degraded"
