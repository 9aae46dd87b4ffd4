"""A job behaves as a call would, though it has a process of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from runtime.process_jobs import execute, execute_with, wait_for_ctrl_c

from gpuwitness.core.errors import WitnessError
from gpuwitness.runtime import process

pytestmark = pytest.mark.usefixtures("as_shipped")


@pytest.fixture(autouse=True)
def unpinned(monkeypatch):
    monkeypatch.setattr(process.caller, "_STARTING_SEED", None)


def python(code, **variables):
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | variables
    start = "from gpuwitness.runtime import process; from runtime.process_jobs import *\n"
    return subprocess.Popen(
        [sys.executable, "-c", start + code], env=variables, stdout=subprocess.PIPE, text=True
    )


def test_the_hash_seed_is_pinned_and_a_pinned_process_is_kept():
    code = "print(*process.run(execute, 'import os; result = hash(\"a\"), os.getpid()'))"
    callers = [python(code, PYTHONHASHSEED=seed) for seed in ("random", "7", "0")]
    hashes, processes = zip(*(map(int, each.communicate()[0].split()) for each in callers), strict=True)
    assert len(set(hashes)) == 1
    assert [job == each.pid for job, each in zip(processes, callers, strict=True)] == [False, False, True]


def test_callbacks_run_here_and_their_outcomes_go_there():
    def answer(number):
        return os.getpid() // number

    code = "result = [call(1)]\ntry: call(0)\nexcept ZeroDivisionError: result.append('raised')"
    assert process.run(execute_with, code, process.Callback(answer)) == [os.getpid(), "raised"]


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        ("import gpuwitness; raise gpuwitness.WitnessError('a', 'Its own.')", WitnessError, "^Its own.$"),
        ("class Local(Exception): pass\nraise Local('no pickle')", RuntimeError, "Local: no pickle"),
        ("import os; os._exit(1)", WitnessError, "exited with 1 before"),
        ("import os; os.kill(os.getpid(), 9)", WitnessError, "out of memory"),
    ],
)
def test_errors_and_crashes_come_back(code, kind, words):
    with pytest.raises(kind, match=words):
        process.run(execute, code)


@pytest.mark.parametrize("from_terminal", [False, True])
def test_ctrl_c_reaches_the_job_once(from_terminal):
    heard = []

    def started(word):
        heard.append(word)
        if word != "tidied":
            for each in [word] * from_terminal + [os.getpid()]:
                os.kill(each, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        process.run(wait_for_ctrl_c, process.Callback(started))
    assert heard[1:] == ["tidied"]


def test_a_job_dies_with_its_caller_and_leaves_no_view(tmp_path):
    code = "process.run(wait_for_ctrl_c, process.Callback(lambda job: os.kill(os.getpid(), 9)), protect=True)"
    python(code, TMPDIR=str(tmp_path)).communicate(
        timeout=60
    )  # The job holds the pipe for as long as it lives.
    assert not list(tmp_path.iterdir())
