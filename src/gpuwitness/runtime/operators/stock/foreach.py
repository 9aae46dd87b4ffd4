"""Pointwise operators over lists of tensors.

Where the lists are alike in type and layout, one kernel does them all, with its scalars in float32. Otherwise
PyTorch calls the ordinary operator on each tensor, which may round otherwise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import formulas as f
from gpuwitness.runtime.operators.stock.arithmetic import PLAIN, inverse_of, lerped, plus_product
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.elementwise import Each, compute, copy_
from gpuwitness.runtime.operators.stock.formulas import Formula, fma, where
from gpuwitness.runtime.operators.stock.iteration import Layout, layout_of
from gpuwitness.runtime.operators.stock.table import exact, follows
from gpuwitness.runtime.operators.stock.transcendental import FUNCTIONS
from gpuwitness.runtime.stock.follow import follow, laid_out_alike
from gpuwitness.runtime.stock.interception import named

aten: Any = torch.ops.aten
Row = Sequence[Any]
"""One tensor, and what goes with it from the other arguments."""

_is_dense = functools.lru_cache(4096)(Layout.is_dense)


def are_alike(card: Card, rows: Sequence[Sequence[Tensor]]) -> bool:
    """Whether one kernel can take them all."""
    dtype = rows[0][0].dtype
    return dtype.is_floating_point and all(
        _is_dense(layout_of(row[0]))
        and all(x.dtype == dtype and not card.is_host(x) for x in row)
        and all(x.shape == row[0].shape and laid_out_alike(x, row[0]) for x in row[1:])
        for row in rows
    )


def _rows(arguments: Sequence[Any]) -> list[Row]:
    count = len(arguments[0])
    columns = [each if isinstance(each, list | tuple) else [each] * count for each in arguments]
    if not count or any(len(column) != count for column in columns):
        raise RuntimeError("Tensor lists must have the same number of tensors, and at least one.")
    return list(zip(*columns, strict=True))


def _over(
    card: Card, in_place: bool, formula: Formula, arguments: Sequence[Any], slow: Callable[..., Tensor]
) -> list[Tensor] | None:
    rows = _rows(arguments)
    listed = [
        i for i, each in enumerate(arguments) if isinstance(each, list | tuple) and torch.is_tensor(each[0])
    ]
    lone = [each for each in arguments if isinstance(each, Tensor)]
    dtype = rows[0][0].dtype
    if are_alike(card, [[row[i] for i in listed] for row in rows]) and all(x.dtype == dtype for x in lone):
        results = [
            compute(
                card,
                Each(
                    formula,
                    row,
                    (),
                    dtype,
                    precise=True,
                    into=[row[0] if in_place else torch.empty_like(row[0])],
                ),
            )
            for row in rows
        ]
    else:
        results = [slow(*row) for row in rows]
    return None if in_place else results


def _ordinary(card: Card, name: str, in_place: bool, overload: str = "") -> Callable[..., Tensor]:
    op = named(f"{name}{'_' * in_place}.{overload}")
    return lambda *args, **kwargs: follow(card, op, args, kwargs)  # type: ignore[no-any-return,unused-ignore]


def _overload(x: Any) -> str:
    return "Tensor" if isinstance(x, Tensor) else "Scalar"


def _lists(names: str) -> Callable[[Callable[..., Any]], None]:
    """The function takes the ordinary operator's name, whether it works in place, and what a model takes."""

    def add(model: Callable[..., Any]) -> None:
        for name in names.split():
            follows(f"_foreach_{name}")(functools.partial(model, name, False))
            follows(f"_foreach_{name}_")(functools.partial(model, name, True))

    return add


_UNARY = PLAIN | {name: formula for name, formula in FUNCTIONS.items() if hasattr(aten, f"_foreach_{name}")}


@_lists(" ".join(_UNARY))
def _unary(name: str, in_place: bool, card: Card, xs: list[Tensor]) -> Any:
    return _over(card, in_place, _UNARY[name], [xs], _ordinary(card, name, in_place))


def _host_number(card: Card, x: Any) -> Any:
    return x.item() if isinstance(x, Tensor) and card.is_host(x) else x


@_lists("add sub")
def _sum(name: str, in_place: bool, card: Card, xs: list[Tensor], other: Any, *, alpha: float = 1) -> Any:
    ordinary = _ordinary(card, "add", in_place, "Tensor")
    return _over(
        card,
        in_place,
        lambda a, b, alpha: fma(alpha, b, a),
        [xs, _host_number(card, other) if alpha == 1 else other, -alpha if name == "sub" else alpha],
        lambda a, b, alpha: ordinary(a, b, alpha=alpha),
    )


@_lists("mul")
def _product(name: str, in_place: bool, card: Card, xs: list[Tensor], other: Any) -> Any:
    ordinary = _ordinary(card, name, in_place, "Tensor")
    return _over(card, in_place, lambda a, b: a * b, [xs, _host_number(card, other)], ordinary)


@_lists("div")
def _quotient(name: str, in_place: bool, card: Card, xs: list[Tensor], other: Any) -> Any:
    """One number for all is inverted in float64, and a list of numbers is not inverted."""
    ordinary, other = _ordinary(card, name, in_place, "Tensor"), _host_number(card, other)
    if not isinstance(other, int | float):
        return _over(card, in_place, lambda a, b: a / b, [xs, other], ordinary)
    inverse = inverse_of(other)
    return _over(card, in_place, lambda a, b: a * b, [xs, inverse], lambda a, _: ordinary(a, other))


@_lists("maximum clamp_min minimum clamp_max")
def _extreme(name: str, in_place: bool, card: Card, xs: list[Tensor], other: Any) -> Any:
    larger = name in ("maximum", "clamp_min")

    def slow(a: Tensor, b: Any) -> Tensor:
        overload = "Tensor" if isinstance(b, Tensor) else ""
        return _ordinary(card, "clamp_min" if larger else "clamp_max", in_place, overload)(a, b)

    return _over(
        card, in_place, lambda a, b: where(a.is_nan() | (a > b if larger else a < b), a, b), [xs, other], slow
    )


@_lists("pow")
def _power(name: str, in_place: bool, card: Card, base: Any, exponent: Any) -> Any:
    def slow(a: Tensor, b: Any) -> Tensor:
        return _ordinary(card, name, in_place, _overload(b) if in_place else f"Tensor_{_overload(b)}")(a, b)

    if isinstance(base, list | tuple):
        return _over(card, in_place, f.power, [base, exponent], slow)
    turned = _ordinary(card, name, False, "Scalar")
    return _over(card, False, lambda b, a: f.power(a, b), [exponent, base], lambda b, a: turned(a, b))


@_lists("lerp")
def _lerp(
    name: str, in_place: bool, card: Card, starts: list[Tensor], ends: list[Tensor], weight: Any
) -> Any:
    def slow(start: Tensor, end: Tensor, weight: Any) -> Tensor:
        return _ordinary(card, name, in_place, _overload(weight))(start, end, weight)

    return _over(card, in_place, lerped, [starts, ends, weight], slow)


@_lists("addcmul addcdiv")
def _plus(name: str, in_place: bool, card: Card, xs: list[Tensor], a: Any, b: Any, value: Any = 1) -> Any:
    ordinary = _ordinary(card, name, in_place)
    return _over(
        card,
        in_place,
        plus_product if name == "addcmul" else lambda x, a, b, value: fma(value, a / b, x),
        [xs, a, b, value.tolist() if isinstance(value, Tensor) else value],
        lambda x, a, b, value: ordinary(x, a, b, value=value),
    )


@follows("_foreach_copy_")
def _copy(card: Card, targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    for target, source in _rows([targets, sources]):
        copy_(card, target, source, non_blocking)


exact("_foreach_zero_")
