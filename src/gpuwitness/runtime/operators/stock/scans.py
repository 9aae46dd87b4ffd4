"""Running sums, products and extremes."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.folds import WARP, Join, by_pairs, in_turn, narrowed
from gpuwitness.runtime.operators.stock.movement import converted
from gpuwitness.runtime.operators.stock.native import TYPES
from gpuwitness.runtime.operators.stock.table import Unfollowed, exact, follows

aten: Any = torch.ops.aten
_THREADS = 512

exact("_cummax_helper _cummin_helper")


def _running(x: Tensor, join: Join) -> Tensor:
    """Along the last axis, one after another, in place."""
    for i in range(1, x.shape[-1]):
        x[..., i] = join(x[..., i - 1], x[..., i])
    return x


def _along_rows(x: Tensor, join: Join, start: float) -> Tensor:
    """Sklansky's scan over each stretch of a row, which begins with the total of those before."""
    rows, length = x.shape
    lead = (length - 1).bit_length() - (rows - 1).bit_length()
    levels = min(max(4, (9 + lead) % 2**32 // 2), 9) + 1
    padded = torch.nn.functional.pad(x, (0, -length % (1 << levels)), value=start)
    total = x.new_full((rows,), start)
    for stretch in padded.split(1 << levels, 1):
        stretch[:, 0] = join(stretch[:, 0], total)
        for level in range(levels):
            halves = stretch.unflatten(1, (-1, 2, 1 << level))
            halves[:, :, 1] = join(halves[:, :, 1], halves[:, :, 0, -1:])
        total = stretch[:, -1]
    return padded[:, :length]


def _one_row(card: Card, x: Tensor) -> Tensor:
    """CUB's scan over tiles: within each thread, then each warp, then the block."""
    each = 16 if x.itemsize <= 4 else 8
    if len(x) > _THREADS * each:
        raise Unfollowed(f"cumsum over one row of more than {_THREADS * each} numbers")
    tile = torch.nn.functional.pad(x, (0, -len(x) % (_THREADS * each))).view(-1, WARP, each)
    threads = in_turn(tile).clone()
    for step in (1, 2, 4, 8, 16):
        threads[:, step:] = threads[:, :-step] + threads[:, step:]
    warps = _running(threads[:, -1].clone(), torch.add).roll(1)
    before, warps[0] = threads.roll(1, 1), 0
    before[:, 0] = 0
    tile[..., 0] += before + warps[:, None]
    return _running(tile, torch.add).flatten()[: len(x)]


def _scan(name: str, card: Card, given: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = converted(card, given, dtype or given.dtype)
    if not (x.is_floating_point() or x.is_complex()) or not x.numel() or not x.dim():
        found: Tensor = getattr(aten, name)(x, dim, dtype=dtype)
        return found.contiguous()
    if x.dtype not in TYPES:
        raise Unfollowed(f"{name} in {x.dtype}")
    join: Join = torch.add if name == "cumsum" else torch.mul
    x, start = x.clone(memory_format=torch.contiguous_format), float(name == "cumprod")
    if x.numel() == x.size(dim):
        if name == "cumprod" and x.numel() > 2:
            raise Unfollowed("cumprod over one row, which a card multiplies in no fixed order")
        found = _one_row(card, x.flatten()) if name == "cumsum" else _running(x.flatten(), join)
    elif dim % x.dim() == x.dim() - 1:
        found = _along_rows(x.flatten(0, -2), join, start)
    else:
        x.select(dim, 0).copy_(join(x.select(dim, 0), x.new_tensor(start)))
        found = _running(x.movedim(dim, -1), join).movedim(-1, dim)
    return narrowed(found, x.dtype).view(x.shape)


for _name in ("cumsum", "cumprod"):
    follows(_name)(functools.partial(_scan, _name))
