"""A stand-in for the parts of cuBLASLt that only training uses, after NVIDIA's manual. It sees the software
card's memory, and offers one algorithm for each order that it is given."""

import ctypes
import functools

import numpy as np
import torch

from gpuwitness.arithmetic import matmul

TYPES = {0: (torch.float32, "tf32"), 2: (torch.float16, "fp16"), 14: (torch.bfloat16, "bf16")}


def one_chain(product, a, b, bias, dtype):
    return product(a, b) + bias


def split_k(product, a, b, bias, dtype):
    return product(a[..., :64], b[:, :64]) + product(a[..., 64:], b[:, 64:]) + bias


def shorter_blocks(product, a, b, bias, dtype):
    return product(a, b, profile="ampere") + bias


def bias_first(product, a, b, bias, dtype):
    return product(a, b, c=bias)


def bias_after_rounding(product, a, b, bias, dtype):
    return torch.from_numpy(product(a, b)).to(dtype).float().numpy() + bias


def at(address, dtype, shape, strides):
    assert address % 16 == 0
    count = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


class Library:
    def __init__(self, *orders):
        self.orders, self.made = orders, [None]

    def __getattr__(self, name):
        return {"Create": self.create, "ribute": self.set, "estroy": lambda handle: 0}[name[-6:]]

    def create(self, handle, *arguments):
        handle._obj.value = len(self.made)
        self.made.append({"arguments": arguments})
        return 0

    def set(self, handle, attribute, value, size):
        assert size.value == ctypes.sizeof(value._obj)
        self.made[handle.value][attribute] = value._obj.value
        return 0

    def cublasLtMatmulAlgoGetHeuristic(self, *arguments):
        results, count = arguments[-2:]
        for number in range(len(self.orders)):
            results[number].algo.data[0] = number
        count._obj.value = len(self.orders)
        return 0

    def matrix(self, address, handle, transposed=False):
        layout = self.made[handle.value]
        kind, rows, columns, pitch = layout["arguments"]
        assert pitch >= rows
        assert pitch % 8 == rows % 8 == 0  # On any other, the library's kernels add in another order.
        x = at(address, TYPES[kind][0], (layout.get(5, 1), rows, columns), (layout.get(6, 0), 1, pitch))
        return x.mT if transposed else x

    def cublasLtMatmul(
        self, _, handle, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, algo, *rest
    ):
        if self.orders[algo._obj.data[0]] is None:
            return 15  # Offered, and then not supported.
        operation, d = self.made[handle.value], self.matrix(d, d_layout)
        a, b = self.matrix(a, a_layout, operation.get(3)), self.matrix(b, b_layout, operation.get(4))
        assert a.shape[2] % 16 == 0
        bias = np.float32(0)
        if operation.get(7) == 4:
            bias = at(operation[8], d.dtype, (d.shape[1], 1), (1, 0)).float().numpy()
        product = functools.partial(matmul, format=TYPES[self.made[a_layout.value]["arguments"][0]][1])
        sums = self.orders[algo._obj.data[0]](product, a.float().numpy(), b.float().numpy(), bias, d.dtype)
        d.copy_(torch.from_numpy(sums))
        return 0
