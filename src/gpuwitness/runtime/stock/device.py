"""What a real card and a CPU that follows it share, as a script's device."""

import functools
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from gpuwitness.core.errors import WitnessError
from gpuwitness.runtime import digests, torch_shim
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.script.device import Around, Used, Watcher
from gpuwitness.runtime.state import bytes_of, form_of
from gpuwitness.runtime.stock import interception
from gpuwitness.runtime.stock.interception import Op, name_of, tensors_in
from gpuwitness.runtime.stock.notes import Kernels, Ledger, Stock
from gpuwitness.runtime.stock.signatures import computes, label

UPLOADING = r"^(_to_copy|copy_|index|index_put_?|_index_put_impl_|_foreach_copy_)$"
"""No other operator may mix the host's tensors with the device's, but for those that hold one number."""
_uploads = functools.cache(lambda name: bool(re.match(UPLOADING, name)))


class StockDevice:
    runs_ahead = False

    def __init__(self, name: str, profile: str, stock: Stock, orders: dict[str, str]) -> None:
        self.name, self.profile, self.stock = name, profile, stock
        major, minor = map(int, stock.torch.split("."))
        self.card = Card(profile, stock.sms, (major, minor), orders)
        self.ledger = Ledger(orders)
        self.around: Around | None = None
        self.refusal: WitnessError | None = None
        self._watcher: Watcher | None = None
        self._told_of_uploads: Callable[[Tensor], None] = lambda x: None

    def observed(self, op: Op, args: Any, kwargs: dict[str, Any], compute: Callable[[], Any]) -> Any:
        """Runs an operator of the device, and tells whoever watches."""
        if _uploads(name_of(op)):
            for x in tensors_in(args[torch_shim.writes(op) :]):
                if x.is_cpu and x.dim() and x.numel():
                    with self.aside():
                        self.uploaded(x)
        result = self.around(op, args, compute) if self.around else compute()
        if self._watcher and computes(op):
            # Later results are often scratch space.
            first = args[0] if result is None else result[0] if isinstance(result, tuple) else result
            with self.aside():
                self._watcher(label(op), [x for x in tensors_in(first) if x.layout is torch.strided])
        return result

    def refuse(self, error: WitnessError) -> None:
        self.refusal = self.refusal or error

    def uploaded(self, x: Tensor) -> None:
        self._told_of_uploads(x)

    def watch(self, watcher: Watcher | None) -> None:
        self._watcher = watcher

    def watch_uploads(self, watcher: Callable[[Tensor], None]) -> None:
        self._told_of_uploads = watcher

    def aside(self) -> AbstractContextManager[object]:
        return interception.aside()

    def start_hashing(self, tensors: Sequence[Tensor]) -> Callable[[], list[bytes]]:
        """`digests.pieces` of each, which lies on the device."""
        raise NotImplementedError

    def digests(self, tensors: Sequence[Tensor]) -> Callable[[], list[bytes]]:
        finish = self.start_hashing([x for x in tensors if not x.is_cpu])
        forms = [(form_of(x), host_pieces(x) if x.is_cpu else None) for x in tensors]

        def finished() -> list[bytes]:
            theirs = iter(finish())
            return [digests.tensor_digest(*form, next(theirs) if own is None else own) for form, own in forms]

        return finished

    def step_ended(self) -> Kernels | None:
        return self.ledger.news()

    def used(self) -> Used:
        return Used({"stock": self.card.multiply_adds}, {})

    def set_idle(self, idle: bool) -> None:
        """A real card cannot draw its numbers without computing, so it goes on."""


def host_pieces(x: Tensor) -> bytes:
    x = x.contiguous()
    return digests.pieces(bytes_of(x))
