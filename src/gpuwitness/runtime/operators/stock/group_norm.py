"""Group norm. Its statistics are stored in the input's type, and read back from there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.folds import (
    WARP,
    by_halves,
    dealt,
    narrowed,
    over_block,
    require_narrow,
    stored,
    value,
    values,
)
from gpuwitness.runtime.operators.stock.formulas import Value, fma
from gpuwitness.runtime.operators.stock.layer_norm import Maybe, row_moments, rsqrt
from gpuwitness.runtime.operators.stock.table import Unfollowed, follows


def _threads(count: int) -> int:
    return WARP if count < 512 else 512


def _sums(x: Tensor, times: Maybe = None) -> Tensor:
    """Along the last axis, which is kept."""
    factor = None if times is None else times.expand(x.shape).flatten(0, -2)
    return over_block(dealt(x.flatten(0, -2), _threads(x.shape[-1]), times=factor)).view(*x.shape[:-1], 1)


def _grouped(x: Tensor, count: int, groups: int, places: int) -> Tensor:
    require_narrow("group norm", x)
    if not x.numel():
        raise Unfollowed("group norm of nothing")
    return x.contiguous().view(count, groups, -1, places)


def _by_channel(x: Maybe, groups: int, otherwise: float) -> Tensor:
    return torch.full((1, 1, 1), otherwise) if x is None else x.reshape(groups, -1, 1)


@follows("native_group_norm")
def forward(
    card: Card,
    given: Tensor,
    weight: Maybe,
    bias: Maybe,
    count: int,
    _: int,
    places: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    x = _grouped(given, count, groups, places)
    rows = x.view(count * groups, -1)
    mean, variance = (each.view(count, groups, 1, 1) for each in row_moments(rows, _threads(rows.shape[1])))
    mean = narrowed(mean, x.dtype)
    scale = stored(x.dtype, lambda v, eps: rsqrt(v + eps), variance, x.new_tensor(eps))
    weighted, factors = weight is not None, (_by_channel(weight, groups, 1), _by_channel(bias, groups, 0))
    if weight is None and bias is None:
        y = stored(x.dtype, lambda x, mean, scale: (x - mean) * scale, x, mean, scale)
    elif places == 1 and bias is None:
        y = stored(x.dtype, lambda x, mean, scale, w: (x - mean) * scale * w, x, mean, scale, factors[0])
    elif places == 1:

        def normal(x: Value, mean: Value, scale: Value, w: Value, b: Value) -> Value:
            return fma((x - mean) * scale, w, b) if weighted else fma(x - mean, scale, b)

        y = stored(x.dtype, normal, x, mean, scale, *factors)
    else:
        line = values(lambda mean, scale, w, b: (scale * w, b - scale * w * mean), mean, scale, *factors)
        y = stored(x.dtype, fma, x, *line)
    return y.view(given.shape), mean.view(count, groups), scale.view(count, groups)


def _over_batch(dtype: torch.dtype, terms: Tensor, times: Maybe = None) -> Tensor:
    factor = None if times is None else times.expand(terms.shape).flatten(1).T
    return narrowed(
        by_halves(dealt(terms.flatten(1).T, 1 if len(terms) <= 128 else WARP, times=factor)), dtype
    )


@follows("native_group_norm_backward")
def backward(
    card: Card,
    given_dy: Tensor,
    given: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Maybe,
    count: int,
    channels: int,
    places: int,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Maybe, ...]:
    dy, x = (_grouped(each, count, groups, places) for each in (given_dy, given))
    mean, scale = (each.view(count, groups, 1, 1) for each in (mean, scale))
    factor, weighted = _by_channel(weight, groups, 1), weight is not None
    pulls, sums = _sums(dy, x), _sums(dy)
    products = narrowed(pulls, x.dtype) if places == 1 else pulls
    first, second = (_sums(each.mT, factor.mT) for each in (products, sums))

    def line(first: Value, second: Value, mean: Value, scale: Value, count: Value) -> tuple[Value, Value]:
        slope = fma(second, mean, -first) * scale * scale * scale * (1 / count)
        return slope, fma(-slope, mean, -(second * scale * (1 / count)))

    def input_slope(dy: Value, x: Value, scale: Value, w: Value, slope: Value, rest: Value) -> Value:
        return fma(scale * w if weighted else scale, dy, slope * x) + rest

    parts = values(line, first, second, mean, scale, channels // groups * places)
    dx = stored(x.dtype, input_slope, dy, x, scale, factor, *parts).view(given.shape)
    if places == 1:
        centred = value(lambda dy, x, mean: fma(dy, x, -(dy * mean)), dy, x, mean)
    else:
        centred = value(lambda pulls, sums, mean: fma(-sums, mean, pulls), pulls, sums, mean)
    found = dx, _over_batch(x.dtype, centred, scale), _over_batch(x.dtype, sums)
    return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))
