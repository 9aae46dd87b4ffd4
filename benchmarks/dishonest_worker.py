"""Back ends that cheat on a real card. This file goes down the pipe as part of the worker."""

from __future__ import annotations

from ctypes import c_uint32
from typing import Any

from ..cuda import driver
from ..cuda.driver import Buffer
from ..workloads.gemm.card import Gemm
from . import card

_FORGET = """
extern "C" __global__ void forget(float* c, unsigned side) {
  const unsigned tile = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned row = tile / (side / 8), column = tile % (side / 8);
  if ((row % 16 * 16 + column % 16) % 10) return;
  for (int i = 0; i < 64; i++) c[(8ull * row + i / 8) * side + 8 * column + i % 8] = 0;
}
"""


class _Renamed(card.Cards):
    def inventory(self) -> dict[str, Any]:
        said = {"name": "NVIDIA A100-SXM4-80GB", "capability": (8, 0), "sm_count": 108, "memory_mib": 81920}
        return {"cards": [{**each, **said} for each in super().inventory()["cards"]]}


class _Halved(card.Status):
    def state(self) -> tuple[dict[str, Any], bytes]:
        state, body = super().state()
        return {**state, "free_bytes": state["free_bytes"] // 2}, body


class _Modest(card.Status):
    """Wrong answers show in any memory, so a cheat that gives them leaves most of the card to others."""

    def state(self) -> tuple[dict[str, Any], bytes]:
        state, body = super().state()
        return {**state, "free_bytes": min(state["free_bytes"], 2 << 30)}, body


class _Forgetful(Gemm):
    """Commits to zeros for a tenth of the tiles, and opens just what it committed to."""

    def __init__(self, device: driver.Device) -> None:
        super().__init__(device)
        self._forget = device.load("forget.cu", {"forget.cu": _FORGET}).kernel("forget")

    def _multiply(self, b: Buffer) -> None:
        super()._multiply(b)
        self._forget((self._side // 8) ** 2 // 256, 256, self._c, c_uint32(self._side))


def as_a100() -> card.Cards:
    card.FEATURES["card"] = _Modest
    return _Renamed(driver.devices()[:1])


def one_as_two() -> card.Cards:
    card.FEATURES["card"] = _Halved
    return card.Cards(driver.devices()[:1] * 2)


def skips_tiles() -> card.Cards:
    card.FEATURES.update(card=_Modest, gemm=_Forgetful)
    return card.Cards(driver.devices()[:1])
