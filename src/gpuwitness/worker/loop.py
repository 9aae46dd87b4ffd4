"""Reads requests, runs each card's on that card's own thread, and sends each reply when it is ready."""

from __future__ import annotations

import contextlib
import json
import queue
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, BinaryIO, Protocol

from ..core.refusal import Refusal
from . import frames

_IDLE_THREADS_S = 0.2  # Long enough for idle threads to end. A busy one is not waited for.
_MESSAGE_CHARS = 2000  # A compiler's whole log must not make a refusal an oversized frame.
_NEVER_S = 1e9  # JSON has no infinity.


class Host(Protocol):
    """A back end. A simulated one may return bare bytes, which go down the pipe as they are."""

    def inventory(self) -> dict[str, Any] | bytes: ...

    def handle(
        self, card: int, op: str, args: dict[str, Any], body: bytes
    ) -> tuple[dict[str, Any], bytes] | bytes: ...


def serve(reader: BinaryIO, writer: BinaryIO, open_host: Callable[[], Host]) -> None:
    """Returns as soon as the pipe closes or holds something other than a frame, even in mid-round."""

    def take(count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            chunk = reader.read(count - len(data))
            if not chunk:
                raise EOFError
            data += chunk
        return bytes(data)

    server = _Server(writer, open_host)
    try:
        # A terminal that has hung up gives an OSError where a pipe gives its end.
        with contextlib.suppress(EOFError, OSError, frames.FrameError):
            while True:
                header_bytes, body_bytes = frames.read_lengths(take)
                server.submit(json.loads(take(header_bytes)), take(body_bytes))
    finally:
        server.stop()


class _Server:
    def __init__(self, writer: BinaryIO, open_host: Callable[[], Host]) -> None:
        self._writer = writer
        self._writing = threading.Lock()
        self._open_host = open_host
        self._opening = threading.Lock()
        self._host: Host | None = None
        self._queues: dict[int | None, queue.SimpleQueue[tuple[dict[str, Any], bytes] | None]] = {}
        self._threads: list[threading.Thread] = []
        self._stopped = False

    def submit(self, request: dict[str, Any], body: bytes) -> None:
        card = request["card"]
        if card not in self._queues:
            self._queues[card] = queue.SimpleQueue()
            thread = threading.Thread(target=self._work, args=(card,), name=f"card-{card}", daemon=True)
            self._threads.append(thread)
            thread.start()
        self._queues[card].put((request, body))

    def stop(self) -> None:
        self._stopped = True
        for waiting in self._queues.values():
            waiting.put(None)
        deadline = time.monotonic() + _IDLE_THREADS_S
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _work(self, card: int | None) -> None:
        while (job := self._queues[card].get()) is not None and not self._stopped:
            request, body = job
            try:
                frame = self._answer(request, body)
            except BaseException as error:  # Even a library's sys.exit() must not leave a request unanswered.
                frame = _refuse(request["id"], error)
            try:
                self._write(frame)
            except (OSError, ValueError):
                return

    def _answer(self, request: dict[str, Any], body: bytes) -> bytes:
        with self._opening:
            if self._host is None:
                self._host = self._open_host()
        answer: tuple[dict[str, Any], bytes] | bytes
        if request["card"] is not None:
            answer = self._host.handle(request["card"], request["op"], request["args"], body)
        elif request["op"] == "inventory":
            inventory = self._host.inventory()
            answer = inventory if isinstance(inventory, bytes) else (inventory, b"")
        else:
            raise Refusal("bad-request", f"The request {request['op']} names no card.")
        if isinstance(answer, bytes):
            return answer
        value = dict(answer[0])
        modelled_s = value.pop("modelled_s", None)
        return _reply({"id": request["id"], "value": value}, modelled_s, answer[1])

    def _write(self, frame: bytes) -> None:
        rest = memoryview(frame)
        with self._writing:
            while rest:
                rest = rest[self._writer.write(rest) :]
            self._writer.flush()


def _reply(header: dict[str, Any], modelled_s: float | None, body: bytes = b"") -> bytes:
    if modelled_s is not None:
        header["modelled_s"] = min(float(modelled_s), _NEVER_S)
    return frames.pack(_json(header), body)


def _json(header: dict[str, Any]) -> bytes:
    # Text read in an ASCII locale can hold lone surrogates, which are not valid JSON.
    text = json.dumps(header, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "replace")


def _refuse(request_id: int, error: BaseException) -> bytes:
    if isinstance(error, Refusal):
        code, message = error.code, error.message
    elif isinstance(error, MemoryError):
        code, message = "out-of-memory", str(error) or "The worker ran out of memory."
    else:
        place = traceback.extract_tb(error.__traceback__)[-1]
        code = "worker-error"
        message = f"{type(error).__name__} at {PurePath(place.filename).name}:{place.lineno}: {error}"
    refusal = {"code": str(code), "message": str(message)[:_MESSAGE_CHARS]}
    return _reply({"id": request_id, "error": refusal}, getattr(error, "modelled_s", None))
