"""Norms of lists of tensors, as clipping takes them."""

import math

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import formulas as f
from gpuwitness.runtime.operators.stock import native
from gpuwitness.runtime.operators.stock.card import Card, alignment
from gpuwitness.runtime.operators.stock.draws import as_stored
from gpuwitness.runtime.operators.stock.folds import dealt, in_turn, narrowed, over_block, stored
from gpuwitness.runtime.operators.stock.foreach import are_alike
from gpuwitness.runtime.operators.stock.reductions import greatest, norm
from gpuwitness.runtime.operators.stock.table import Unfollowed, follows

_CHUNK, _THREADS, _LISTS = 1 << 16, 512, 4


def _chunk_sums(chunks: Tensor, squares: bool, in_vectors: bool) -> Tensor:
    sums = dealt(chunks if squares else chunks.abs(), _THREADS * _LISTS, times=chunks if squares else None)
    lists = sums.unflatten(1, (_THREADS, _LISTS)) if in_vectors else sums.unflatten(1, (_LISTS, _THREADS)).mT
    return over_block(in_turn(lists))


@follows("_foreach_norm")
def norms(card: Card, xs: list[Tensor], power: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    if power not in (1, 2) or not are_alike(card, [[x] for x in xs]):
        empty = math.isinf(power) and power > 0
        return [norm(card, x.new_zeros(1) if empty and not x.numel() else x, power, dtype=dtype) for x in xs]
    sums = []
    for x in xs:
        flat, whole = as_stored(x).flatten(), x.numel() // _CHUNK * _CHUNK
        parts = [flat[:whole].view(-1, _CHUNK), flat[None, whole:]]
        aligned = alignment(x) >= _LISTS * x.itemsize and x.numel() % _LISTS == 0
        found = [_chunk_sums(part, power == 2, aligned) for part in parts if part.numel()]
        sums.append(dealt(torch.cat(found)[None] if found else flat[None], _THREADS))
    totals, dtype = over_block(torch.cat(sums)), dtype or xs[0].dtype
    return [x.clone() for x in (stored(dtype, f.sqrt, totals) if power == 2 else narrowed(totals, dtype))]


@follows("_foreach_max")
def maxima(card: Card, xs: list[Tensor]) -> list[Tensor]:
    found = [greatest(card, x) for x in xs]
    if any(x.is_floating_point() and not 0 < x.abs() < math.inf for x in found) and not native.is_idle():
        raise Unfollowed("a list's maxima that are zero or not finite")
    return found
