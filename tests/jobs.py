"""Where the tests' jobs run, so that none pays for importing torch.

A job that needs no protection is a plain call. A protected one is forked from a server that has imported
torch and has run nothing. Its output reaches `capfd`, not `capsys`, and it sees no test's mocks.
"""

import contextlib
import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback

import pytest

from gpuwitness.runtime.process import caller, file_view, job

REAL_START, REAL_STAYS_HERE = caller.start, caller.stays_here


class Forked:
    """As much of a Popen as a job's caller uses. The server writes the job's number, and later its status."""

    def __init__(self, line):
        self.line, self.returncode = line, None
        self.pid = int(line.recv(32))

    def poll(self):
        return (
            self.wait()
            if self.returncode is None and select.select([self.line], [], [], 0)[0]
            else self.returncode
        )

    def wait(self):
        if self.returncode is None:
            with self.line:
                self.returncode = int(self.line.recv(32))
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Server:
    def __init__(self):
        self.lock, self.process = threading.Lock(), None

    def start(self, variables, *descriptors):
        with self.lock:
            if not self.process:
                self.door, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                settings = {"PYTHONHASHSEED": "0", file_view.PRELOAD: file_view.library()}
                with theirs:
                    self.process = subprocess.Popen(
                        [sys.executable, "-P", __file__], stdin=theirs, env=os.environ | settings
                    )
            line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                order = json.dumps([variables, os.getcwd()]).encode()  # noqa: PTH109
                socket.send_fds(self.door, [order], [theirs.fileno(), 1, 2, *descriptors])
        return Forked(line)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.door.close()


@pytest.fixture(scope="session", autouse=True)
def job_server():
    server = Server()

    def stays_here(protect, hash_seed, environment):
        return not protect and not environment

    def start(variables, *descriptors):
        fits = sys.platform == "linux" and variables["PYTHONHASHSEED"] == "0"
        return (server.start if fits else REAL_START)(variables, *descriptors)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(caller, "start", start)
        patch.setattr(caller, "stays_here", stays_here)
        yield
    server.stop()


@pytest.fixture
def in_process(monkeypatch):
    """Every job is a plain call: mocks reach it, and nothing protects the files."""
    monkeypatch.setattr(caller, "stays_here", lambda *_: True)


@pytest.fixture
def apart(monkeypatch):
    """Every job has a process of its own, and so a pinned hash seed."""
    monkeypatch.setattr(caller, "stays_here", lambda *_: False)


@pytest.fixture
def as_shipped(monkeypatch):
    """Jobs start as they do for a user, in a new interpreter."""
    monkeypatch.setattr(caller, "start", REAL_START)
    monkeypatch.setattr(caller, "stays_here", REAL_STAYS_HERE)


@pytest.fixture(autouse=True)
def jobs_beside_the_software_card(request):
    """Its faults and its counts live in this process."""
    if {"install_card", "device"} & {*request.fixturenames} and "apart" not in request.fixturenames:
        request.getfixturevalue("in_process")


def become_job(variables, folder, out, error, *descriptors):
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0), os.dup2(out, 1), os.dup2(error, 2)
        os.environ.clear(), os.environ.update(variables), os.chdir(folder)
        job.main(*descriptors)
        sys.stdout.flush(), sys.stderr.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def serve():
    with contextlib.suppress(ImportError):
        from gpuwitness.runtime import device, torch_shim  # noqa: F401

        torch_shim.load_compiler()
    gc.freeze()
    door, lines = socket.socket(fileno=os.dup(0)), {}
    while True:
        for ready in select.select([door, *lines], [], [])[0]:
            if ready is not door:
                child, line = lines.pop(ready)
                with contextlib.suppress(OSError):
                    os.write(line, b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
                os.close(line), os.close(ready)
                continue
            order, descriptors, _, _ = socket.recv_fds(door, 1 << 20, 8)
            if not order:
                return
            line, *given = descriptors
            if not (child := os.fork()):
                become_job(*json.loads(order), *given)
            os.write(line, b"%d" % child)
            lines[os.pidfd_open(child)] = child, line
            for each in given:
                os.close(each)


if __name__ == "__main__":
    serve()
