"""Pointwise arithmetic, comparisons and choices."""

import math
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import formulas as f
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.elementwise import (
    Each,
    Operand,
    common_type,
    convert,
    floating_type,
    number_of,
    on_host,
    pointwise,
)
from gpuwitness.runtime.operators.stock.formulas import Formula, Value, fma, own, where
from gpuwitness.runtime.operators.stock.table import exact, follows


@pointwise("add")
def add(card: Card, a: Operand, b: Operand, alpha: float = 1) -> Each:
    return Each(lambda a, b, alpha: fma(alpha, b, a), [a, b], [alpha], precise=True)


@pointwise("sub")
def sub(card: Card, a: Operand, b: Operand, alpha: float = 1) -> Each:
    return add(card, a, b, -alpha)


@pointwise("rsub")
def rsub(card: Card, a: Operand, b: Operand, alpha: float = 1) -> Each:
    return add(card, b, a, -alpha)


@pointwise("mul")
def mul(card: Card, a: Operand, b: Operand) -> Each:
    return Each(lambda a, b: a * b, [a, b], precise=True)


def inverse_of(number: float) -> float:
    """In float64."""
    return 1 / number if number else math.copysign(math.inf, number)


def _rounded_down(a: Value, b: Value, by_inverse: bool) -> Value:
    def over(x: Value) -> Value:
        return x * (1 / b) if by_inverse else x / b

    rest = f.fmod(a, b)
    past = rest.differs(0) & (b < 0).differs(rest < 0)
    quotient = where(past, over(a - rest) - 1, over(a - rest))
    whole = own(f.floor(quotient))
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    return where(b.equals(0), over(a), where(quotient.differs(0), whole, f.copysign(0, over(a))))


@pointwise("div")
def div(card: Card, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Each:
    """Division by a host scalar is a product with its reciprocal."""
    by_inverse = on_host(card, b)
    if rounding_mode == "floor":
        return Each(lambda a, b: _rounded_down(a, b, by_inverse), [a, b], precise=by_inverse)
    if rounding_mode == "trunc":
        return Each(
            lambda a, b: f.trunc(a * (1 / b) if by_inverse else own(a / b)), [a, b], precise=by_inverse
        )
    if rounding_mode is not None:
        raise RuntimeError(
            f"div expected rounding_mode to be None, 'trunc' or 'floor', not '{rounding_mode}'"
        )
    dtype = floating_type(a, b)
    if by_inverse:
        return Each(lambda a, b: a * b, [a, inverse_of(number_of(b))], dtype=dtype, precise=True)
    return Each(lambda a, b: a / b, [a, b], dtype=dtype)


@pointwise("floor_divide")
def floor_divide(card: Card, a: Operand, b: Operand) -> Each:
    return div(card, a, b, rounding_mode="floor")


def _remainder(a: Value, b: Value) -> Value:
    rest = f.fmod(a, b)
    return where(rest.differs(0) & (b < 0).differs(rest < 0), rest + b, rest)


def _of_two(name: str, formula: Formula, **how: Any) -> None:
    pointwise(name)(lambda card, a, b: Each(formula, [a, b], **how))


_of_two("remainder", _remainder)
_of_two("fmod", f.fmod)
_of_two("heaviside", lambda a, b: where(a.equals(0), b, a > 0), moves=True)
_of_two("eq", lambda a, b: a.equals(b), result=torch.bool)
_of_two("ne", lambda a, b: a.differs(b), result=torch.bool)
_of_two("lt", lambda a, b: a < b, result=torch.bool)
_of_two("le", lambda a, b: a <= b, result=torch.bool)
_of_two("gt", lambda a, b: a > b, result=torch.bool)
_of_two("ge", lambda a, b: a >= b, result=torch.bool)
_of_two("logical_and", lambda a, b: a.differs(0) & b.differs(0), result=torch.bool)
_of_two("logical_or", lambda a, b: a.differs(0) | b.differs(0), result=torch.bool)
_of_two("logical_xor", lambda a, b: a.differs(0).differs(b.differs(0)), result=torch.bool)
_of_two("fmax", f.fmax)
_of_two("fmin", f.fmin)


@pointwise("copysign")
def copysign(card: Card, a: Operand, b: Operand) -> Each:
    return Each(lambda a, b: f.copysign(as_float(a), as_float(b)), [a, b], dtype=floating_type(a, b))


def as_float(x: Value) -> Value:
    """The card widens every float16 NaN to its one NaN, which is positive."""
    return x.quiet() if x.program.dtype == torch.float16 else x


def _first_nan_or(a: Value, b: Value, otherwise: Value) -> Value:
    return where(a.is_nan(), a, where(b.is_nan(), b, otherwise))


def _extreme(card: Card, a: Operand, b: Operand, choose: Formula) -> Each:
    turned = on_host(card, b)  # The kernel takes a host scalar first.
    return Each(lambda a, b: _first_nan_or(*((b, a) if turned else (a, b)), choose(a, b)), [a, b], moves=True)


pointwise("maximum clamp_min.Tensor")(lambda card, a, b: _extreme(card, a, b, f.fmax))
pointwise("minimum clamp_max.Tensor")(lambda card, a, b: _extreme(card, a, b, f.fmin))


@pointwise("clamp.Tensor")
def clamp_between(card: Card, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Each:
    if low is not None and high is not None:
        return Each(
            lambda x, low, high: _first_nan_or(
                x, low, where(high.is_nan(), high, f.fmin(f.fmax(x, low), high))
            ),
            [x, low, high],
            moves=True,
        )
    if low is not None:
        return _extreme(card, x, low, f.fmax)
    if high is not None:
        return _extreme(card, x, high, f.fmin)
    raise RuntimeError("torch.clamp: At least one of 'min' or 'max' must not be None")


@pointwise("clamp clamp_min")
def clamp(card: Card, x: Tensor, low: float | None = None, high: float | None = None) -> Each:
    limits = [each for each in (low, high) if each is not None]
    if not limits:
        raise RuntimeError("torch.clamp: At least one of 'min' or 'max' must not be None")
    dtype = common_type(x, *limits)
    if any(map(math.isnan, limits)):
        return Each(lambda x, nan: nan, [x], [math.nan], dtype=dtype, moves=True)
    limits = [-math.inf if low is None else low, math.inf if high is None else high]
    return Each(
        lambda x, low, high: where(x.is_nan(), x, f.fmin(f.fmax(x, low), high)),
        [x],
        limits,
        dtype,
        moves=True,
    )


pointwise("clamp_max")(lambda card, x, high: clamp(card, x, None, high))


def _of_one(name: str, formula: Formula, **how: Any) -> None:
    pointwise(name)(lambda card, x: Each(formula, [x], **how))


PLAIN: dict[str, Formula] = {
    "abs": lambda x: abs(x),
    "neg": lambda x: -x,
    "sign": lambda x: (x > 0) - (x < 0),
    "floor": f.floor,
    "ceil": lambda x: -f.floor(-x),
    "trunc": f.trunc,
    "round": f.rint,
    "frac": lambda x: x - f.trunc(x),
}
for _name, _formula in PLAIN.items():
    _of_one(_name, _formula)
_of_one("sgn", PLAIN["sign"])
_of_one("isnan", lambda x: x.is_nan(), result=torch.bool)
_of_one("isposinf", lambda x: x.equals(math.inf), result=torch.bool)
_of_one("isneginf", lambda x: x.equals(-math.inf), result=torch.bool)
_of_one("logical_not", lambda x: x.equals(0), result=torch.bool)
_of_one("signbit", lambda x: f.copysign(1, as_float(x)) < 0, result=torch.bool)


@pointwise("round.decimals")
def round_to(card: Card, x: Tensor, *, decimals: int) -> Each:
    if not decimals:
        return Each(f.rint, [x])
    if decimals < 0:
        return Each(lambda x, ten: f.rint(own(x / own(ten))) * own(ten), [x], [10.0**-decimals])
    return Each(lambda x, ten: f.rint(own(x * own(ten))) / own(ten), [x], [10.0**decimals])


@pointwise("nan_to_num")
def nan_to_num(
    card: Card, x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Each:
    most = torch.finfo(x.dtype).max if x.is_floating_point() else 0
    numbers = [
        0 if nan is None else nan,
        most if posinf is None else posinf,
        -most if neginf is None else neginf,
    ]
    return Each(
        lambda x, nan, high, low: where(
            x.is_nan(), nan, where(x.equals(math.inf), high, where(x.equals(-math.inf), low, x))
        ),
        [x],
        numbers,
        moves=True,
        into=[torch.empty_like(x)],
    )


def lerped(start: Value, end: Value, weight: Value) -> Value:
    return where(abs(weight) < 0.5, fma(weight, end - start, start), fma(-(end - start), 1 - weight, end))


@pointwise("lerp")
def lerp(card: Card, start: Tensor, end: Tensor, weight: Operand) -> Each:
    return Each(lerped, [start, end, weight], precise=True)


def plus_product(x: Value, a: Value, b: Value, value: Value) -> Value:
    return where(value.equals(1), fma(a, b, x), fma(value, a * b, x))


@pointwise("addcmul")
def addcmul(card: Card, x: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Each:
    return Each(plus_product, [x, a, b], [value], precise=True)


@pointwise("addcdiv")
def addcdiv(card: Card, x: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Each:
    return Each(lambda x, a, b, value: fma(value, a / b, x), [x, a, b], [value])


@follows("where.self")
def choose(card: Card, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.result_type(a, b)

    def converted(x: Tensor) -> Tensor:
        if x.dtype == dtype or card.is_host(x):
            return x.to(dtype)
        return convert(card, torch.empty_like(x, dtype=dtype), x)

    return torch.where(condition, converted(a), converted(b))


exact("masked_fill_ masked_fill")
