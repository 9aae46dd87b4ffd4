"""What version 0.1.0 (commit 0640daf) wrote still opens. Each other format's sample is beside its feature."""

import shutil
from pathlib import Path

import pytest
from command import gpuwitness as command

import gpuwitness
from gpuwitness.arithmetic.profile_file import load_profile
from gpuwitness.features.fleet.visit import Visitor


@pytest.fixture(autouse=True)
def _as_its_user(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("samples-0.1.0"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "test-only-signing-key.pem").rename(tmp_path / "signing-key.pem")
    monkeypatch.setenv("GPUWITNESS_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def test_the_key_is_the_same_key():
    assert command("key").out == Path("signer.pub").read_text()


@pytest.mark.parametrize("name", ["bench", "bench-on-cpu", "soak", "products"])
def test_a_record_passes_and_makes_its_page(name):
    assert gpuwitness.report(f"{name}.gwr", allow_simulated=True).verdict == "pass"
    assert "<h1>Pass</h1>" in Path(f"{name}.html").read_text()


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
