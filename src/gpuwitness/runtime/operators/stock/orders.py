"""The orders in which a closed library may add a product's terms. Each has a short name, for receipts."""

import functools
import re
from typing import NamedTuple

import torch
from msgspec.structs import astuple, replace
from torch import Tensor

from gpuwitness.arithmetic import _arithmetic
from gpuwitness.arithmetic.designs import design, layout
from gpuwitness.runtime.operators.stock import native
from gpuwitness.runtime.operators.stock.table import Unfollowed

ENDINGS = ("", "addend-fused", "unfused", "after-rounding")
"""How alpha * sum + beta * addend is rounded. In the first, the product with alpha is fused."""
_HALVES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_NAME = re.compile(r"(fma|mma(?:4|8|16))(?:/([1-9]\d{0,2}))?(?: split([1-9]\d{0,9}))?(?: ([a-z-]+))?")


class Order(NamedTuple):
    unit: str
    """`fma`, or `mma16` for a tensor core's blocks of 16."""
    tile: int = 0
    """What is left of K after whole tiles of this length is taken first, in blocks of its own."""
    split: int = 0
    """Slices of this length are summed apart, and then added in turn."""
    ending: str = ""

    def __str__(self) -> str:
        parts = [self.unit + f"/{self.tile}" * bool(self.tile), self.split and f"split{self.split}"]
        return " ".join(part for part in (*parts, self.ending) if part)


@functools.lru_cache(1024)
def order_named(name: str) -> Order:
    """The name may come from a stranger's receipt."""
    found = _NAME.fullmatch(name)
    if not found or (found[4] or "") not in ENDINGS:
        raise Unfollowed(f"a product in the unknown order {name[:60]!r}")
    return Order(found[1], int(found[2] or 0), int(found[3] or 0), found[4] or "")


def _go_on(profile: str, unit: str, a: Tensor, bt: Tensor, sums: Tensor) -> None:
    if unit == "fma":
        a, bt = a.float(), bt.float()
        native.call("fused_chain", a, a.stride(), bt, bt.stride(), sums, *sums.shape, a.shape[2])
    elif not native.is_idle():
        format = _HALVES.get(a.dtype, "tf32")
        codes = [(x if format == "tf32" else x.view(torch.uint16)).numpy() for x in (a, bt)]
        fields = astuple(replace(design(profile, format), length=int(unit[3:]))), astuple(layout(format))
        _arithmetic.accumulate(*codes, sums.numpy(), *fields, False, False, torch.get_num_threads())


def _chain(profile: str, order: Order, a: Tensor, bt: Tensor) -> Tensor:
    sums = torch.zeros(*a.shape[:2], bt.shape[1], dtype=torch.float32)
    if odd := order.tile and a.shape[2] % order.tile:
        _go_on(profile, order.unit, a[..., :odd], bt[..., :odd], sums)
        a, bt = a[..., odd:], bt[..., odd:]
    _go_on(profile, order.unit, a, bt, sums)
    return sums


def summed(profile: str, order: Order, a: Tensor, bt: Tensor) -> Tensor:
    """The float32 sums (batch, m, n) of `a` (batch, m, k) and `bt` (batch, n, k)."""
    slices = zip(*(x.detach().split(order.split or a.shape[2], 2) for x in (a, bt)), strict=True)
    return functools.reduce(Tensor.add_, (_chain(profile, order, *pair) for pair in slices))


def ended(
    order: Order, sums: Tensor, dtype: torch.dtype, addend: Tensor | None, alpha: float, beta: float
) -> Tensor:
    out = sums if dtype == torch.float32 else torch.empty(sums.shape, dtype=dtype)
    n = sums.shape[-1]
    if addend is not None:
        is_bias = addend.shape[-1:] == (addend.numel(),) == (n,)
        addend = (addend if is_bias else addend.expand(sums.shape)).contiguous()
    stride = n * (addend is not None and addend.numel() > n)
    factors = float(alpha), float(beta), ENDINGS.index(order.ending)
    native.call("end_product", dtype, out, sums, sums.numel() // n, n, addend, stride, *factors)
    return out
