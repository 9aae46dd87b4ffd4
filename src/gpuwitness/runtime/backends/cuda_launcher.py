"""Launches kernels of one argument with as little Python as can be: a step has thousands of launches."""

import collections
import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuwitness.cuda.driver import Device, Kernel
from gpuwitness.runtime import _steps

# `Launch` and `Place` in native/training/steps.cpp.
_LAUNCH, _PLACE = struct.Struct("<Q4I"), struct.Struct("<IIQ")

Place = tuple[int, int]
"""An address, as the number of a start and an offset from it."""


class Launcher:
    """For the thread on which the card is current."""

    def __init__(self, device: Device, kernel: Kernel, threads: int, size: int) -> None:
        if kernel._sizes not in (None, [size]):
            raise TypeError(f"Kernel {kernel.name} takes arguments of {kernel._sizes} bytes, not {size}.")
        self._check, self._name, self._threads = device.cuda.check, kernel.name, threads
        self._call = ctypes.cast(device.cuda.library.cuLaunchKernel, ctypes.c_void_p).value or 0
        # Tables point here, so that they follow a change of kernel.
        self._function = ctypes.c_void_p(kernel._function.value)
        self._left = -1

    def change_after(self, launches: int, successor: Callable[[], Kernel]) -> None:
        self._left, self._successor = launches, successor

    def count(self, launches: int) -> None:
        if self._left >= 0:
            self._left -= launches
            if self._left < 0:
                self._function.value = self._successor()._function.value

    def row(self, blocks: int, packed: bytes, places: int = 0) -> bytes:
        where = ctypes.addressof(self._function)
        return _LAUNCH.pack(where, blocks, self._threads, len(packed) // 8, places) + packed

    def queue(self, table: bytes, starts: Sequence[int] = ()) -> None:
        if status := _steps.launch(self._call, table, starts):
            self._check(status, f"Launching {self._name}")


class Launch(NamedTuple):
    launcher: Launcher
    blocks: int
    packed: bytes
    pointers: Sequence[int]
    """Which 64-bit words of the argument are addresses."""


class Table:
    """Launches that are queued together, again and again, on other memory."""

    def __init__(self, launches: Sequence[tuple[Launch, Sequence[Place]]]) -> None:
        self._rows = b"".join(
            each.launcher.row(each.blocks, each.packed, len(places))
            + b"".join(_PLACE.pack(word, *place) for word, place in zip(each.pointers, places, strict=True))
            for each, places in launches
        )
        self._counts = [*collections.Counter(each.launcher for each, _ in launches).items()]

    def __call__(self, starts: Sequence[int]) -> None:
        for launcher, count in self._counts:
            launcher.count(count)
        launcher.queue(self._rows, starts)
