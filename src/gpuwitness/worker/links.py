"""Times a card's links to its host and to a neighbour, on the host's own clock."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

from ..cuda import driver

_COPIES = 8


class Links:
    def __init__(self, device: driver.Device) -> None:
        self._device = device

    def measure(self, size: int) -> tuple[dict[str, Any], bytes]:
        device, cards = self._device, driver.devices()
        # Each card sends to the next that it reaches, so that no card is everyone's target.
        peers = [card for card in cards[device.index :] + cards[: device.index] if device.reaches(card)]
        with device.alloc(size) as buffer, device.pinned(size) as host:
            to_card = functools.partial(device.cuda.call, "cuMemcpyHtoD_v2", buffer.address, host, size)
            to_host = functools.partial(device.cuda.call, "cuMemcpyDtoH_v2", host, buffer.address, size)
            found: dict[str, Any] = {
                "to_card_gbs": self._rate_gbs(to_card, size),
                "to_host_gbs": self._rate_gbs(to_host, size),
                "peers": [peer.index for peer in peers],
            }
            if peers:
                with peers[0].alloc(size) as target:
                    found["peer_gbs"] = self._rate_gbs(lambda: device.send(buffer, peers[0], target), size)
        return found, b""

    def _rate_gbs(self, copy: Callable[[], None], size: int) -> float:
        """The first copy wakes the link, and is not counted."""
        for copies in (1, _COPIES):
            started_s = time.perf_counter()
            for _ in range(copies):
                copy()
            self._device.synchronize()
        return round(copies * size / 1e9 / (time.perf_counter() - started_s), 1)
