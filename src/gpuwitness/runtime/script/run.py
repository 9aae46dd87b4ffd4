"""One run of a script on a device, step by step."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from torch.optim import Optimizer

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.runtime.script.device import Device
from gpuwitness.runtime.script.main import Stop, run_main
from gpuwitness.runtime.script.steps import Steps


class Observer(Protocol):
    """Each method is called with the device entered, and may raise Stop."""

    @property
    def in_worker(self) -> Callable[[], None] | None:
        """As `Device.entered` takes it."""

    def watching(self) -> AbstractContextManager[object]:
        """Holds while the script runs."""

    def step(self, number: int, optimizer: Optimizer | None, last: bool) -> None:
        """`last` if the script is about to be stopped."""

    def end(self, steps: int, whole: bool) -> None:
        """`whole` unless the script was stopped."""


def run_script(
    path: Path,
    arguments: Sequence[str],
    device: Device,
    steps: Steps,
    observer: Observer,
    most_steps: int | None = None,
) -> None:
    taken, stopped = 0, False

    def stepped(optimizer: Optimizer | None) -> None:
        nonlocal taken, stopped
        if stopped or device.refusal:  # The script has caught it, and gone on.
            raise device.refusal or Stop
        taken += 1
        stopped = taken == most_steps
        observer.step(taken, optimizer, stopped)
        if stopped:
            raise Stop

    with _naming_the_line(path), device.entered(observer.in_worker), steps(stepped):
        whole = False
        try:
            with observer.watching():
                whole = run_main(path, arguments, lambda: taken, lambda: device.refusal)
        except Stop:
            pass
        if device.refusal:
            raise device.refusal
        observer.end(taken, whole and not stopped)


@contextmanager
def _naming_the_line(script: Path) -> Iterator[None]:
    """A refused operator is placed at the innermost line in the script, or in a module beside it."""
    try:
        yield
    except WitnessError as error:
        frames = (
            (Path(frame.f_code.co_filename), line) for frame, line in traceback.walk_tb(error.__traceback__)
        )
        own = [
            f"{printable(file.name)}, line {line}" for file, line in frames if file.parent == script.parent
        ]
        if own and error.code in ("not-followed", "unsupported-operator"):
            error.message = f"{own[-1]}: {error.message}"
        raise
