"""scripts/card, on checks that need no card."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hosts.support import eventually, running

ROOT = Path(__file__).parents[2]
WAITS = """
import pathlib, sys, time
pathlib.Path(sys.argv[1]).touch()
while not pathlib.Path(sys.argv[2]).exists():
    time.sleep(0.01)
"""
HANGS = """
import subprocess, sys
subprocess.run([sys.executable, "-c", "import os, time; print(os.getpid(), flush=True); time.sleep(60)"])
"""


@pytest.fixture
def card(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import card

    return card


@pytest.fixture
def run(card, tmp_path):
    def run(alone, together=(), *options):
        """The exit code, and each row's outcome and figure."""
        code = card.main(alone, together, ["--out", str(tmp_path / "o u t"), *options])
        rows = (tmp_path / "o u t" / "table.txt").read_text().splitlines()[1:-1]
        return code, {row[:24].strip(): (row[24:33].strip(), row[42:]) for row in rows}

    return run


def test_checks_that_hold_give_their_figures_in_a_home_of_their_own(card, run, tmp_path):
    home = card.Check("home", """-c 'import os; print(os.environ["GPUWITNESS_HOME"][-10:])'""")
    steps = card.Check("steps", "-c 'print(1)'\n-c 'print(2)'")
    assert run([home], [steps]) == (0, {"home": ("ok", "o u t/home"), "steps": ("ok", "2")})


@pytest.mark.parametrize("phase", [0, 1])
def test_one_failing_row_fails_the_run_and_costs_no_other_row(card, run, phase):
    checks = [card.Check("bad", """-c 'exit("why")'\n-c pass"""), card.Check("good", "-c pass")]
    assert run(*[[]] * phase, checks) == (1, {"bad": ("FAILED", "exit 1: why"), "good": ("ok", "")})


def test_the_second_list_runs_side_by_side(card, run, tmp_path):
    (tmp_path / "waits.py").write_text(WAITS)
    pair = [card.Check(a, f"{tmp_path}/waits.py {{out}} {{folder}}/{b}") for a, b in ("ab", "ba")]
    assert run([], pair)[0] == 0


def test_a_check_that_hangs_is_ended_with_all_that_it_started(card, run, tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS)
    assert run([card.Check("hangs", f"{tmp_path}/hangs.py", timeout_s=3)]) == (1, {"hangs": ("TIMEOUT", "")})
    pid = (tmp_path / "o u t" / "hangs.out").read_text().strip()
    assert eventually(lambda: not running(pid), patience_s=10)
    assert pid


def test_a_part_of_the_watch_benchmark_ends_with_it_and_so_does_its_model(tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "watch.py", "--rehearse", "--out", tmp_path, "cost"]
    deadline_s = time.monotonic() + 60

    def child_of(pid):
        search = ["pgrep", "-P", str(pid), "-f", "spawn_main"]
        assert eventually(lambda: subprocess.run(search).returncode == 0, deadline_s - time.monotonic())
        return subprocess.check_output(search, text=True).strip()

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        part = child_of(run.pid)
        model = child_of(part)
        os.killpg(int(part), signal.SIGSTOP)  # So that neither can end by itself.
        run.terminate()
    assert eventually(lambda: not running(part) and not running(model), deadline_s - time.monotonic())


def test_a_pattern_picks_checks_and_must_pick_one(card, run, capsys):
    checks = [card.Check(name, "-c pass") for name in ("one", "two", "three")]
    with pytest.raises(SystemExit, match="2"):
        run(checks, [], "-k", "four")
    assert "there are: one, two, three" in capsys.readouterr().err
    assert [*run(checks, [], "-k", "One|thr")[1]] == ["one", "three"]
    with pytest.raises(SystemExit, match="2"):
        run(checks)
    assert "is not empty" in capsys.readouterr().err


def test_our_own_rows_read_their_commands_results(card, run):
    rows = [
        check._replace(commands=f"{check.commands} sim:honest")
        for check in card.ALONE
        if check.name in ("identify", "identify again", "check", "watch memory")
    ]
    code, found = run([*rows, rows[0]._replace(name="not new")])
    assert (code, [word for word, _ in found.values()]) == (1, ["ok"] * 4 + ["FAILED"])
    assert found["check"][1].startswith("H100 SXM: ")
    assert "new-card was due, not same-card" in found["not new"][1]


def test_with_no_card_nothing_holds(tmp_path):
    environment = os.environ | {"GPUWITNESS_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = [ROOT / "scripts" / "card", "--out", "new", "-k", "fleet|dies"]
    ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout.count("FAILED")) == (1, 2), ran.stdout + ran.stderr
    assert "they did not run on a card" in (tmp_path / "new" / "table.txt").read_text()


def test_every_benchmark_imports():
    names = sorted(path.stem for path in (ROOT / "benchmarks").glob("*.py"))
    # The first two are parts of the worker, and the rest read their arguments as they load.
    names = sorted({*names} - {"dishonest_worker", "watch_spilled", "inspection", "segments", "opinfo_sweep"})
    subprocess.run([sys.executable, "-c", f"import {', '.join(names)}"], cwd=ROOT / "benchmarks", check=True)
