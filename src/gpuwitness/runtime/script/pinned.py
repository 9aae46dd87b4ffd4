"""The virtual device with our own operators, on a CPU or a card."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor

from gpuwitness.core.errors import WitnessError
from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.backends.machine import Machine
from gpuwitness.runtime.device import virtual_device
from gpuwitness.runtime.script.device import Used, Watcher
from gpuwitness.runtime.state import digests_of


class PinnedDevice:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    @contextmanager
    def entered(self) -> Iterator[None]:
        self.machine.multiply_adds.clear()
        with virtual_device(self.machine) as self.dispatcher:
            torch_shim.use_defaults()
            yield

    def aside(self) -> AbstractContextManager[object]:
        return self.dispatcher.aside()

    def digests(self, tensors: Sequence[Tensor]) -> list[bytes]:
        return digests_of(tensors)

    def watch(self, watcher: Watcher | None) -> None:
        self.dispatcher.watcher = watcher

    @property
    def refusal(self) -> WitnessError | None:
        return self.dispatcher.refusal

    def used(self) -> Used:
        operators = sorted((str(op), str(kind)) for op, kind in self.dispatcher.used.values())
        return Used(dict(self.machine.multiply_adds), dict(operators))
