"""Standard streams on which no write fails, so that a reader who has left cannot stop a run or its alarm."""

import io
import os
import select
import sys
from typing import Any, TextIO


class Concluded(SystemExit):
    """The exit of a command that has reached a verdict."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class Outlet(io.FileIO):
    lost: str | None = None
    """Why output was lost. A reader that has seen enough, as `head` does, has lost none."""

    def write(self, data: Any, /) -> int:
        try:
            while (count := super().write(data)) is None:  # Another program left it non-blocking.
                select.select([], [self], [])
        except OSError as error:
            if not isinstance(error, BrokenPipeError):
                self.lost = error.strerror
            # Native code and child processes write to the descriptor too.
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.fileno())
            return memoryview(data).nbytes
        return count


def guard() -> Outlet | None:
    """Returns what lies under stdout. A stream that the caller has redirected is left alone."""
    # A closed stream's number would go to the next file that is opened, such as a record.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    stdout = None
    if sys.stderr is sys.__stderr__:
        sys.stderr = _text(Outlet(2, "w", closefd=False), sys.stderr, by_line=True)
    if sys.stdout is sys.__stdout__:
        stdout = Outlet(1, "w", closefd=False)
        sys.stdout = _text(stdout, sys.stdout, by_line=stdout.isatty() or bool(os.getenv("PYTHONUNBUFFERED")))
    return stdout


def _text(outlet: Outlet, old: TextIO | None, by_line: bool) -> TextIO:
    encoding = old.encoding if old else "utf-8"
    errors = old.errors if old and old.errors != "strict" else "backslashreplace"
    return io.TextIOWrapper(io.BufferedWriter(outlet), encoding, errors, line_buffering=by_line)
