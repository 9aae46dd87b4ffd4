"""Runs each check in a process of its own, so that no host's arithmetic, memory or crash reaches another's.

The processes are forks: they start in milliseconds and share the loaded libraries.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar

import msgspec

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.verdict import Finding
from gpuwitness.features.fleet.results import Outcome

T = TypeVar("T")
_TICK_S = 0.01


class Pulse:
    """Measures how long this process is kept from running, and ends it if the run's own process dies."""

    def __init__(self, parent: int) -> None:
        self._parent = parent
        self._beat_s = time.monotonic()
        self._stall_s = 0.0
        self._timing = True
        threading.Thread(target=self._beat, name="pulse", daemon=True).start()

    def stall_s(self) -> float:
        """The longest so far, or before `relax`."""
        if self._timing:
            self._stall_s = max(self._stall_s, time.monotonic() - self._beat_s - _TICK_S)
        return self._stall_s

    def relax(self) -> None:
        """The host's part is over. The arithmetic that follows yields to all that still times a host."""
        self.stall_s()
        self._timing = False
        os.nice(19)

    def _beat(self) -> None:
        while os.getppid() == self._parent:
            time.sleep(_TICK_S if self._timing else 10 * _TICK_S)
            self.stall_s()
            self._beat_s = time.monotonic()
        os._exit(1)


def in_processes(
    work: Callable[[T, Pulse], list[Outcome]], items: Iterable[T], jobs: int
) -> Iterator[tuple[T, list[Outcome] | None]]:
    """Yields each result as it comes, or None if its process died. A WitnessError in one ends them all."""
    context = multiprocessing.get_context("fork")
    running: dict[Connection, tuple[T, BaseProcess]] = {}

    def finish() -> Iterator[tuple[T, list[Outcome] | None]]:
        for pipe in wait(list(running)):
            assert isinstance(pipe, Connection)
            item, process = running.pop(pipe)
            with pipe:
                outcomes = _receive(pipe)
            process.join()
            process.close()
            yield item, outcomes

    try:
        for item in items:
            try:
                reading, writing = context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(work, item, writing, os.getpid()))
                with writing:
                    process.start()
            except OSError as error:
                raise WitnessError(
                    "too-many-jobs", f"Cannot start another check ({error.strerror}); lower --jobs."
                ) from None
            running[reading] = item, process
            if len(running) == jobs:
                yield from finish()
        while running:
            yield from finish()
    finally:
        for pipe, (_, left) in running.items():
            left.kill()
            left.join()
            pipe.close()


def _serve(work: Callable[[T, Pulse], list[Outcome]], item: T, pipe: Connection, parent: int) -> None:
    # Ctrl-C is the parent's to handle. Dying of it here would look like a crash of this host's check.
    signal.signal(signal.SIGINT, lambda *_: None)
    answer: list[Outcome] | Finding
    try:
        answer = work(item, Pulse(parent))
    except WitnessError as error:
        answer = error.finding
    pipe.send_bytes(msgspec.json.encode(answer))


def _receive(pipe: Connection) -> list[Outcome] | None:
    try:
        answer: list[Outcome] | Finding = msgspec.json.decode(pipe.recv_bytes(), type=list[Outcome] | Finding)
    except (EOFError, OSError):
        return None
    if isinstance(answer, Finding):
        raise WitnessError(answer.code, answer.message)
    return answer
