"""A watch's requests: one workload at a time, and the control that runs beside each of its rounds."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from ..cuda.driver import Device
from . import lottery


def control_lane(card: int) -> int:
    """Counting cards from the end gives a control a thread of its own, so it never waits behind a round."""
    return -1 - card


class Watch:
    def __init__(self, device: Device, features: Mapping[str, Callable[[Device], object]]) -> None:
        self._device, self._features = device, features
        self._workload: Any = None

    def prepare(self, workload: str, order: dict[str, Any]) -> Any:
        self.release()
        lottery.load(self._device)
        self._workload = self._features[workload](self._device)
        return self._workload.prepare(**order)

    def round(self, number: int, step: str, order: dict[str, Any]) -> Any:
        if step != "control":
            return getattr(self._workload, step)(**order)
        time.sleep(order["wait_s"])
        return {"elapsed_s": order["wait_s"]}, bytes(order["reply_bytes"])

    def open(self, **order: Any) -> Any:
        return self._workload.open(**order)

    def release(self) -> tuple[dict[str, Any], bytes]:
        if self._workload is not None:
            self._workload.release()
        return {}, b""
