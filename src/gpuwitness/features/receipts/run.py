"""Runs a script on the virtual device, and tells of what it reads and of its state after each step."""

import hashlib
import os
import random
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.refusal import Refusal
from gpuwitness.core.text import printable
from gpuwitness.features.receipts import receipt
from gpuwitness.features.receipts.inputs import Inputs
from gpuwitness.features.receipts.receipt import End, Event, Names, Step, Trace
from gpuwitness.features.receipts.segments.stepper import Stepper
from gpuwitness.runtime import digests, torch_shim
from gpuwitness.runtime.backends.machine import Machine
from gpuwitness.runtime.device import virtual_device
from gpuwitness.runtime.device.dispatch import Dispatcher, tensors_in
from gpuwitness.runtime.state import State, digests_of


class Stop(BaseException):
    """Ends the script where it stands. Not an Exception, so that the script's own handlers let it by."""


def _is_tagged(step: int) -> bool:
    return step <= 10 or step.bit_count() == 1


class Run:
    """`emit` may raise Stop. `on_step` is told of every step, hashed or not."""

    def __init__(
        self,
        machine: Machine,
        emit: Callable[[Event], None],
        on_step: Callable[[int], None],
        most_steps: int | None,
        stepper: Stepper | None = None,
    ) -> None:
        self._stepper = stepper
        self._machine, self._emit, self._on_step, self._most_steps = machine, emit, on_step, most_steps
        self._state = State()
        self._steps = 0
        self._names: tuple[str, ...] = ()
        self._calls: list[tuple[str, bytes]] = []
        self._stopped = False

    def script(self, path: Path, arguments: Sequence[str]) -> None:
        with (
            virtual_device(self._machine) as self._dispatcher,
            modules.register_module_module_registration_hook(self._state.note_module),
            modules.register_module_parameter_registration_hook(self._state.note_module),
            register_optimizer_step_post_hook(self._step),
            self._state.noting_copies() if self._machine.arithmetic > 1 else nullcontext(),
        ):
            torch_shim.use_defaults()
            if self._stepper:
                self._stepper.attach(self._dispatcher, self._state)
            self._dispatcher.watcher = None if self._skipping else self._trace
            try:
                with _as_main(path, arguments), Inputs(path, self._emit).watched():
                    runpy.run_path(str(path), run_name="__main__")
            except Stop:
                self._stopped = True
            except (WitnessError, Refusal):
                raise
            except (Exception, SystemExit) as error:
                if not isinstance(error, SystemExit) or error.code:
                    raise self._dispatcher.refusal or _scripts_own(error, path, self._steps) from None
            self._end(self._dispatcher)

    @property
    def _skipping(self) -> bool:
        return self._stepper is not None and self._stepper.skipping

    def _trace(self, op: Any, written: Any) -> None:
        if len(self._calls) < limits.RECEIPT_CALLS:
            digest = hashlib.sha256(b"".join(digests_of(list(tensors_in(written))))).digest()
            self._calls.append((str(op), digest))

    def _step(self, optimizer: Any, *_: Any) -> None:
        if self._stopped or self._dispatcher.refusal:
            raise self._dispatcher.refusal or Stop
        self._steps += 1
        self._state.note_optimizer(optimizer)
        last = self._stopped = self._steps == self._most_steps
        if self._steps == 1 and not self._skipping:
            self._dispatcher.watcher = None
            names = {name: number for number, name in enumerate(dict(self._calls))}
            calls = tuple(names[name] for name, _ in self._calls)
            self._emit(Trace(tuple(names), calls, digests.tags([digest for _, digest in self._calls])))
        if (last or receipt.is_hashed(self._steps)) and not self._skipping:
            self._hash_state()
        if self._stepper:
            self._stepper.step(self._steps, optimizer)
        self._on_step(self._steps)
        if last:
            raise Stop

    def _hash_state(self) -> None:
        with self._dispatcher.aside():
            tensors = self._state.tensors()
            found = digests_of(list(tensors.values()))
        if tuple(tensors) != self._names:
            self._names = tuple(tensors)
            self._emit(Names(self._names))
        root, tags = (
            hashlib.sha256(b"".join(found)).hexdigest(),
            digests.tags(found) * _is_tagged(self._steps),
        )
        self._emit(Step(self._steps, root, digests.locator(found), tags))

    def _end(self, dispatcher: Dispatcher) -> None:
        if dispatcher.refusal:
            raise dispatcher.refusal
        if not self._steps and not self._stopped:
            raise WitnessError("no-steps", "The script ended before any torch.optim optimizer took a step.")
        with dispatcher.aside():
            models = self._state.weights()
        used = dict(sorted((str(op), str(kind)) for op, kind in dispatcher.used.values()))
        self._emit(End(self._steps, not self._stopped, models, dict(self._machine.multiply_adds), used))


@contextmanager
def _as_main(path: Path, arguments: Sequence[str]) -> Iterator[None]:
    """As `python script` would have it, but seeded, in case the script is not, and printing to stderr."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)  # type: ignore[func-returns-value,no-untyped-call,unused-ignore]
    before = set(sys.modules)
    # Its children and its native code print to the descriptor.
    sys.stdout.flush()
    printed_to = os.dup(1)
    os.dup2(2, 1)
    try:
        with mock.patch.multiple(
            sys, argv=[str(path), *arguments], path=[str(path.parent), *sys.path], stdout=sys.stderr
        ):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(printed_to, 1)
        os.close(printed_to)
        # So that another run in this process reads, and notes, the script's own modules anew.
        for name in set(sys.modules) - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if file.startswith(str(path.parent / name.partition(".")[0])):
                del sys.modules[name]


def _scripts_own(error: BaseException, path: Path, steps: int) -> WitnessError:
    if isinstance(error, FileNotFoundError) and error.filename:
        return WitnessError("missing-file", f"The script needs the file {printable(str(error.filename))}.")
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != str(path):
        frames = frames.tb_next
    if not isinstance(error, SystemExit):
        traceback.print_exception(type(error), error, frames)
    what = printable(f"{type(error).__name__}: {error}")
    return WitnessError("script-error", f"The script {path.name} raised {what}, after {steps} steps.")
