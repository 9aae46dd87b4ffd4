"""Running sums, products and extremes."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.folds import WARP, Join, by_pairs, in_turn, narrowed
from gpuwitness.runtime.operators.stock.movement import converted
from gpuwitness.runtime.operators.stock.native import TYPES
from gpuwitness.runtime.operators.stock.table import Unfollowed, exact, follows

aten: Any = torch.ops.aten
_THREADS, _EACH = 512, 16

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
    padded = pad(x, (0, -length % (1 << levels)), value=start)
    total = x.new_full((rows,), start)
    for stretch in padded.split(1 << levels, 1):
        stretch[:, 0] = join(stretch[:, 0], total)
        for level in range(levels):
            halves = stretch.unflatten(1, (-1, 2, 1 << level))
            halves[:, :, 1] = join(halves[:, :, 1], halves[:, :, 0, -1:])
        total = stretch[:, -1]
    return padded[:, :length]


def _one_row(card: Card, x: Tensor) -> Tensor:
    """CUB's scan over tiles: within each thread, each warp and the block, and then from tile to tile."""
    threads = _THREADS if x.itemsize < 8 else _THREADS // 2
    if len(x) > card.sms * threads * _EACH:
        raise Unfollowed(f"cumsum over one row of more than {card.sms * threads * _EACH} numbers")
    of_thread = by_pairs if x.itemsize < 8 else in_turn

    def of_block(x: Tensor) -> Tensor:
        return in_turn(by_pairs(x.unflatten(-1, (-1, WARP))))

    tiles = pad(x, (0, -len(x) % (threads * _EACH))).view(-1, threads // WARP, WARP, _EACH)
    totals = of_block(of_thread(tiles.view(-1, _EACH, threads).mT))
    earlier = of_block(pad(totals.expand(len(tiles), -1).tril(-1), (0, threads - len(tiles))))
    lanes = of_thread(tiles).clone()
    for step in (1, 2, 4, 8, 16):
        lanes[..., step:] = lanes[..., :-step] + lanes[..., step:]
    warps = pad(_running(lanes[..., -1].clone(), torch.add), (1, -1))
    tiles[..., 0] += earlier[:, None, None] + (warps[..., None] + pad(lanes, (1, -1)))
    return _running(tiles, torch.add).flatten()[: len(x)]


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
