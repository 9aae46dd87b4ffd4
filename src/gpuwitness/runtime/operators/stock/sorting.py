"""Sorts and selections, with the card's choice among equal numbers."""

import functools
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import native
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.table import Unfollowed, follows

aten: Any = torch.ops.aten

_CODES = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_NETWORK = 32
_MOST_MERGED = 128


def _ranks(x: Tensor, zeros_alike: bool, nans_greatest: bool) -> Tensor:
    """Whole numbers in the same order. A sort by digits places a NaN by its bits."""
    if not x.is_floating_point():
        return x.long()
    codes, most = x.view(_CODES[x.itemsize]).long(), torch.iinfo(_CODES[x.itemsize]).max
    ranks = torch.where(codes < 0, ~(codes & most), codes)
    if zeros_alike:
        ranks.masked_fill_(x == 0, 0)
    return ranks.masked_fill_(x.isnan(), most) if nans_greatest else ranks


@functools.cache
def _exchanges() -> list[tuple[Tensor, Tensor, Tensor]]:
    """The steps of a bitonic network: the two places of each thread, and its direction."""
    threads, steps = torch.arange(_NETWORK // 2), []
    for level in range(_NETWORK.bit_length() - 1):
        for gap in (1 << each for each in range(level, -1, -1)):
            low = 2 * threads - (threads & gap - 1)
            steps.append((low, low + gap, threads & 1 << level != 0))
    return steps


def _by_network(ranks: Tensor) -> Tensor:
    size = ranks.shape[-1]
    ranks = torch.nn.functional.pad(ranks, [0, _NETWORK - size])
    order = torch.arange(_NETWORK).expand(ranks.shape).clone()
    for low, high, direction in _exchanges():
        a, b = order[..., low], order[..., high]
        swapped = (((ranks.gather(-1, a) < ranks.gather(-1, b)) & (a < size)) | (b >= size)) == direction
        order[..., low], order[..., high] = torch.where(swapped, b, a), torch.where(swapped, a, b)
    return order[..., :size]


def _sorted_order(x: Tensor, descending: bool, stable: bool) -> Tensor:
    """Along the last dimension."""
    size = x.shape[-1]
    ranks = _ranks(x, zeros_alike=True, nans_greatest=size <= _MOST_MERGED)
    ranks = ~ranks if descending else ranks
    return _by_network(ranks) if 1 < size <= _NETWORK and not stable else ranks.argsort(dim=-1, stable=True)


def _picked(x: Tensor, dim: int, order: Tensor, like: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    values, indices = like
    indices.movedim(dim, -1).copy_(order)
    codes = _CODES.get(x.itemsize, x.dtype)
    values.view(codes).copy_(x.view(codes).gather(dim, indices))
    return values, indices


def _require_real(x: Tensor) -> None:
    if x.is_complex() or (x.itemsize == 1 and x.is_floating_point()) or x.dtype == torch.uint64:
        raise Unfollowed(f"a sort of {x.dtype}")
    if x.dtype == torch.bfloat16 and x.isnan().any() and not native.is_idle():
        raise Unfollowed("a sort of NaNs in bf16")


@follows("sort.stable")
def sort(
    card: Card, x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> tuple[Tensor, Tensor]:
    _require_real(x)
    if not x.dim() or not x.numel():
        return tuple(aten.sort.stable(x, stable=stable, dim=dim, descending=descending))
    order = _sorted_order(x.movedim(dim, -1), descending, bool(stable))
    return _picked(x, dim, order, (torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)))


@follows("topk.default")
def topk(
    card: Card, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The card takes all that beat the k-th, in their order, and then the first that equal it."""
    _require_real(x)
    like = x.topk(k, dim, largest, sorted)
    if not x.dim() or not like[0].numel():
        return like
    rows = x.movedim(dim, -1)
    ranks = _ranks(rows, zeros_alike=False, nans_greatest=True)
    ranks = ~ranks if largest else ranks
    last = ranks.kthvalue(k, -1, keepdim=True).values
    order = ((ranks >= last).byte() + (ranks > last)).argsort(dim=-1, stable=True)[..., :k]
    if sorted:
        chosen = rows.view(_CODES.get(x.itemsize, x.dtype)).gather(-1, order).view(x.dtype)
        order = order.gather(-1, _sorted_order(chosen, largest, stable=False))
    return _picked(x, dim, order, like)
