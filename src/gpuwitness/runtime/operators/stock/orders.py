"""The orders in which a closed library may add a product's terms. Each has a short name, for receipts."""

import functools
import re
from typing import Any, NamedTuple

import torch
from msgspec.structs import astuple, replace
from torch import Tensor

from gpuwitness.arithmetic import _arithmetic
from gpuwitness.arithmetic.designs import design, layout
from gpuwitness.core.text import printable
from gpuwitness.runtime.operators.stock import native
from gpuwitness.runtime.operators.stock.table import Unfollowed

ENDINGS = ("", "addend-fused", "unfused", "after-rounding")
"""How alpha * sum + beta * addend is rounded. In the first, the product with alpha is fused."""
TREES = ("", "halves", "pairs")
"""How partial sums meet: in turn, the upper half onto the lower, or each with its neighbour."""
CUTS = ("", "away", "cut")
"""How float32 becomes tf32: to the nearest with ties to even or away from zero, or towards zero."""
LONGEST_RUN = 999
_SHORTEST_SPLIT = 8
_PARTIAL_SUMS = 1 << 26
"""Of all ways, held at once."""
_HALVES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_NAME = re.compile(
    r"(fma|mma(?:4|8|16))(?:/([1-9]\d{0,2}))?(?: split([1-9]\d{0,9}))?(?: ways([1-9]\d{0,3})x([1-9]\d{0,2}))?"
    + "".join(f"(?: ({'|'.join(choices[1:])}))?" for choices in (TREES, CUTS, ENDINGS))
)


class Order(NamedTuple):
    unit: str
    """`fma`, or `mma16` for a tensor core's blocks of 16."""
    tile: int = 0
    """What is left of K after whole tiles of this length is taken first, in blocks of its own."""
    split: int = 0
    """Slices of this length are summed apart, and then added in turn."""
    ways: int = 0
    run: int = 0
    """A slice is dealt to so many `ways`, this many neighbours at a time, and each way has its own sum."""
    tree: str = ""
    cut: str = ""
    ending: str = ""

    def __str__(self) -> str:
        parts = [self.unit + f"/{self.tile}" * bool(self.tile), self.split and f"split{self.split}"]
        parts += [self.ways and f"ways{self.ways}x{self.run}", self.tree, self.cut, self.ending]
        return " ".join(part for part in parts if part)


@functools.lru_cache(1024)
def order_named(name: str) -> Order:
    """The name may come from a stranger's receipt."""
    if not (found := _NAME.fullmatch(name)):
        raise Unfollowed(f"a product in the unknown order {printable(name, 60)}")
    unit, *counts, tree, cut, ending = found.groups("")
    tile, split, ways, run = (int(count or 0) for count in counts)
    return Order(unit, tile, split, ways, run, tree, cut, ending)


def order_for(name: str, dtype: torch.dtype, depth: int, tf32: bool) -> Order:
    """A stranger's order may neither round more than the script allows, nor be mostly padding."""
    order = order_named(name)
    narrows = dtype == torch.float32 and not tf32 and (order.unit != "fma" or order.cut)
    padded = order.ways * order.run > 2 * min(order.split or depth, depth)
    if narrows or padded or 0 < order.split < _SHORTEST_SPLIT:
        kind = _HALVES.get(dtype, "tf32" if tf32 else "float32")
        raise Unfollowed(f"a {kind} product of {depth} terms in the unfit order {name}")
    return order


def go_on(profile: str, unit: str, a: Tensor, bt: Tensor, sums: Tensor) -> None:
    if unit == "fma":
        a, bt = a.float(), bt.float()
        native.call("fused_chain", a, a.stride(), bt, bt.stride(), sums, *sums.shape, a.shape[2])
    elif not native.is_idle():
        format = _HALVES.get(a.dtype, "tf32")
        codes: Any = [(x if format == "tf32" else x.view(torch.uint16)).numpy() for x in (a, bt)]
        fields = astuple(replace(design(profile, format), length=int(unit[3:]))), astuple(layout(format))
        _arithmetic.accumulate(
            codes[0], codes[1], sums.numpy(), *fields, False, False, torch.get_num_threads()
        )


def _chain(profile: str, order: Order, a: Tensor, bt: Tensor) -> Tensor:
    sums = torch.zeros(*a.shape[:2], bt.shape[1], dtype=torch.float32)
    if odd := order.tile and a.shape[2] % order.tile:
        go_on(profile, order.unit, a[..., :odd], bt[..., :odd], sums)
        a, bt = a[..., odd:], bt[..., odd:]
    go_on(profile, order.unit, a, bt, sums)
    return sums


def _met(parts: Tensor, tree: str) -> Tensor:
    """Along the second axis."""
    while tree and parts.shape[1] % 2 == 0:
        parts = torch.add(*parts.chunk(2, 1)) if tree == "halves" else parts[:, ::2] + parts[:, 1::2]
    return functools.reduce(torch.add, parts.unbind(1)).contiguous()


def _dealt(x: Tensor, ways: int, run: int) -> Tensor:
    x = torch.nn.functional.pad(x, (0, -x.shape[2] % (ways * run)))
    return torch.unflatten(x, 2, (-1, ways, run)).permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)


def _slice(profile: str, order: Order, a: Tensor, bt: Tensor) -> Tensor:
    if not order.ways:
        return _chain(profile, order, a, bt)
    bt, sums = _dealt(bt, order.ways, order.run), []
    for rows in a.split(max(1, _PARTIAL_SUMS // bt.shape[:2].numel()), 1):
        parts = _chain(profile, order, _dealt(rows, order.ways, order.run), bt)
        sums.append(_met(parts.unflatten(0, (-1, order.ways)), order.tree))
    return torch.cat(sums, 1)


def _as_tf32(x: Tensor, cut: str) -> Tensor:
    bits = x.view(torch.int32) + 0x1000 * (cut == "away")
    return (bits & ~0x1FFF).view(torch.float32).where(x.isfinite(), x)


def summed(profile: str, order: Order, a: Tensor, bt: Tensor) -> Tensor:
    """The float32 sums (batch, m, n) of `a` (batch, m, k) and `bt` (batch, n, k)."""
    a, bt = a.detach(), bt.detach()
    if order.cut and a.dtype == torch.float32:
        a, bt = _as_tf32(a, order.cut), _as_tf32(bt, order.cut)
    slices = zip(*(x.split(order.split or a.shape[2] or 1, 2) for x in (a, bt)), strict=True)
    return functools.reduce(Tensor.add_, (_slice(profile, order, *pair) for pair in slices))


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
