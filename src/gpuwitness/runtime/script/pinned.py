"""The virtual device with our own operators, on a CPU or a card."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from gpuwitness.core.errors import WitnessError
from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.backends.machine import Machine
from gpuwitness.runtime.device import virtual_device
from gpuwitness.runtime.pins import pinned
from gpuwitness.runtime.script.device import Used, Watcher
from gpuwitness.runtime.state import digests_of, tensors_in

# No other operator may mix the host's tensors with the device's, but for those that hold one number.
_UPLOADING = ("aten::_to_copy", "aten::copy_", "aten::index", "aten::_index_put", "aten::_foreach_copy")


class PinnedDevice:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.around: Callable[[Any, Any, Callable[[], Any]], Any] | None = None
        """As the dispatcher's."""
        self._uploaded: Callable[[Tensor], None] | None = None

    @contextmanager
    def entered(self, in_worker: Callable[[], None] | None = None) -> Iterator[None]:
        self.machine.multiply_adds.clear()
        with virtual_device(self.machine) as self.dispatcher, pinned(self.machine, in_worker):
            torch_shim.use_defaults()
            self.dispatcher.around = self._around
            yield

    def _around(self, op: Any, args: Any, compute: Callable[[], Any]) -> Any:
        if self._uploaded and op.__qualname__.startswith(_UPLOADING):
            for x in tensors_in(args[torch_shim.writes(op) :]):
                # A lone float is how a script logs the time.
                lone_float = not x.dim() and x.is_floating_point()
                if x.is_cpu and not lone_float and x.numel() and x.layout is torch.strided:
                    self._uploaded(x)
        return self.around(op, args, compute) if self.around else compute()

    def watch_uploads(self, watcher: Callable[[Tensor], None]) -> None:
        self._uploaded = watcher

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
