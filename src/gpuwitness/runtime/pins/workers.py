"""Holds the pins, and carries them into each child of `multiprocessing`, however it is started."""

import atexit
import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import forkserver, spawn
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from gpuwitness.runtime.pins import listings
from gpuwitness.runtime.pins.seeds import Seeds


class Pins(NamedTuple):
    active: bool
    device: tuple[str, int] | None
    """A profile, and a version of the operators."""
    in_worker: Callable[[], None] | None


class _Arrival:
    """A new interpreter unpickles this before it imports the script, and so calls `_arrive`."""

    def __init__(self, pins: Pins) -> None:
        self._pins = pins

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._pins,)


def _arrive(pins: Pins) -> None:
    stack = ExitStack()
    atexit.register(stack.close)
    if pins.device:
        from gpuwitness.runtime import torch_shim
        from gpuwitness.runtime.backends.cpu import Cpu
        from gpuwitness.runtime.device import virtual_device

        machine = Cpu(pins.device[0])
        machine.arithmetic = pins.device[1]
        stack.enter_context(virtual_device(machine))
        torch_shim.use_defaults()
    stack.enter_context(holding(pins))
    if pins.active:  # The script's top level runs again, and must draw what it drew in the main process.
        seed_globals()
    if pins.in_worker:
        pins.in_worker()


def seed_globals() -> None:
    random.seed(0), np.random.seed(0), torch.manual_seed(0)  # type: ignore[func-returns-value,no-untyped-call,unused-ignore]


@contextmanager
def holding(pins: Pins) -> Iterator[None]:
    seeds, owner = Seeds(), os.getpid()
    stock_data, stock_start, stock_begin = (
        spawn.get_preparation_data,
        BaseProcess.start,
        vars(BaseProcess)["_bootstrap"],
    )

    def start(process: BaseProcess) -> None:
        vars(process)["_lineage"] = seeds.next_child()
        stock_start(process)

    def begin(process: BaseProcess, *args: Any, **kwargs: Any) -> Any:
        if pins.active:
            seeds.become(vars(process)["_lineage"])
        if pins.in_worker and os.getpid() != owner:
            pins.in_worker()
        return stock_begin(process, *args, **kwargs)

    with ExitStack() as stack:
        change: Any
        for change in (
            (spawn, "get_preparation_data", lambda name: stock_data(name) | {"pins": _Arrival(pins)}),
            (BaseProcess, "start", start),
            (BaseProcess, "_bootstrap", begin),
            # The server has no pins, so it must not be the one to import the script.
            (vars(forkserver)["_forkserver"], "_preload_modules", []),
        ):
            stack.enter_context(mock.patch.object(*change))
        if pins.active:
            stack.enter_context(seeds.supplied())
            stack.enter_context(listings.in_order())
        yield
