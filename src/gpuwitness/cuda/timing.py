"""Times a launch, to choose between kernels that do the same work."""

from __future__ import annotations

import time
from collections.abc import Callable

from .driver import Device

# A kernel this long is timed well enough by its first run.
_LONG_S = 0.01


def launch_s(device: Device, launch: Callable[[], None], trial_s: float = 0) -> float:
    """The time of one launch, from a trial of at least `trial_s`."""
    device.synchronize()
    launch()  # It loads its code before it returns, so the clock starts only now.
    started_s = time.perf_counter()
    device.synchronize()
    if (first_s := time.perf_counter() - started_s) > max(trial_s, _LONG_S):
        return first_s
    calls, took_s = 0, 0.0
    while took_s <= trial_s:
        calls, started_s = 2 * calls or 1, time.perf_counter()
        for _ in range(calls):
            launch()
        device.synchronize()
        took_s = time.perf_counter() - started_s
    return took_s / calls
