"""Only the verdict `fail` exits with 1, and a reader who leaves stops nothing."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from command import gpuwitness as command
from evidence import toy

import gpuwitness

PROGRAM = f"{shlex.quote(sys.executable)} -m gpuwitness"
needs_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")  # noqa: PTH110


def shell(line, folder, **options):
    return subprocess.run(f"{PROGRAM} {line}", shell=True, cwd=folder, text=True, **options)


@pytest.fixture
def no_reader():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.parametrize(("line", "code"), [("--help", 0), ("--version", 0), ("key", 0), ("nonsense", 2)])
def test_closed_streams_and_broken_pipes_change_no_exit_code(line, code, tmp_path, no_reader):
    assert shell(f"{line} <&- >&- 2>&-", tmp_path).returncode == code
    assert shell(line, tmp_path, stdout=no_reader, stderr=no_reader).returncode == code


@needs_full
@pytest.mark.parametrize("line", ["--help >/dev/full", "key >/dev/full 2>&1", "nonsense 2>/dev/full"])
def test_a_full_disk_is_an_error(line, tmp_path):
    assert shell(line, tmp_path).returncode == 2


@needs_full
@pytest.mark.parametrize("streams", [">&- 2>&-", ">/dev/null 2>/dev/full"])
def test_a_check_that_nobody_hears_keeps_its_verdict_and_its_record(streams, tmp_path):
    assert shell(f"check sim:power-capped --quick --out c.gwr {streams}", tmp_path).returncode == 3
    assert gpuwitness.verify(tmp_path / "c.gwr", allow_simulated=True).verdict == "degraded"


def test_an_alarm_runs_to_its_end_when_the_reader_has_left(tmp_path, no_reader):
    alarm = shlex.quote("sh -c 'echo calling; echo still >&2; touch called'")
    line = f"watch sim:replays --rounds 3 --on-alarm {alarm} --out w.gwr"
    ran = shell(line, tmp_path, stdout=no_reader, stderr=no_reader)
    assert (tmp_path / "called").exists()
    assert ran.returncode == gpuwitness.verify(tmp_path / "w.gwr", allow_simulated=True).verdict.exit_code


def test_a_broken_installation_is_an_error(tmp_path):
    (tmp_path / "typer.py").write_text("import an_absent_module")
    ran = shell("key --json", tmp_path, capture_output=True)
    assert (ran.returncode, json.loads(ran.stdout)["verdict"]) == (2, "error")
    assert json.loads(ran.stdout).keys() == command("key", "--json").json.keys()
    assert "install it again" in ran.stdout


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize(
    "crash",
    [SystemExit(1), SystemExit("why"), SystemExit(257), GeneratorExit(), EOFError(), BrokenPipeError(32, "")],
    ids=repr,
)
def test_no_crash_exits_as_fail(crash, flags, monkeypatch):
    def crashing(*_):
        raise crash

    monkeypatch.setattr("gpuwitness.features.verify.steps.open_record", crashing)
    assert command("verify", toy.SAMPLES / "format-1.gwr", *flags).code == 2
