"""A watch's requests: one probe at a time, and the control that runs beside each of its rounds."""

from __future__ import annotations

import time
from typing import Any

from ..cuda.driver import Device
from . import lottery
from .argon2 import Argon2
from .gemm import Gemm
from .memory import Memory
from .vdf import Vdf

_PROBES = {"argon2": Argon2, "gemm": Gemm, "memory": Memory, "vdf": Vdf}


def control_lane(card: int) -> int:
    """Counting cards from the end gives a control a thread of its own, so it never waits behind a round."""
    return -1 - card


class Watch:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._probe: Any = None

    def prepare(self, probe: str, order: dict[str, Any]) -> Any:
        self.release()
        lottery.load(self._device)
        self._probe = _PROBES[probe](self._device)
        return self._probe.prepare(**order)

    def round(self, number: int, step: str, order: dict[str, Any]) -> Any:
        if step != "control":
            return getattr(self._probe, step)(**order)
        time.sleep(order["wait_s"])
        return {"elapsed_s": order["wait_s"]}, bytes(order["reply_bytes"])

    def open(self, **order: Any) -> Any:
        return self._probe.open(**order)

    def release(self) -> tuple[dict[str, Any], bytes]:
        if self._probe is not None:
            self._probe.release()
        return {}, b""
