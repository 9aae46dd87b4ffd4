"""The little that the operators ask of a machine, and the memory that it lends to tensors."""

import abc
import collections
import math
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.backends.plans import Plan, Shape, contiguous, reach
from gpuwitness.runtime.versions import ARITHMETIC

CHAIN = struct.Struct("<3Q10q")
"""`Chain` in kernels/training/chain.h."""


class View(NamedTuple):
    """A tensor's memory, seen another way. Far cheaper to make than a view of torch's own."""

    of: Tensor
    shape: Shape
    strides: Shape

    @property
    def dtype(self) -> torch.dtype:
        return self.of.dtype

    @property
    def is_cpu(self) -> bool:
        return self.of.is_cpu

    def stride(self) -> Shape:
        return self.strides

    def data_ptr(self) -> int:
        return self.of.data_ptr()


Array = Tensor | View
Stock = Callable[[int, int, int, int], None]
"""A library's product, given the addresses of a, bt, the bias and the result."""


class Attention(NamedTuple):
    """Tensors are (batch, head, row, column)."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    draws: Tensor | None
    """One uniform number for each query, if there is dropout."""
    causal: bool
    scale: float
    keep: float

    @property
    def boost(self) -> float:
        return 1 / self.keep if self.keep else 0.0


class Machine(abc.ABC):
    name: str
    width: int
    """The elements in one pack: see kernels/training/call.h."""
    is_host = False
    has_library = False
    has_values = True
    """False if its tensors may hold placeholders, which no operator should check."""
    arithmetic = ARITHMETIC

    def __init__(self, profile: str) -> None:
        self.profile = profile
        self.multiply_adds: collections.Counter[str] = collections.Counter()
        self.confirmed: dict[object, Stock | None] = {}
        self.began_s, self.confirming_s = time.monotonic(), 0.0
        self.idle: collections.defaultdict[int, list[Any]] = collections.defaultdict(list)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
        if strides is None:
            strides, elements = contiguous(tuple(shape)), math.prod(shape)
        else:
            elements = reach(shape, strides)
        size = elements * dtype.itemsize
        # Eight sizes of block to each power of two, so that shapes which vary still find one.
        grain = 1 << max(9, size.bit_length() - 4)
        room = max(grain, -(-size // grain) * grain)
        return torch_shim.tensor_in(self.borrow(room), self.idle[room], dtype, shape, strides)

    def borrow(self, room: int) -> tuple[int, Any]:
        idle = self.idle[room]
        return idle.pop() if idle else self.allocate(room)

    def perform(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operator that is no composite. `name` tells its function from every other."""
        return function(*args, **kwargs)

    def vary(self) -> None:
        """Told when an operator does what it might not do again, given the same layouts and scalars."""
        return

    @abc.abstractmethod
    def allocate(self, size: int) -> tuple[int, Any]:
        """An address that is a multiple of 64, and whatever keeps it."""

    @abc.abstractmethod
    def write(self, address: int, host_address: int, size: int) -> None: ...

    @abc.abstractmethod
    def read(self, host_address: int, address: int, size: int) -> None: ...

    @abc.abstractmethod
    def run(self, plan: Plan, packed: bytes, elements: int) -> None: ...

    @abc.abstractmethod
    def chain(self, a: Array, bt: Array, format: str, sums: Tensor) -> None:
        """Continues contiguous float32 sums with (batch, m, k) times (batch, n, k) transposed."""

    @abc.abstractmethod
    def digests(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """`digests.pieces` of the memory at each address, a multiple of 16, and size."""

    def stock_products(self, a: Array, bt: Array, format: str, biased: bool, out: Array) -> list[Stock]:
        """A library's kernels for a product so laid out, likely fastest first, in an unknown order."""
        return []

    def fastest_first(self, kernels: Sequence[Stock], *addresses: int) -> Sequence[Stock]:
        return kernels

    def fused_attention(self, kernel: str, attention: Attention, **tensors: Tensor) -> bool:
        """Runs a kernel of kernels/training/attention.cu, if the machine has one that suits."""
        return False

    def close(self) -> None:
        self.idle.clear()


def packed_chain(a: Array, bt: Array, sums: Tensor) -> bytes:
    sizes = (*a.shape[:2], *bt.shape[1:])
    return CHAIN.pack(a.data_ptr(), bt.data_ptr(), sums.data_ptr(), *sizes, *a.stride(), *bt.stride())
