"""Sums, products, norms, moments and extremes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.operators.stock import formulas as f
from gpuwitness.runtime.operators.stock import native
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.folds import Fold, narrowed, stored, value
from gpuwitness.runtime.operators.stock.movement import converted
from gpuwitness.runtime.operators.stock.native import TYPES
from gpuwitness.runtime.operators.stock.reduce_kernel import reduced
from gpuwitness.runtime.operators.stock.table import Unfollowed, chooses, exact, follows

aten: Any = torch.ops.aten
Dims = Sequence[int] | int | None
Type = torch.dtype | None

exact("any all count_nonzero argmax argmin max.dim min.dim")


class Over:
    """A reduction's input as its kernel gets it, and its axes."""

    def __init__(self, card: Card, x: Tensor, dims: Dims, keep: bool, dtype: Type = None) -> None:
        self.card, self.dtype = card, dtype or x.dtype
        if self.dtype not in TYPES:
            raise Unfollowed(f"a reduction in {self.dtype}")
        widens = x.is_floating_point() and x.itemsize == 2 and self.dtype == torch.float32
        self.x = x if widens else converted(card, x, self.dtype)
        listed = [dims] if isinstance(dims, int) else list(dims or range(x.dim()))
        self.shape = x.to("meta").sum(listed, keep).shape
        self.dims = sorted(dim % x.dim() for dim in listed if x.dim())
        self.count = math.prod(x.shape[dim] for dim in self.dims)

    def state(self, fold: Fold, **how: Any) -> Tensor:
        if not self.x.numel():
            return torch.full((3, *self.shape), float(fold == Fold.MULTIPLY), dtype=self.dtype)
        return torch.unflatten(reduced(self.card, fold, self.x, self.dims, **how), 1, (1, *self.shape))[:, 0]

    def total(self) -> Tensor:
        return self.state(Fold.ADD, width=8 if self.x.itemsize == 2 else 4)[0]


def _whole(x: Tensor, dtype: Type) -> bool:
    return not ((dtype or x.dtype).is_floating_point or (dtype or x.dtype).is_complex)


def _plain(name: str, of: Callable[[Over], Tensor]) -> None:
    def model(card: Card, x: Tensor, dims: Dims = None, keep: bool = False, *, dtype: Type = None) -> Tensor:
        if _whole(x, dtype) and name != "mean":
            given = () if dims is None and not keep else (dims, keep)
            found: Tensor = getattr(aten, name)(converted(card, x, dtype or x.dtype), *given, dtype=dtype)
            return found
        return of(Over(card, x, dims, keep, dtype))

    follows(name)(model)


def _mean(over: Over) -> Tensor:
    if not over.x.numel():
        return torch.full(over.shape, math.nan, dtype=over.dtype)
    outputs = math.prod(over.shape)
    return stored(over.dtype, lambda x, a, b: x * (a / b), over.total(), outputs, over.x.numel())


def _without_nans(rows: Tensor) -> Tensor:
    return rows.where(~rows.isnan(), 0)


_plain("sum", lambda over: narrowed(over.total(), over.dtype))
_plain("nansum", lambda over: narrowed(over.state(Fold.ADD, terms=_without_nans)[0], over.dtype))
_plain("prod", lambda over: narrowed(over.state(Fold.MULTIPLY)[0], over.dtype))
_plain("mean", _mean)


def _extreme(op: Any, fold: Fold) -> Callable[..., Tensor]:
    """Which zero or NaN stays follows from the order."""

    def model(card: Card, x: Tensor, dims: Dims = (), keep: bool = False) -> Tensor:
        found: Tensor = op(x, [dims] if isinstance(dims, int) else dims or (), keep)
        if not x.is_floating_point() or not (found.isnan() | (found == 0)).any():
            return found.contiguous()
        chosen = Over(card, x, dims, keep).state(fold)[0]
        return stored(x.dtype, lambda x: x, chosen) if x.dtype != torch.bfloat16 else _upper_half(chosen)

    return model


def _upper_half(x: Tensor) -> Tensor:
    return (x.view(torch.int32) >> 16).to(torch.int16).view(torch.bfloat16).contiguous()


greatest, least = _extreme(aten.amax, Fold.GREATEST), _extreme(aten.amin, Fold.LEAST)
follows("amax")(greatest)
follows("amin")(least)
follows("max.default")(lambda card, x: greatest(card, x.contiguous()))
follows("min.default")(lambda card, x: least(card, x.contiguous()))


class _Shared(torch.autograd.Function):
    """Equal extremes share a gradient. A card multiplies by their mask, which leaves zeros of its sign."""

    @staticmethod
    def forward(context: Any, op: Any, x: Tensor) -> Any:
        with torch_shim.below_autograd():
            context.save_for_backward(x, found := op(x))
        return found

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[None, Tensor]:
        x, found = context.saved_tensors
        mask = (x == found).logical_or_(x.isnan().logical_and_(found.isnan()))
        return None, mask * (dy / mask.sum())


def _sharing(op: Any, card: Card, x: Tensor) -> Any:
    return _Shared.apply(op, x)  # type: ignore[no-untyped-call,unused-ignore]


for _name in ("max", "min"):
    chooses(_name)(functools.partial(_sharing, getattr(aten, _name).default))


@follows("aminmax")
def both_extremes(
    card: Card, x: Tensor, *, dim: int | None = None, keepdim: bool = False
) -> tuple[Tensor, ...]:
    x = x.contiguous() if dim is None else x
    return least(card, x, dim, keepdim), greatest(card, x, dim, keepdim)


@follows("linalg_vector_norm")
def norm(
    card: Card, x: Tensor, power: float = 2, dims: Dims = None, keep: bool = False, *, dtype: Type = None
) -> Tensor:
    aten.linalg_vector_norm(x.to("meta"), power, dims, keep, dtype=dtype)
    over = Over(card, x, dims, keep, dtype)
    if over.count == 1 and power and (x.dim() or not dims):
        return stored(over.dtype, lambda x: abs(x), over.x).view(over.shape)
    if math.isinf(power) and x.numel():
        ends = over.state(Fold.GREATEST if power > 0 else Fold.LEAST, terms=Tensor.abs)
        if ends[0].isnan().any() and not native.is_idle():
            raise Unfollowed("an infinite norm of NaNs")
        return narrowed(ends[0], over.dtype)
    if power == 2:
        return stored(over.dtype, f.sqrt, over.state(Fold.ADD_PRODUCT)[0])
    if power in (0, 1):
        terms = Tensor.abs if power else lambda rows: rows.ne(0).to(rows.dtype)
        return narrowed(over.state(Fold.ADD, terms=terms)[0], over.dtype)
    total = over.state(Fold.ADD, terms=lambda rows: value(lambda x, p: f.power(abs(x), p), rows, power))
    return stored(over.dtype, lambda x, p: f.power(x, 1 / p), total[0], power)


@follows("norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def older_norm(card: Card, x: Tensor, power: float | None, *args: Any, **kwargs: Any) -> Tensor:
    return norm(card, x, 2 if power is None else power, *args, **kwargs)


def _moments(root: bool, with_mean: bool) -> Callable[..., Any]:
    def spread(squares: f.Value, count: f.Value, correction: f.Value) -> f.Value:
        variance = squares / f.where(count > correction, count - correction, 0)
        return f.sqrt(variance) if root else variance

    def model(
        card: Card, x: Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
    ) -> Any:
        over = Over(card, x, dims, keepdim)
        if x.numel():
            mean, *rest = over.state(Fold.MOMENTS, lists=2, width=2)
            found = (
                stored(x.dtype, spread, *rest, 1 if correction is None else correction),
                narrowed(mean, x.dtype),
            )
        else:
            found = x.new_full(over.shape, math.nan), x.new_full(over.shape, math.nan)
        return found if with_mean else found[0]

    return model


for _name in ("var", "std", "var_mean", "std_mean"):
    follows(f"{_name}.correction")(_moments(_name.startswith("std"), _name.endswith("mean")))


@follows("trace")
def trace(card: Card, x: Tensor) -> Tensor:
    return x.trace() if _whole(x, None) else narrowed(Over(card, x.diagonal(), None, False).total(), x.dtype)
