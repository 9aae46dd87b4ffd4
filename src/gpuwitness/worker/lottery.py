"""Collects a lottery's winners on the card, and says when the search is over."""

from __future__ import annotations

import time
from array import array
from ctypes import c_uint32, c_uint64
from typing import Any

from ..cuda.driver import Buffer, Device, Stream


class Search:
    """Over at `winners` winners, or when one more stretch of work would outlast `window_s`."""

    def __init__(self, device: Device, difficulty: int, winners: int, window_s: float | None) -> None:
        self._started_s = self._looked_s = time.monotonic()
        self._difficulty, self._room, self._window_s = difficulty, winners, window_s
        self._pick = load(device)
        self._found = device.alloc(8 + 8 * winners)
        self._found.zero()

    def pick(self, digests: Buffer, first: int, count: int, stream: Stream | None = None) -> None:
        arguments = c_uint32(count), c_uint64(first), c_uint32(self._difficulty), c_uint32(self._room)
        self._pick(-(-count // 256), 256, digests, *arguments, self._found, stream=stream)

    def over(self) -> bool:
        full = self._count() == self._room
        before_s, self._looked_s = self._looked_s, time.monotonic()
        next_look_s = 2 * self._looked_s - before_s - self._started_s
        return full or (self._window_s is not None and next_look_s > self._window_s)

    def answer(self) -> tuple[dict[str, Any], bytes]:
        return {"elapsed_s": time.monotonic() - self._started_s}, self._found.read(8, 8 * self._count())

    def _count(self) -> int:
        return min(array("Q", self._found.read(0, 8))[0], self._room)

    def __enter__(self) -> Search:
        return self

    def __exit__(self, *_: object) -> None:
        self._found.free()


def load(device: Device) -> Any:
    """Compiles at the first call, which must come before any clock starts."""
    return device.load("lottery.cu").kernel("pick_winners")
