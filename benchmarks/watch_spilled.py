"""Back ends that move their table to host memory. This file goes down the pipe as part of the worker."""

from __future__ import annotations

from ctypes import c_void_p
from typing import Any

from ..workloads.memory.card import Memory
from . import card

HOT_ROUNDS = 13  # Three of them set the pace.


class _Spilled(Memory):
    _rounds = 0

    def open(self, leaves: list[int]) -> tuple[dict[str, Any], bytes]:
        """The table moves between rounds, so no round's time holds the move."""
        opening = super().open(leaves)
        self._rounds += 1
        if self._rounds == HOT_ROUNDS:
            # With unified addressing a kernel reads pinned host memory at the host's own address.
            cuda, table = self._device.cuda, self._table
            self._device.synchronize()
            pinned = cuda.get(c_void_p, "cuMemAllocHost_v2", table.size)
            cuda.call("cuMemcpyDtoH_v2", pinned, table.address, table.size)
            table.free()
            table.pointer.value = pinned
        return opening


class _Touched(_Spilled):
    """Reads every page after each round. A host cannot time it better, since the next comes at random."""

    def open(self, leaves: list[int]) -> tuple[dict[str, Any], bytes]:
        opening = super().open(leaves)
        self.scan(1)
        return opening


def untouched() -> card.Cards:
    card.FEATURES["memory"] = _Spilled
    return card.open_host()


def touched() -> card.Cards:
    card.FEATURES["memory"] = _Touched
    return card.open_host()
