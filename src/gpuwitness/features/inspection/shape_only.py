"""Machines that compute only what is small: indices and masks are true, and weights cost nothing."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuwitness.runtime.backends.cpu import Cpu
from gpuwitness.runtime.backends.machine import Array, Attention
from gpuwitness.runtime.backends.plans import Plan, contiguous, reach

# A kernel over this many elements takes about as long as the Python that launches it.
SMALL = 1 << 16
# Whole numbers steer a script, so they are computed up to the size of a mask over 4,096 tokens.
_SMALL_WHOLE = 1 << 24
_READ_BYTES = 1 << 22
# Linux's MAP_NORESERVE, which Python names only from 3.13. Untouched pages then count for nothing.
_UNRESERVED = 0x4000 * hasattr(mmap, "MAP_POPULATE")


class TooLargeError(Exception):
    """An operator wants to do its work on the host."""


def is_large(shape: Sequence[int], dtype: torch.dtype) -> bool:
    return math.prod(shape) > (SMALL if dtype.is_floating_point else _SMALL_WHOLE)


def _zeros(size: int) -> Any:
    if size < SMALL:
        return np.zeros(size, np.uint8)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _UNRESERVED), np.uint8)


class ShapeOnly(Cpu):
    has_values = False
    skipping = False
    """The current operator has met a product or a large tensor. The dispatcher clears it."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
        ShapeOnly.skipping |= is_large(shape, dtype)
        self.idle.clear()  # A used block would not read as zeros, which are valid as indices too.
        return super().empty(shape, dtype, strides)

    def allocate(self, size: int) -> tuple[int, Any]:
        block = _zeros(size + 64)
        return -(-block.ctypes.data // 64) * 64, block

    def write(self, address: int, host_address: int, size: int) -> None:
        if not ShapeOnly.skipping or size <= 2 * SMALL:
            super().write(address, host_address, size)

    def read(self, host_address: int, address: int, size: int) -> None:
        if ShapeOnly.skipping and size > _READ_BYTES:
            raise TooLargeError
        super().read(host_address, address, size)

    def run(self, plan: Plan, packed: bytes, elements: int) -> None:
        if not ShapeOnly.skipping or elements <= SMALL:
            super().run(plan, packed, elements)

    def chain(self, a: Array, bt: Array, format: str, sums: Tensor) -> None:
        ShapeOnly.skipping = True

    def fused_attention(self, kernel: str, attention: Attention, **tensors: Tensor) -> bool:
        ShapeOnly.skipping = True
        return True


class ShapeOnlyHost(ShapeOnly):
    is_host = True

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
        strides = strides or contiguous(tuple(shape))
        if not is_large(shape, dtype):
            x = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            ctypes.memset(x.data_ptr(), 0, x.untyped_storage().nbytes())
            return x
        ShapeOnly.skipping = True
        storage = torch.from_numpy(_zeros(reach(shape, strides) * dtype.itemsize)).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)
