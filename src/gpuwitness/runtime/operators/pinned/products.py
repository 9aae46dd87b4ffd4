"""Matrix products. Each output is one or more chains along K, plus the bias in float32, rounded once."""

import math
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.backends.machine import View
from gpuwitness.runtime.backends.pinned_calls import Here, apply, empty, full, require_here
from gpuwitness.runtime.backends.plans import Unsupported
from gpuwitness.runtime.operators.pinned.library_products import pinned_product, stock_product
from gpuwitness.runtime.operators.pinned.movement import strides_like
from gpuwitness.runtime.operators.pinned.reductions import fold
from gpuwitness.runtime.operators.pinned.table import operators

F32 = torch.float32
# A product this deep, with so few outputs, would leave most of a card idle, and a tensor core cuts toward
# zero at every block of its chain. So K is split. These numbers fix the bits, whatever the library would do.
_DEEP, _FEW_OUTPUTS, _SLICE = 1 << 15, 1 << 21, 1 << 12


def format_of(dtype: torch.dtype, setting: str = "matmul") -> str:
    if dtype is F32:
        return "tf32" if torch_shim.allows_tf32(setting) and not Here.machine.is_host else "fp32"
    if dtype not in (torch.bfloat16, torch.float16):
        raise Unsupported(f"a matrix product in {dtype}")
    return "bf16" if dtype is torch.bfloat16 else "fp16"


def _factors(a: Tensor, b: Tensor, format: str) -> tuple[View, View]:
    """Both with a batch dimension and K last."""
    require_here(a, b)
    if a.dtype is not b.dtype:
        raise RuntimeError(f"expected mat1 and mat2 to have the same dtype, but got: {a.dtype} != {b.dtype}")
    if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({list(a.shape)} and {list(b.shape)})")
    if format == "tf32":  # Rounded here, since libraries differ in how they would.
        a, b = (apply("tf32", x, out=empty(x.shape, F32, strides_like(x))) for x in (a, b))
    (batch, k, n), (across, down, along) = (1, *b.shape)[-3:], (0, *b.stride())[-3:]
    return View(a, (1, *a.shape)[-3:], (0, *a.stride())[-3:]), View(b, (batch, n, k), (across, along, down))


def chain(a: Tensor, b: Tensor, start: Tensor | float = 0) -> Tensor:
    """The float32 sums themselves, always from the pinned kernel."""
    format, sums = format_of(a.dtype), full([*a.shape[:-1], b.shape[-1]], start, F32)
    Here.machine.chain(*_factors(a, b, format), format, sums)
    return sums


def product(
    a: Tensor, b: Tensor, bias: Tensor | None = None, dtype: Any = None, setting: str = "matmul"
) -> Tensor:
    """Of two matrices, or two batches of them."""
    dtype, format, machine = dtype or a.dtype, format_of(a.dtype, setting), Here.machine
    if bias is not None and (a.dim() > 2 or bias.shape != b.shape[-1:] or bias.dtype is not dtype):
        return apply("add", product(a, b, None, F32, setting), bias, k=[1], dtype=dtype)
    if _is_split(a, b):
        sums = _split_product(a.flatten(0, -2), b.flatten(0, -2), setting).view(*a.shape[:-1], -1)
        return (
            apply("copy", sums, dtype=dtype) if bias is None else apply("add", sums, bias, k=[1], dtype=dtype)
        )
    left, right = _factors(a, b, format)
    out = empty([*a.shape[:-1], b.shape[-1]], dtype)
    work = math.prod(left.shape) * right.shape[1]
    stock = (
        work > 0
        and machine.has_library
        and format != "fp32"
        and stock_product(left, right, format, bias, out)
    )
    machine.multiply_adds["stock" if stock else "pinned"] += work
    return out if stock else pinned_product(left, right, format, bias, out)


def _is_split(a: Tensor, b: Tensor) -> bool:
    return (
        a.shape[-1] > _DEEP
        and a.shape[-1] == b.shape[-2]
        and a.shape[:-2] == b.shape[:-2] in ((), (1,))
        and 0 < a.shape[-2] * b.shape[-1] <= _FEW_OUTPUTS
    )


def _split_product(a: Tensor, b: Tensor, setting: str) -> Tensor:
    """The whole slices are one batch of products. What is left of K is added last."""
    whole = len(b) - len(b) % _SLICE
    slices = a[:, :whole].unfold(1, _SLICE, _SLICE).transpose(0, 1), b[:whole].unfold(0, _SLICE, _SLICE).mT
    sums = fold("sum", product(*slices, dtype=F32, setting=setting), 0)
    if whole == len(b):
        return sums
    return apply("add", sums, product(a[:, whole:], b[whole:], dtype=F32, setting=setting), k=[1])


def _add_product(c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1:
        return product(a, b, c)
    start = apply("mul", c, beta, dtype=F32) if beta else 0
    return apply("add", start, product(a, b, dtype=F32), k=[alpha], dtype=a.dtype)


operators(
    {
        "mm.default mm.out bmm.default bmm.out": product,
        "addmm baddbmm": _add_product,
        "mv": lambda a, x: product(a, x.unsqueeze(1)).squeeze(1),
    },
    kind="recovered",
)
operators({"dot": lambda a, b: fold("sum", apply("mul", a, b, dtype=F32), dtype=a.dtype)})
