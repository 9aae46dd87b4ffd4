"""Activations and their gradients."""

import math

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import formulas as f
from gpuwitness.runtime.operators.stock.arithmetic import clamp
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.elementwise import Each, compute, pointwise
from gpuwitness.runtime.operators.stock.formulas import Value, fma, own, own_fma, where
from gpuwitness.runtime.operators.stock.table import follows
from gpuwitness.runtime.operators.stock.transcendental import sigmoid

_ROOT_HALF, _BETA, _KAPPA = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715


@pointwise("relu")
def relu(card: Card, x: Tensor) -> Each:
    return clamp(card, x, 0)


@pointwise("threshold")
def threshold(card: Card, x: Tensor, limit: float, value: float) -> Each:
    return Each(lambda x, limit, value: where(x <= own(limit), value, x), [x], [limit, value], moves=True)


@pointwise("threshold_backward")
def threshold_backward(card: Card, dy: Tensor, x: Tensor, limit: float) -> Each:
    return Each(lambda x, dy, limit: where(x <= own(limit), 0, dy), [x, dy], [limit], moves=True)


def _gelu_tanh(x: Value) -> Value:
    return f.tanh(_BETA * fma(_KAPPA, x * x * x, x))


@pointwise("gelu")
def gelu(card: Card, x: Tensor, *, approximate: str = "none") -> Each:
    if approximate == "tanh":
        return Each(lambda x: 0.5 * x * (1 + _gelu_tanh(x)), [x])
    return Each(lambda x: 0.5 * x * (1 + f.erf(x * _ROOT_HALF)), [x])


@pointwise("gelu_backward")
def gelu_backward(card: Card, dy: Tensor, x: Tensor, *, approximate: str = "none") -> Each:
    def by_tanh(dy: Value, x: Value) -> Value:
        t = _gelu_tanh(x)
        inner = _BETA * fma(0.13414499, x * x, 1)
        return dy * fma(0.5, 1 + t, 0.5 * x * fma(-t, t, 1) * inner)

    def by_erf(dy: Value, x: Value) -> Value:
        density = f.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        return dy * fma(0.5, 1 + f.erf(x * _ROOT_HALF), x * density)

    return Each(by_tanh if approximate == "tanh" else by_erf, [dy, x])


@pointwise("silu")
def silu(card: Card, x: Tensor) -> Each:
    return Each(lambda x: x / f.exp_plus(-x, 1), [x])


@pointwise("silu_backward")
def silu_backward(card: Card, dy: Tensor, x: Tensor) -> Each:
    def slope(dy: Value, x: Value) -> Value:
        s = sigmoid(x)
        return dy * s * fma(x, 1 - s, 1)

    return Each(slope, [dy, x])


@pointwise("mish")
def mish(card: Card, x: Tensor) -> Each:
    return Each(lambda x: x * f.tanh(f.log1p(f.exp(x))), [x])


@pointwise("mish_backward")
def mish_backward(card: Card, dy: Tensor, x: Tensor) -> Each:
    def slope(dy: Value, x: Value) -> Value:
        t = f.tanh(f.log1p(f.exp(x)))
        return dy * fma(x * sigmoid(x), fma(-t, t, 1), t)

    return Each(slope, [dy, x])


@pointwise("sigmoid_backward")
def sigmoid_backward(card: Card, dy: Tensor, y: Tensor) -> Each:
    return Each(lambda dy, y: own(dy * own(1 - y)) * y, [dy, y])


@pointwise("tanh_backward")
def tanh_backward(card: Card, dy: Tensor, y: Tensor) -> Each:
    return Each(lambda dy, y: dy * own_fma(-y, y, 1), [dy, y])


@pointwise("elu")
def elu(card: Card, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Each:
    return Each(
        lambda x, alpha, scale, inner: where(x > 0, x * scale, f.expm1(x * inner) * (alpha * scale)),
        [x],
        [alpha, scale, input_scale],
    )


@pointwise("elu_backward")
def elu_backward(
    card: Card, dy: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Each:
    def slope(dy: Value, x: Value, alpha: Value, scale: Value, inner: Value) -> Value:
        depth = alpha * scale
        below = dy * inner * (x + depth) if is_result else dy * inner * depth * f.exp(x * inner)
        return where(x <= 0, below, dy * scale)

    return Each(slope, [dy, x], [alpha, scale, input_scale])


@pointwise("softplus")
def softplus(card: Card, x: Tensor, beta: float = 1, limit: float = 20) -> Each:
    return Each(
        lambda x, beta, limit: where(x * beta > limit, x, f.log1p(f.exp(x * beta)) / beta), [x], [beta, limit]
    )


@pointwise("softplus_backward")
def softplus_backward(card: Card, dy: Tensor, x: Tensor, beta: float, limit: float) -> Each:
    def slope(dy: Value, x: Value, beta: Value, limit: Value) -> Value:
        return where(x * beta > limit, dy, dy * f.exp(x * beta) / f.exp_plus(x * beta, 1))

    return Each(slope, [dy, x], [beta, limit])


@pointwise("leaky_relu")
def leaky_relu(card: Card, x: Tensor, slope: float = 0.01) -> Each:
    return Each(lambda x, slope: where(x > 0, x, x * slope), [x], [slope])


@pointwise("leaky_relu_backward")
def leaky_relu_backward(card: Card, dy: Tensor, x: Tensor, slope: float, is_result: bool) -> Each:
    if is_result and slope < 0:
        raise RuntimeError("In-place leakyReLu backward calculation is triggered with a negative slope")
    return Each(lambda x, dy, slope: where(x > 0, dy, dy * slope), [x, dy], [slope])


@pointwise("_prelu_kernel")
def prelu(card: Card, x: Tensor, weight: Tensor) -> Each:
    return Each(lambda x, w: where(x > 0, x, w * x), [x, weight], into=[torch.empty_like(x)])


@pointwise("_prelu_kernel_backward")
def prelu_backward(card: Card, dy: Tensor, x: Tensor, weight: Tensor) -> Each:
    return Each(
        lambda x, w, dy: (where(x > 0, dy, w * dy), where(x > 0, 0, x * dy)), [x, weight, dy], moves=True
    )


@pointwise("hardtanh")
def hardtanh(card: Card, x: Tensor, low: float = -1, high: float = 1) -> Each:
    each = clamp(card, x, low, high)
    each.dtype, each.into = x.dtype, [torch.empty_like(x)]
    return each


@pointwise("hardtanh_backward")
def hardtanh_backward(card: Card, dy: Tensor, x: Tensor, low: float, high: float) -> Each:
    return Each(lambda dy, x, low, high: where((x <= low) | (x >= high), 0, dy), [dy, x], [low, high])


def _ramp(x: Value) -> Value:
    return where(x < -3, 0, where(x > 3, 6, x + 3))


_SIXTH = 0.1666666716337204  # The card's float32 constant, which it also uses in float64.


@pointwise("hardsigmoid")
def hardsigmoid(card: Card, x: Tensor) -> Each:
    return Each(lambda x: _ramp(x) * _SIXTH, [x])


@pointwise("hardsigmoid_backward")
def hardsigmoid_backward(card: Card, dy: Tensor, x: Tensor) -> Each:
    return Each(lambda dy, x: where(abs(x) < 3, dy * _SIXTH, 0), [dy, x])


@pointwise("hardswish")
def hardswish(card: Card, x: Tensor) -> Each:
    return Each(lambda x: x * _ramp(x) * _SIXTH, [x])


@pointwise("hardswish_backward")
def hardswish_backward(card: Card, dy: Tensor, x: Tensor) -> Each:
    return Each(lambda dy, x: where(x <= -3, 0, where(x < 3, dy * (x / 3 + 0.5), dy)), [dy, x])


def _within(x: Value, reach: Value) -> Value:
    return abs(x) <= own(reach)


@pointwise("hardshrink")
def hardshrink(card: Card, x: Tensor, reach: float = 0.5) -> Each:
    return Each(lambda x, reach: where(_within(x, reach), 0, x), [x], [reach], moves=True)


@pointwise("softshrink")
def softshrink(card: Card, x: Tensor, reach: float = 0.5) -> Each:
    def shrunk(x: Value, reach: Value) -> Value:
        return where(x.is_nan(), x, where(_within(x, reach), 0, x - f.copysign(own(reach), x)))

    if reach < 0:
        raise RuntimeError(f"lambda must be greater or equal to 0, but found to be {reach}.")
    return Each(shrunk, [x], [reach], moves=True)


@pointwise("hardshrink_backward softshrink_backward")
def shrink_backward(card: Card, dy: Tensor, x: Tensor, reach: float) -> Each:
    return Each(lambda dy, x, reach: where(_within(x, reach), 0, dy), [dy, x], [reach], moves=True)


@follows("log_sigmoid_forward")
def log_sigmoid(card: Card, x: Tensor) -> tuple[Tensor, Tensor]:
    each = Each(lambda x: where(x < 0, x, 0) - f.log1p(f.exp(-abs(x))), [x], into=[torch.empty_like(x)])
    return compute(card, each), x.new_empty(0)


@pointwise("log_sigmoid_backward")
def log_sigmoid_backward(card: Card, dy: Tensor, x: Tensor, buffer: Tensor) -> Each:
    def slope(x: Value, dy: Value) -> Value:
        share = f.exp(-abs(x)) / f.exp_plus(-abs(x), 1)
        return dy * where(x < 0, 1 - share, share)

    return Each(slope, [x, dy], into=[torch.empty_like(dy)])


def _halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if (size := x.size(dim)) % 2:
        raise RuntimeError(f"Halving dimension must be even, but dimension {dim} is size {size}")
    return x.narrow(dim, 0, size // 2), x.narrow(dim, size // 2, size // 2)


@pointwise("glu")
def glu(card: Card, x: Tensor, dim: int = -1) -> Each:
    return Each(lambda a, b: a * sigmoid(b), _halves(x, dim))


@follows("glu_backward")
def glu_backward(card: Card, dy: Tensor, x: Tensor, dim: int) -> Tensor:
    def slopes(a: Value, b: Value, dy: Value) -> tuple[Value, Value]:
        s = sigmoid(b)
        return s * dy, (1 - s) * s * dy * a

    dx = x.new_empty(x.shape)
    compute(card, Each(slopes, [*_halves(x, dim), dy], into=_halves(dx, dim)))
    return dx
