"""Batch norm in PyTorch's own kernels for channels first. cuDNN's are closed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.folds import (
    Fold,
    by_pairs,
    fold_into,
    fresh,
    joining,
    narrowed,
    over_block,
    require_narrow,
    stored,
    value,
)
from gpuwitness.runtime.operators.stock.formulas import Value, fma, fmax, sqrt
from gpuwitness.runtime.operators.stock.layer_norm import Maybe, rsqrt
from gpuwitness.runtime.operators.stock.table import Unfollowed, chooses, follows

_THREADS = 512


@chooses("batch_norm")
@chooses("instance_norm")
def choose(card: Card, x: Tensor, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    affine = weight is not None and bias is not None and weight.dtype == torch.float32
    if affine and rest[-1] and x.dim() > 2 and x.dtype != torch.bfloat16:
        raise Unfollowed("cuDNN's batch norm")
    return NotImplemented


def _planes(x: Tensor) -> Tensor:
    """(channels, batch, places)."""
    require_narrow("batch norm", x)
    if not (x.is_contiguous() and x.numel()) or x.stride(1) == 1:
        raise Unfollowed("batch norm with channels last, or with gaps")
    return x.flatten(2).transpose(0, 1)


def _across(places: int) -> int:
    return min(max(32, 1 << (places - 1).bit_length()), _THREADS)


def _folded(fold: Fold, x: Tensor, across: int, down: int, times: Maybe = None) -> Tensor:
    """A row of a block's threads takes every so-manyth element of the batch."""
    state = fresh(fold, x, down * across)
    for element in range(x.shape[1]):
        row = state[..., element % down * across :][..., :across]
        fold_into(fold, row, x[:, element], times=None if times is None else times[:, element])
    return state


def _met(*parts: Value) -> tuple[Value, ...]:
    mean, squares, count, other_mean, other_squares, other_count = parts
    share, delta = 1 / fmax(count + other_count, 1), mean - other_mean
    squares = squares + fma(delta * delta * count * other_count, share, other_squares)
    return fma(count, mean, other_count * other_mean) * share, squares, count + other_count


def _column(x: Maybe, otherwise: float = 0) -> Tensor | float:
    return otherwise if x is None or not x.numel() else x.reshape(-1, 1)


def _move(running: Tensor, towards: Tensor, momentum: float) -> None:
    running.copy_(
        stored(running.dtype, lambda old, new, by: fma(new, by, (1 - by) * old), running, towards, momentum)
    )


@follows("native_batch_norm")
def forward(
    card: Card,
    given: Tensor,
    weight: Maybe,
    bias: Maybe,
    means: Any,
    variances: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    x = _planes(given)
    if training:
        across, count = _across(x.shape[2]), x[0].numel()
        state = _folded(Fold.MOMENTS, x, across, _THREADS // across)
        mean, squares, counts = over_block(state, joining(_met), by_pairs)
        variance = squares / counts
        if means is not None:
            _move(means, mean, momentum)
            _move(variances, value(lambda v, by: v * by, variance, count / max(count - 1, 1)), momentum)
    else:
        mean, variance = means, variances
    mean, scale = narrowed(mean, torch.float32), value(lambda v, eps: rsqrt(v + eps), variance, eps)
    columns = _column(mean), _column(scale), _column(weight, 1), _column(bias)
    y = stored(
        x.dtype, lambda x, mean, scale, w, b: fma(w * (x - mean), scale, b), given.flatten(2), *columns
    )
    return y.view(given.shape), mean, scale


def _sums(dy: Tensor, x: Tensor, mean: Tensor, fused: bool) -> list[Tensor]:
    """Of the gradient, and of its products with the centred input. A shuffle rounds to the input's type."""
    across = _across(x.shape[2])
    down = _THREADS // across if fused else min(1 << x.shape[1].bit_length() - 1, 16)
    shape, centred = (
        (min(across, _THREADS // down), down),
        value(lambda x, mean: x - mean, x, mean[:, None, None]),
    )
    if x.dtype == torch.float32:
        pulls = _folded(Fold.ADD_PRODUCT, dy, *shape, centred)
    else:
        pulls = _folded(Fold.ADD, stored(x.dtype, lambda a, b: a * b, dy, centred), *shape)
    states = _folded(Fold.ADD, dy, *shape), pulls
    return [over_block(state[0], lambda own, other: own + other.to(x.dtype)) for state in states]


@follows("native_batch_norm_backward")
def backward(
    card: Card,
    given_dy: Tensor,
    given: Tensor,
    weight: Maybe,
    means: Any,
    variances: Any,
    mean: Any,
    scale: Any,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Maybe, ...]:
    dy, x = _planes(given_dy), _planes(given)
    fused = wanted[0] and (training or wanted[1] or wanted[2])
    if fused and not training:
        mean, scale = means, value(lambda v, eps: 1 / sqrt(v + eps), variances, eps)
    total, pull = _sums(dy, x, mean, fused)

    def slope(
        dy: Value, x: Value, mean: Value, scale: Value, w: Value, total: Value, pull: Value, n: Value
    ) -> Value:
        if not fused:
            return dy * w * scale
        within = fma(-(x - mean), pull * (1 / n) * scale * scale, dy) - total * (1 / n)
        return (within if training else dy) * (scale * w)

    columns = *map(_column, (mean, scale)), _column(weight, 1), *map(_column, (total, pull)), x[0].numel()
    dx = stored(x.dtype, slope, given_dy.flatten(2), given.flatten(2), *columns).view(given.shape)
    dtype = x.dtype if weight is None else weight.dtype
    found = dx, stored(dtype, lambda a, b: a * b, pull, scale), narrowed(total, dtype)
    return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))
