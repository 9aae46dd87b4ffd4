"""Roots, powers, and the operators that call CUDA's float functions."""

import math

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import formulas as f
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.elementwise import (
    Each,
    Operand,
    common_type,
    floating_type,
    number_of,
    on_host,
    pointwise,
)
from gpuwitness.runtime.operators.stock.formulas import Formula, Value, fma, function, own, where

_CUDAS = "sqrt rsqrt exp exp2 expm1 log log2 log1p erf erfc erfinv lgamma"
_ANGLES = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"


def sigmoid(x: Value) -> Value:
    return 1 / f.exp_plus(-x, 1)


FUNCTIONS: dict[str, Formula] = {name: function(name) for name in f"{_CUDAS} {_ANGLES}".split()} | {
    "log10": lambda x: f.log(x) * 0.4342945,
    "reciprocal": lambda x: 1 / x,
    "sigmoid": sigmoid,
    "sinc": lambda x: where(x.equals(0), 1, f.step("sin", math.pi * x) / (math.pi * x)),
    "special_entr": lambda x: where(x.is_nan(), x, where(x > 0, -x * f.log(x), where(x < 0, -math.inf, 0))),
}


def _times(logarithm: Formula) -> Formula:
    return lambda x, y: where(y.is_nan(), math.nan, where(x.equals(0), 0, x * logarithm(y)))


def _log_of_sum(a: Value, b: Value, base_two: bool) -> Value:
    top, rest = f.fmax(a, b), f.log1p(f.step("exp2" if base_two else "exp", -abs(a - b)))
    total = fma(rest, 1 / math.log(2), top) if base_two else top + rest
    return where(abs(a).equals(math.inf) & a.equals(b), a, total)


_OF_TWO: dict[str, Formula] = {
    "atan2": function("atan2"),
    "hypot": function("hypot"),
    "xlogy": _times(f.log),
    "special_xlog1py": _times(f.log1p),
    "logaddexp": lambda a, b: _log_of_sum(a, b, base_two=False),
    "logaddexp2": lambda a, b: _log_of_sum(a, b, base_two=True),
}


def _follow(name: str, formula: Formula) -> None:
    pointwise(name)(lambda card, *operands: Each(formula, operands, dtype=floating_type(*operands)))


for _name, _formula in (FUNCTIONS | _OF_TWO).items():
    _follow(_name, _formula)

_ROOTS: dict[float, Formula] = {0.5: f.sqrt, -0.5: FUNCTIONS["rsqrt"], -1: FUNCTIONS["reciprocal"]}
_PRODUCTS: dict[float, Formula] = {
    2: lambda x: x * x,
    3: lambda x: own(x * x) * x,
    -2: lambda x: 1 / own(x * x),
}


@pointwise("pow")
def power(card: Card, x: Operand, exponent: Operand) -> Each:
    dtype = common_type(x, exponent)
    if not isinstance(x, Tensor) and isinstance(exponent, Tensor):
        return Each(f.power, [x, exponent], into=[torch.empty(exponent.shape, dtype=dtype)])
    if not on_host(card, exponent) or not dtype.is_floating_point:
        return Each(f.power, [x, exponent])
    number, rounded = number_of(exponent), torch.tensor(number_of(exponent), dtype=dtype).item()
    if isinstance(exponent, Tensor):
        special = _ROOTS.get(rounded) or _PRODUCTS.get(rounded)
        return Each(lambda x, y: special(x) if special else f.power(x, y), [x, exponent])
    if number == 1:
        return Each(lambda x: x, [x], dtype=dtype, moves=True)
    if special := _ROOTS.get(number) or _PRODUCTS.get(rounded):
        return Each(special, [x], dtype=dtype)
    return Each(f.power, [x, number])


@pointwise("logit")
def logit(card: Card, x: Tensor, eps: float | None = None) -> Each:
    if eps is None or eps < 0:
        return Each(lambda x: f.log(x / (1 - x)), [x], dtype=floating_type(x))

    def clamped(x: Value, low: Value) -> Value:
        z = where(x < low, low, where(x > 1 - low, 1 - low, x))
        return f.log(z / (1 - z))

    return Each(clamped, [x], [eps], dtype=floating_type(x))


@pointwise("logit_backward")
def logit_backward(card: Card, dy: Tensor, x: Tensor, eps: float | None = None) -> Each:
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return Each(
        lambda dy, x, low, outside: where((x < low) | (x > 1 - low), outside, dy / (x * (1 - x))),
        [dy, x],
        [low, outside],
    )
