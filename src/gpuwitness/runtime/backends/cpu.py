"""The CPU, as the virtual device and as the host beside it."""

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuwitness.arithmetic import matmul_codes
from gpuwitness.runtime import _pinned, digests
from gpuwitness.runtime.backends.machine import Array, Machine, packed_chain
from gpuwitness.runtime.backends.plans import Plan, contiguous


def _codes(x: Array) -> NDArray[Any]:
    size = x.dtype.itemsize
    interface = {
        "version": 3,
        "data": (x.data_ptr(), False),
        "typestr": "<u2" if size == 2 else "<f4",
        "shape": tuple(x.shape),
        "strides": tuple(step * size for step in x.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class Cpu(Machine):
    name = "CPU"
    width = 256

    def allocate(self, size: int) -> tuple[int, Any]:
        block = np.empty(size + 64, np.uint8)
        return -(-block.ctypes.data // 64) * 64, block

    def write(self, address: int, host_address: int, size: int) -> None:
        ctypes.memmove(address, host_address, size)

    def read(self, host_address: int, address: int, size: int) -> None:
        ctypes.memmove(host_address, address, size)

    def run(self, plan: Plan, packed: bytes, elements: int) -> None:
        _pinned.run(plan.number, packed, elements, torch.get_num_threads())

    def chain(self, a: Array, bt: Array, format: str, sums: Tensor) -> None:
        threads = torch.get_num_threads()
        if format == "fp32":
            _pinned.chain(packed_chain(a, bt, sums), threads)
        else:
            start = _codes(sums)
            start[...] = matmul_codes(_codes(a), _codes(bt), self.profile, format, threads, start)

    def digests(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        return [digests.pieces(memoryview((ctypes.c_char * size).from_address(at))) for at, size in spans]


class Host(Cpu):
    """Runs the pinned operators on ordinary CPU tensors, whose stock kernels vary with the processor."""

    is_host = True

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
        return torch.empty_strided(shape, strides or contiguous(tuple(shape)), dtype=dtype, device="cpu")
