"""Softmax in each of PyTorch's kernels, which differ only in the order of a row's sum."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import formulas as f
from gpuwitness.runtime.operators.stock.card import Card, alignment
from gpuwitness.runtime.operators.stock.folds import (
    WARP,
    Fold,
    by_halves,
    dealt,
    fold_into,
    fresh,
    in_turn,
    over_block,
    require_narrow,
    stored,
    value,
)
from gpuwitness.runtime.operators.stock.table import chooses, follows

_VECTOR_BYTES, _SHARED_BYTES, _THREADS = 16, 48 << 10, 1024


def _by_warp(terms: Tensor) -> Tensor:
    return by_halves(dealt(terms, min(WARP, 1 << (terms.shape[1] - 1).bit_length())))


def _fits(x: Tensor, threads: int) -> bool:
    """Whether a row can be kept in shared memory."""
    room, size = _SHARED_BYTES - 4 * threads // WARP, x.shape[1] * x.itemsize
    return size < room and size % _VECTOR_BYTES == 0 and alignment(x) >= _VECTOR_BYTES


def _by_block(terms: Tensor, x: Tensor, threads: int, shared: bool) -> Tensor:
    """Each thread's sum. `x` is what the kernel loads in vectors, from the first aligned place of a row."""
    width, length = _VECTOR_BYTES // x.itemsize, terms.shape[1]
    if shared:
        return dealt(terms, threads, width)
    state = fresh(Fold.ADD, terms, threads)
    for first in range(min(width, len(terms))):
        part, rows = state[:, first::width], terms[first::width]
        shift = (int(x.storage_offset()) + first * length) % width
        head = min(length, shift and threads - shift)
        tail = length - (length - head) % (width * threads)
        fold_into(Fold.ADD, part[..., shift:], rows[:, :head])
        fold_into(Fold.ADD, part, rows[:, head:tail], width)
        fold_into(Fold.ADD, part, rows[:, tail:])
    return state[0]


def _threads_for(x: Tensor) -> int:
    most = min(x.shape[1] * x.itemsize // _VECTOR_BYTES, _THREADS) // 2
    return max(WARP, 1 << (most - 1).bit_length())


def _forward_sums(x: Tensor, widens: bool, terms: Tensor) -> Tensor:
    length = terms.shape[1]
    if length <= (1024 if widens else 2048):
        return _by_warp(terms)
    in_registers = not widens and length <= 9 * _THREADS
    return over_block(
        dealt(terms, _THREADS) if in_registers else _by_block(terms, x, _THREADS, _fits(x, _THREADS))
    )


def _backward_sums(dy: Tensor, y: Tensor, terms: Tensor) -> Tensor:
    length = terms.shape[1]
    if length <= 1024:
        return _by_warp(terms)
    threads = _threads_for(dy)
    sums = _by_block(terms, dy, threads, shared := _fits(dy, threads) and _fits(y, threads))
    return over_block(sums) if shared else in_turn(in_turn(sums.unflatten(1, (-1, WARP))))


def _summed(terms: Tensor, along_rows: Callable[[Tensor], Tensor]) -> Tensor:
    """Over the middle of three axes."""
    outer, length, inner = terms.shape
    if inner == 1:
        return along_rows(terms[..., 0]).view(outer, 1, 1)
    threads = 1 << min(length, _THREADS // inner).bit_length() - 1 if inner <= 64 and length >= 64 else 1
    return by_halves(dealt(terms.mT.flatten(0, 1), threads)).view(outer, 1, inner)


def _in_three(x: Tensor, dim: int) -> Tensor:
    require_narrow("softmax", x)
    x = torch.atleast_1d(x).contiguous()
    return x.view(math.prod(x.shape[:dim]), x.size(dim), math.prod(x.shape[dim:][1:]))


def _forward(log: bool, card: Card, given: Tensor, dim: int, widens: bool) -> Tensor:
    x, dtype = _in_three(given, dim), torch.float32 if widens else given.dtype
    if not x.numel():
        return torch.empty(given.shape, dtype=dtype)
    top = x.amax(1, keepdim=True)
    powers = value(lambda x, top: f.exp(x - top), x, top)
    total = _summed(powers, functools.partial(_forward_sums, x, widens))
    if log:
        return stored(dtype, lambda x, top, log: x - top - log, x, top, value(f.log, total)).view(given.shape)
    return stored(dtype, lambda x, total: x / total, powers, total).view(given.shape)


def _backward(log: bool, card: Card, given: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    dy, y = _in_three(given, dim), _in_three(y, dim)
    if not dy.numel():
        return torch.empty(given.shape, dtype=dtype)
    if not log:
        dy = stored(dy.dtype, lambda a, b: a * b, dy, y)
    total = _summed(dy, functools.partial(_backward_sums, dy, y))
    slope = stored(dtype, lambda dy, y, total: f.fma(-(f.exp(y) if log else y), total, dy), dy, y, total)
    return slope.view(given.shape)


def _widened(name: str, card: Card, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """A card reads float16 into a float32 result with no copy between."""
    if (x.dtype, dtype) != (torch.float16, torch.float32):
        return NotImplemented
    return getattr(torch.ops.aten, name)(x, dim, True)


for _name, _log in (("_softmax", False), ("_log_softmax", True)):
    chooses(f"{_name[1:]}.int")(functools.partial(_widened, _name))
    follows(_name)(functools.partial(_forward, _log))
    follows(f"{_name}_backward_data")(functools.partial(_backward, _log))
