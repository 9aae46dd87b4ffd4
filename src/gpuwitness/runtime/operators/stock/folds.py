"""How a card's threads share out a row, and how their running values then meet.

A state is (parts, rows, threads). Moments have three parts: the mean, the squares about it, and the count.
"""

import enum
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import native
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.elementwise import Each, compute_all, working_type
from gpuwitness.runtime.operators.stock.formulas import Formula, Value, fma, where
from gpuwitness.runtime.operators.stock.table import Unfollowed

WARP = 32
Join = Callable[[Tensor, Tensor], Tensor]
"""Of a thread's own value and the one that it is handed."""
_NOWHERE = Card("", 0, (0, 0))


class Fold(enum.IntEnum):
    ADD, MULTIPLY, ADD_PRODUCT, GREATEST, LEAST, MOMENTS, MOMENTS_BY_INVERSE = range(7)


_STARTS = {Fold.MULTIPLY: 1.0, Fold.GREATEST: -math.inf, Fold.LEAST: math.inf}


def values(formula: Formula, *operands: Tensor | float) -> list[Tensor]:
    """A formula's results, unrounded: in float32, or in float64 if the first operand is."""
    first: Any = operands[0]
    return list(compute_all(_NOWHERE, Each(formula, operands, dtype=working_type(first.dtype))))


def value(formula: Formula, *operands: Tensor | float) -> Tensor:
    return values(formula, *operands)[0]


def stored(dtype: torch.dtype, formula: Formula, *operands: Tensor | float) -> Tensor:
    """A formula's result as a kernel stores it: contiguous, and with the card's own NaN."""
    shape = torch.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
    out = torch.empty(shape, dtype=dtype)
    return compute_all(_NOWHERE, Each(formula, operands, dtype=working_type(dtype), into=[out]))[0]


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return stored(dtype, lambda x: x.quiet(), x)


def require_narrow(what: str, x: Tensor) -> None:
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise Unfollowed(f"{what} in {x.dtype}")


def fresh(fold: Fold, x: Tensor, threads: int) -> Tensor:
    shape = 3 if fold >= Fold.MOMENTS else 1, len(x), threads
    return torch.full(shape, _STARTS.get(fold, 0.0), dtype=working_type(x.dtype))


def fold_into(fold: Fold, state: Tensor, x: Tensor, run: int = 1, times: Tensor | None = None) -> Tensor:
    """Thread t takes the elements from t * run to (t + 1) * run, and the same of each later round."""
    if x.numel() and state.numel():
        x, other = (
            _in_rows(each.expand(x.shape), state.dtype) for each in (x, x if times is None else times)
        )
        deal = [*x.shape, state.shape[2], run, *state.stride(), x.stride(0), other.stride(0)]
        native.call("fold", fold, state.dtype, deal, state, x, other)
    return state


def _in_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype and x.stride(1) == 1 else torch.empty(x.shape, dtype=dtype).copy_(x)


def dealt(x: Tensor, threads: int, run: int = 1, times: Tensor | None = None) -> Tensor:
    """Each thread's sum, (rows, threads), of `x` or of its fused products with `times`."""
    fold = Fold.ADD if times is None else Fold.ADD_PRODUCT
    return fold_into(fold, fresh(fold, x, threads), x, run, times)[0]


def in_turn(x: Tensor, join: Join = torch.add) -> Tensor:
    return functools.reduce(join, x.unbind(-1))


def by_halves(x: Tensor, join: Join = torch.add) -> Tensor:
    """As a warp's shuffles downwards do. The last axis is a power of two long."""
    while x.shape[-1] > 1:
        x = join(*x.chunk(2, -1))
    return x[..., 0]


def by_pairs(x: Tensor, join: Join = torch.add) -> Tensor:
    while x.shape[-1] > 1:
        x = join(x[..., ::2], x[..., 1::2])
    return x[..., 0]


def over_block(x: Tensor, join: Join = torch.add, tree: Callable[..., Tensor] = by_halves) -> Tensor:
    """Each warp meets, and then the first warp takes those results. Its idle lanes hold zeros."""
    warps = tree(x.unflatten(-1, (-1, WARP)), join)
    return tree(torch.nn.functional.pad(warps, (0, WARP - warps.shape[-1])), join)


def joining(formula: Formula) -> Join:
    """Of states with several parts. The formula takes one state's parts and then the other's."""
    return lambda a, b: torch.stack(values(formula, *a, *b))


def _met(*parts: Value) -> tuple[Value, ...]:
    mean, squares, count, other_mean, other_squares, other_count = parts
    delta, share = other_mean - mean, other_count / (count + other_count)
    both = fma(delta, share, mean), fma(delta * delta * count, share, squares + other_squares)
    alone = zip(both, parts[:2], parts[3:5], strict=True)
    return *(
        where(count.equals(0), b, where(other_count.equals(0), a, x)) for x, a, b in alone
    ), count + other_count


JOINS: dict[Fold, Join] = {
    Fold.ADD: torch.add,
    Fold.MULTIPLY: torch.mul,
    Fold.ADD_PRODUCT: torch.add,
    Fold.GREATEST: lambda a, b: a.where(a.isnan() | (a > b), b),
    Fold.LEAST: lambda a, b: a.where(a.isnan() | (a < b), b),
    Fold.MOMENTS: joining(_met),
}
