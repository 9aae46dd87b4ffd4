"""Layer norm and RMS norm, which share their kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import formulas as f
from gpuwitness.runtime.operators.stock.card import Card, alignment
from gpuwitness.runtime.operators.stock.folds import (
    JOINS,
    WARP,
    Fold,
    by_halves,
    dealt,
    fold_into,
    fresh,
    joining,
    narrowed,
    over_block,
    require_narrow,
    stored,
    value,
)
from gpuwitness.runtime.operators.stock.formulas import Value, fma, where
from gpuwitness.runtime.operators.stock.reductions import Over
from gpuwitness.runtime.operators.stock.table import follows

_THREADS, _WIDTH = 128, 4
Maybe = Tensor | None
rsqrt = f.function("rsqrt")


def _rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    require_narrow("layer and RMS norm", x)
    if not shape or list(x.shape[-len(shape) :]) != list(shape):
        raise RuntimeError(f"Given normalized_shape={list(shape)}, got an input of size {list(x.shape)}")
    return x.contiguous().view(math.prod(x.shape[: -len(shape)]), math.prod(shape))


def _flat(x: Maybe, like: Tensor) -> Maybe:
    if x is not None and x.dtype != like.dtype:
        raise RuntimeError(f"expected scalar type {like.dtype} but found {x.dtype}")
    return None if x is None else x.contiguous().flatten()


def _in_vectors(x: Tensor, *others: Maybe) -> bool:
    aligned = all(alignment(each) >= _WIDTH * x.itemsize for each in (x, *others) if each is not None)
    return aligned and x.shape[1] % _WIDTH == 0 and x.shape[1] <= 1 << 24


def _met(*parts: Value) -> tuple[Value, ...]:
    mean, squares, count, other_mean, other_squares, other_count = parts
    both, delta = count + other_count, mean - other_mean
    own, other = count * (1 / both), other_count * (1 / both)
    found = fma(other, other_mean, own * mean), fma(delta * delta * other_count, own, other_squares + squares)
    return *(where(both > 0, x, 0) for x in found), both


def row_moments(x: Tensor, threads: int) -> tuple[Tensor, Tensor]:
    """The means and variances of the kernel that loads one number at a time. Group norm has it too."""
    state = fold_into(Fold.MOMENTS, fresh(Fold.MOMENTS, x, threads), x)
    mean, squares, count = over_block(state, JOINS[Fold.MOMENTS])[..., None]
    return mean, squares / count


def _statistics(x: Tensor, centred: bool, in_vectors: bool, eps: float) -> tuple[Tensor, Tensor]:
    if not in_vectors:
        mean, variance = row_moments(x, 512)
        variance = variance if centred else value(lambda v, mean: fma(mean, mean, v), variance, mean)
    elif centred:
        fold, join = Fold.MOMENTS_BY_INVERSE, joining(_met)
        state = fold_into(fold, fresh(fold, x, _THREADS), x, _WIDTH).unflatten(2, (-1, WARP))
        mean, squares, _ = by_halves(by_halves(state, join), join)[..., None]
        variance = squares / torch.tensor([x.shape[1]])
    else:
        mean = by_halves(by_halves(dealt(x, _THREADS, _WIDTH, x).unflatten(1, (-1, WARP))))[:, None]
        variance = mean / torch.tensor([x.shape[1]])
    return narrowed(mean, torch.float32), value(lambda v, eps: rsqrt(v + eps), variance, eps)


def _forward(
    centred: bool, given: Tensor, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float
) -> tuple[Tensor, ...]:
    x = _rows(given, shape)
    weight, bias = _flat(weight, x), _flat(bias, x)
    in_vectors, biased = _in_vectors(x, weight, bias), bias is not None
    weighted, (mean, scale) = weight is not None, _statistics(x, centred, in_vectors, eps)

    def normal(x: Value, mean: Value, scale: Value, weight: Value, bias: Value, first: Value) -> Value:
        x = x - mean if centred else x
        if not in_vectors and centred:
            return fma(x * scale, weight, bias) if weighted else fma(x, scale, bias)
        if weighted:
            return fma(weight, scale * x, bias) if biased else weight * (scale * x)
        # The compiler left the first of each four unfused.
        return where(first, scale * x + bias, fma(scale, x, bias)) if biased else scale * x

    firsts = torch.arange(x.shape[1]) % _WIDTH == 0 if biased and not weighted else 0
    y = stored(
        x.dtype, normal, x, mean, scale, 1 if weight is None else weight, 0 if bias is None else bias, firsts
    )
    kept = *given.shape[: -len(shape)], *[1] * len(shape)
    return y.view(given.shape), mean.view(kept), scale.view(kept)


def _input_slope(dy: Tensor, x: Tensor, mean: Maybe, scale: Tensor, weight: Maybe) -> Tensor:
    centred = mean is not None
    middle, factor = 0 if mean is None else mean, x.new_ones(1) if weight is None else weight
    pulls = value(lambda dy, w, x, mean: dy * w * (x - mean), dy, factor, x, middle)
    first = over_block(dealt(value(lambda a, b: a * b, dy, factor), _THREADS, _WIDTH))[:, None]
    second = over_block(dealt(pulls, _THREADS, _WIDTH, scale))[:, None]

    def slope(*given: Value) -> Value:
        dy, x, mean, scale, weight, first, second, count = given
        found = fma(count * weight, dy, -((x - mean) * scale * second))
        return (found - first if centred else found) * (1 / count * scale)

    return stored(x.dtype, slope, dy, x, middle, scale, factor, first, second, x.shape[1])


def _down_columns(card: Card, dtype: torch.dtype, terms: Tensor, times: Maybe) -> Tensor:
    """A thread takes eight rows at a time. A very tall input goes to many blocks, and then to `sum`."""
    rows, columns = terms.shape
    given = terms.T, None if times is None else times.T
    if rows > 1 << 16 and columns // WARP < card.sms // 2:
        blocks = min(-(-rows // 32), 32768 // -(-columns // WARP))
        parts = narrowed(dealt(given[0], blocks, 32, given[1]).T, dtype)
        return narrowed(Over(card, parts, 0, False).total(), dtype)
    threads = 1 if rows < 64 else 8 if rows < 128 else 16 if rows < 256 else 32
    return narrowed(by_halves(dealt(given[0], threads, 8, given[1])), dtype)


def _backward(
    card: Card,
    given_dy: Tensor,
    given: Tensor,
    shape: Sequence[int],
    mean: Maybe,
    scale: Tensor,
    weight: Maybe,
    bias: Maybe,
    wanted: Sequence[bool],
) -> tuple[Maybe, ...]:
    dy, x, scale = _rows(given_dy, shape), _rows(given, shape), scale.reshape(-1, 1)
    mean, found = None if mean is None else mean.reshape(-1, 1), list[Maybe]([None] * len(wanted))
    if wanted[0]:
        found[0] = _input_slope(dy, x, mean, scale, _flat(weight, x)).view(given.shape)
    if wanted[1] and weight is not None:
        pulls = value(lambda dy, x, mean: dy * (x - mean), dy, x, 0 if mean is None else mean)
        found[1] = _down_columns(card, x.dtype, pulls, scale).view(shape)
    if bias is not None and wanted[2]:
        found[2] = _down_columns(card, x.dtype, dy, None).view(shape)
    return tuple(found)


follows("native_layer_norm")(lambda card, *args: _forward(True, *args))
follows("native_layer_norm_backward")(_backward)


@follows("_fused_rms_norm")
def rms(card: Card, x: Tensor, shape: Sequence[int], weight: Maybe, eps: float | None) -> tuple[Tensor, ...]:
    return _forward(False, x, shape, weight, None, torch.finfo(torch.float32).eps if eps is None else eps)[
        ::2
    ]


@follows("_fused_rms_norm_backward")
def rms_backward(
    card: Card, dy: Tensor, x: Tensor, shape: Any, scale: Tensor, weight: Maybe, wanted: Any
) -> Any:
    return _backward(card, dy, x, shape, None, scale, weight, None, wanted)
