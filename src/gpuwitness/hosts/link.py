"""A pair of pipes to a worker, on which no read or write can outlast its deadline."""

import contextlib
import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, BinaryIO

from gpuwitness.core import limits
from gpuwitness.core.clock import CLOCK_ID, NS_PER_S, now_ns
from gpuwitness.hosts import sentry
from gpuwitness.worker.loop import Host, serve

_CHUNK_BYTES = 256 * limits.KIB
_LONGEST_POLL_MS = 60_000
_DRAIN_PAUSE_S = 0.01  # Endless noise on the error stream must not take a core from other sessions.


def deadline_after(duration_s: float) -> int:
    return now_ns() + round(duration_s * NS_PER_S)


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    reading, writing = os.pipe()
    return os.fdopen(reading, "rb", 0), os.fdopen(writing, "wb", 0)


class Link:
    """Reads and writes raise EOFError once the link has ended, and TimeoutError at their deadline."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], undo: contextlib.ExitStack) -> None:
        """`undo` is unwound at the close."""
        self._undo = undo
        self._incoming, self._outgoing = undo.enter_context(incoming), undo.enter_context(outgoing)
        self._interrupted, self._interrupt = map(undo.enter_context, _pipe())
        os.set_blocking(outgoing.fileno(), False)
        self._unread = b""
        self.read_ns = 0
        """When the bytes that were read last arrived."""

    def read(self, deadline_ns: int | None = None) -> bytes:
        if self._unread:
            data, self._unread = self._unread, b""
            return data
        data, self.read_ns = self._receive(deadline_ns)
        return data

    def _receive(self, deadline_ns: int | None) -> tuple[bytes, int]:
        self._wait(self._incoming, select.POLLIN, deadline_ns)
        if data := self._incoming.read(_CHUNK_BYTES):
            return data, now_ns()
        raise EOFError

    def ask_for_stamp(self) -> bool:
        """Whether an empty read will follow all that has arrived by now."""
        return False

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    def write(self, data: bytes, deadline_ns: int) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._outgoing.write(rest) or 0 :]  # None when the pipe is full.
            except BrokenPipeError:
                raise EOFError from None
            if rest:
                self._wait(self._outgoing, select.POLLOUT, deadline_ns)

    def interrupt(self) -> None:
        """Ends every wait, now and later, from any thread."""
        self._interrupt.write(b"\0")

    def close(self) -> None:
        """No other thread may be reading or writing."""
        self._undo.close()

    def _wait(self, stream: IO[bytes], event: int, deadline_ns: int | None) -> None:
        poll = select.poll()
        poll.register(stream, event)
        poll.register(self._interrupted, select.POLLIN)
        while True:
            left_ms = math.inf if deadline_ns is None else (deadline_ns - now_ns()) / 1e6
            if left_ms <= 0:
                raise TimeoutError
            ready = dict(poll.poll(min(left_ms, _LONGEST_POLL_MS)))
            if self._interrupted.fileno() in ready:
                raise EOFError
            if ready:
                return


class ThreadLink(Link):
    """The worker's loop, in a thread of this process."""

    def __init__(self, open_host: Callable[[], Host]) -> None:
        (reader, outgoing), (incoming, writer) = _pipe(), _pipe()

        def run() -> None:
            with reader, writer:
                serve(reader, writer, open_host)

        thread = threading.Thread(target=run, name="simulated-host", daemon=True)
        thread.start()
        undo = contextlib.ExitStack()
        undo.callback(thread.join, limits.HANG_UP_S)
        super().__init__(incoming, outgoing, undo)


class ProcessLink(Link):
    """A transport's process. It gets a session of its own, so it has no terminal to prompt on."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.errors = b""
        """The end of what the transport wrote to its error stream."""
        self._stamped = bytearray()
        self._shell_is_ours = False
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as handed_over:

            def pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[BinaryIO, BinaryIO]:
                reading, writing = _pipe()
                return reader.enter_context(reading), writer.enter_context(writing)

            far_input, outgoing = pipe(handed_over, undo)
            from_host, far_output = pipe(handed_over, handed_over)
            incoming, stamped = pipe(undo, handed_over)
            orders, self._orders = pipe(handed_over, undo)
            errors, far_errors = pipe(undo, handed_over)
            os.set_blocking(errors.fileno(), False)
            self._process = subprocess.Popen(
                command,
                stdin=far_input,
                stdout=far_output,
                stderr=far_errors,
                env={**os.environ, **environment},
                start_new_session=True,
            )
            undo.callback(self._keep_errors, errors)
            undo.callback(self._end_transport)
            super().__init__(incoming, outgoing, undo)
            undo.callback(self._hang_up)

            ends = (from_host.fileno(), outgoing.fileno())
            hang_up_ms = round(limits.HANG_UP_S * 1000)
            numbers = (*ends, self._process.pid, limits.UNREAD_BYTES, hang_up_ms, CLOCK_ID)
            watcher = subprocess.Popen(
                [sys.executable, "-I", "-S", sentry.__file__, *map(str, numbers)],
                stdin=orders,
                stdout=stamped,
                stderr=subprocess.DEVNULL,
                pass_fds=ends,
                start_new_session=True,
            )
            undo.enter_context(watcher)
            undo.callback(watcher.kill)

            drain = threading.Thread(target=self._drain, args=(errors,), name="transport-errors", daemon=True)
            drain.start()
            undo.callback(drain.join)
            undo.callback(self.interrupt)
            self._undo = undo.pop_all()

    @property
    def exit_status(self) -> int | None:
        return self._process.returncode

    def ask_for_stamp(self) -> bool:
        try:
            return bool(self._orders.write(sentry.STAMP_NOW))
        except BrokenPipeError:
            return False

    def take_shell(self) -> None:
        """From now on, the link's end is announced to the host."""
        self._shell_is_ours = True
        with contextlib.suppress(BrokenPipeError):
            self._orders.write(sentry.SHELL_IS_OURS)

    def _receive(self, deadline_ns: int | None) -> tuple[bytes, int]:
        stamped, start = self._stamped, sentry.STAMP.size
        while len(stamped) < start or len(stamped) < start + sentry.STAMP.unpack_from(stamped)[1]:
            stamped += super()._receive(deadline_ns)[0]
        arrived_ns, count = sentry.STAMP.unpack_from(stamped)
        data = bytes(stamped[start : start + count])
        del stamped[: start + count]
        return data, arrived_ns

    def _drain(self, errors: IO[bytes]) -> None:
        with contextlib.suppress(EOFError):
            while True:
                self._wait(errors, select.POLLIN, None)
                if not self._keep_errors(errors):
                    return
                time.sleep(_DRAIN_PAUSE_S)

    def _keep_errors(self, errors: IO[bytes]) -> bool:
        chunk = errors.read(_CHUNK_BYTES) or b""
        self.errors = (self.errors + chunk)[-limits.KEPT_TEXT_BYTES :]
        return bool(chunk)

    def _hang_up(self) -> None:
        with contextlib.suppress(EOFError, TimeoutError):
            if self._shell_is_ours:
                self.write(sentry.HANG_UP, deadline_ns=0)

    def _end_transport(self) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(limits.HANG_UP_S)
        finally:
            # A transport run through sudo cannot be killed.
            with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait(limits.HANG_UP_S)
