"""The job's side: all that its process does."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gpuwitness.runtime.process import file_view, write_guard
from gpuwitness.runtime.process.messages import Call, Order, Outcome, outcome_of, unpack

# A terminal's Ctrl-C comes twice: directly, and from the caller.
_ECHO_S = 1.0


class _Caller:
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._process, self._lock = pipe, os.getpid(), threading.Lock()
        self._interrupted_s = -_ECHO_S
        self._talking = self._owed = False

    def interrupt(self, number: int, frame: object) -> None:
        """One that comes in the middle of a message waits for its end."""
        if time.monotonic() - self._interrupted_s < _ECHO_S:
            return
        self._interrupted_s, self._owed = time.monotonic(), self._talking
        if not self._talking:
            raise KeyboardInterrupt

    def call(self, call: Call) -> Any:
        if os.getpid() != self._process:
            raise RuntimeError("A job's child cannot call back to the job's caller.")
        with self._lock:
            self._talking = threading.current_thread() is threading.main_thread()
            try:
                self._pipe.send(call)
                outcome: Outcome = self._pipe.recv()
            finally:
                self._talking = False
            if self._owed:
                self._owed = False
                raise KeyboardInterrupt
        return outcome.unwrap()

    def finish(self, outcome: Outcome) -> bool:
        """Whether the caller is still there."""
        if os.getpid() != self._process:  # The script forked, and its child ran to the end too.
            os._exit(int(outcome.error is not None))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        with self._lock, suppress(ConnectionError):
            self._pipe.send(outcome)
            return True
        return False


def _die_with_the_caller(watched: int, scratch: str | None) -> None:
    os.read(watched, 1)
    if scratch:
        file_view.abandon(Path(scratch))
    os._exit(2)


def main(pipe_number: int, watched: int) -> None:
    for descriptor in (pipe_number, watched):
        os.set_inheritable(descriptor, False)
    pipe = Connection(pipe_number)
    order: Order = pipe.recv()
    sys.path[:], sys.argv[:] = order.search_path, order.argv
    caller = _Caller(pipe)
    # Started before the guard, which binds a thread and those that it starts, so that it can remove the view.
    watcher = threading.Thread(target=_die_with_the_caller, args=(watched, order.scratch), daemon=True)
    watcher.start()

    def work() -> Any:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, caller.interrupt)
        if order.scratch:
            write_guard.confine([order.scratch, *order.writable])
            file_view.enter(Path(order.scratch), order.writable)
        function, args = unpack(order.job, caller.call)
        return function(*args)

    if not caller.finish(outcome_of(work)):
        watcher.join()
