"""Makes a script's surroundings the same in every run. Its hash seed is pinned by runtime/process."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from gpuwitness.runtime.pins.workers import Pins, holding

if TYPE_CHECKING:
    from gpuwitness.runtime.backends.machine import Machine


def pinned(
    machine: "Machine | None", in_worker: Callable[[], None] | None = None
) -> AbstractContextManager[None]:
    """Pins unseeded generators and the order of listings, here and in each child of `multiprocessing`.

    A child that is not forked is given the pinned operators of `machine`, if there is one. Every child first
    calls `in_worker`, which must pickle. Version 2 of the operators had no pins, and is run without them.
    """
    active = machine is None or machine.arithmetic > 2
    return holding(
        Pins(active, (machine.profile, machine.arithmetic) if machine and active else None, in_worker)
    )
