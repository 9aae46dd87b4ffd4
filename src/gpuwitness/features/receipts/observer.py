"""Tells of what a running script reads, and of its state after each step."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.features.receipts import receipt
from gpuwitness.features.receipts.inputs import Inputs
from gpuwitness.features.receipts.receipt import End, Event, Names, Step, Trace, Weight
from gpuwitness.features.receipts.segments.stepper import Stepper
from gpuwitness.runtime import digests
from gpuwitness.runtime.device.dispatch import tensors_in
from gpuwitness.runtime.script.device import Device
from gpuwitness.runtime.script.run import run_script
from gpuwitness.runtime.script.steps import Steps, optimizer_steps
from gpuwitness.runtime.state import State


def _is_tagged(step: int) -> bool:
    return step <= 10 or step.bit_count() == 1


class Observer:
    """`emit` may raise Stop. `on_step` is told of every step, hashed or not."""

    def __init__(
        self,
        device: Device,
        emit: Callable[[Event], None],
        on_step: Callable[[int], None],
        stepper: Stepper | None = None,
    ) -> None:
        self._device, self._emit, self._on_step, self._stepper = device, emit, on_step, stepper
        self._state = State()
        self._names: tuple[str, ...] = ()
        self._calls: list[tuple[str, bytes]] = []

    def run(
        self, script: Path, arguments: Sequence[str], most_steps: int | None, steps: Steps = optimizer_steps
    ) -> None:
        self._script = script
        run_script(script, arguments, self._device, steps, self, most_steps)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._stepper:
            self._stepper.attach(self._device, self._state)
        self._device.watch(None if self._skipping else self._trace)
        with self._state.noting_modules(), Inputs(self._script, self._emit).watched():
            yield

    @property
    def _skipping(self) -> bool:
        return self._stepper is not None and self._stepper.skipping

    def _trace(self, op: Any, written: Any) -> None:
        if len(self._calls) < limits.RECEIPT_CALLS:
            digest = hashlib.sha256(b"".join(self._device.digests(list(tensors_in(written))))).digest()
            self._calls.append((str(op), digest))

    def step(self, number: int, optimizer: Optimizer | None, last: bool) -> None:
        if optimizer:
            self._state.note_optimizer(optimizer)
        if number == 1 and not self._skipping:
            self._device.watch(None)
            names = {name: place for place, name in enumerate(dict(self._calls))}
            calls = tuple(names[name] for name, _ in self._calls)
            self._emit(Trace(tuple(names), calls, digests.tags([digest for _, digest in self._calls])))
        if (last or receipt.is_hashed(number)) and not self._skipping:
            self._hash_state(number)
        if self._stepper:
            self._stepper.step(number, optimizer)
        self._on_step(number)

    def _hash_state(self, number: int) -> None:
        with self._device.aside():
            tensors = self._state.tensors()
            found = self._device.digests(list(tensors.values()))
        if tuple(tensors) != self._names:
            self._names = tuple(tensors)
            self._emit(Names(self._names))
        root = hashlib.sha256(b"".join(found)).hexdigest()
        self._emit(Step(number, root, digests.locator(found), digests.tags(found) * _is_tagged(number)))

    def end(self, steps: int, whole: bool) -> None:
        if whole and not steps:
            raise WitnessError("no-steps", "The script ended before any torch.optim optimizer took a step.")
        with self._device.aside():
            models = tuple(
                tuple(
                    Weight(names, digest.hex())
                    for names, digest in zip(model, self._device.digests([*model.values()]), strict=True)
                )
                for model in self._state.weights()
            )
        self._emit(End(steps, whole, models, *self._device.used()))
