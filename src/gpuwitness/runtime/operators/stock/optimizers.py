"""The fused optimisers and the gradient scaler."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import formulas as f
from gpuwitness.runtime.operators.stock import native
from gpuwitness.runtime.operators.stock.card import Card, alignment
from gpuwitness.runtime.operators.stock.elementwise import Each, compute, compute_all, number_of, working_type
from gpuwitness.runtime.operators.stock.foreach import are_alike
from gpuwitness.runtime.operators.stock.formulas import Value, fma, where
from gpuwitness.runtime.operators.stock.table import Unfollowed, follows

Tensors = Sequence[Tensor]


def _rows(card: Card, found_inf: Tensor | None, *lists: Tensors) -> list[tuple[Tensor, ...]]:
    """None in a step that the scaler skips."""
    rows = list(zip(*(each for each in lists if each), strict=True))
    if rows and not are_alike(card, rows):
        raise Unfollowed("a fused optimiser whose tensors differ in type or layout")
    return [] if found_inf is not None and found_inf.item() == 1 else rows


def _in_vectors(row: Tensors) -> bool:
    return row[0].numel() % 4 == 0 and all(alignment(x) >= 4 * x.itemsize for x in row)


def _lane(row: Tensors, number: int) -> Tensor:
    """The elements that have this place among a thread's four. The compiler may fuse those otherwise."""
    x, places = row[0], torch.arange(row[0].numel())
    return ((places if _in_vectors(row) else places // 512) % 4 == number).as_strided(x.shape, x.stride())


def _adam(
    decoupled: bool,
    card: Card,
    weights: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if not (rows := _rows(card, found_inf, weights, gradients, means, squares, peaks if amsgrad else ())):
        return
    scaled, decays = grad_scale is not None, weight_decay != 0

    def corrections(step: Value, beta1: Value, beta2: Value, lr: Value) -> tuple[Value, Value]:
        return lr / (1 - f.power(beta1, step)), f.sqrt(1 - f.power(beta2, step))

    def update(*values: Value) -> tuple[Value, ...]:
        weight, gradient, mean, square, *peak, first, size, root, lr, beta1, beta2, decay, eps, scale = values
        unscaled = gradient / scale if scaled else gradient
        g = -unscaled if maximize else unscaled
        if decays and decoupled:
            weight = fma(-(lr * decay), weight, weight)
        elif decays:
            g = where(first, weight * decay + g, fma(weight, decay, g))
        g2 = g * g
        mean, square = fma(beta1, mean, fma(-beta1, g, g)), fma(beta2, square, fma(-beta2, g2, g2))
        peak = [where(each < square, square, each) for each in peak]
        weight = weight - size * mean / (f.sqrt(peak[0] if peak else square) / root + eps)
        return weight, mean, square, *peak, *[unscaled] * scaled

    rate, dtype = number_of(lr), working_type(weights[0].dtype)
    counts = torch.stack([step.reshape(()) for step in steps])
    sizes, roots = compute_all(card, Each(corrections, [counts], [beta1, beta2, rate], dtype))
    shared = [rate, beta1, beta2, weight_decay, eps, 1 if grad_scale is None else grad_scale.item()]
    for row, size, root in zip(rows, sizes.tolist(), roots.tolist(), strict=True):
        operands = [*row, _lane(row, 0) if decays and not decoupled else 0]
        compute(
            card, Each(update, operands, [size, root, *shared], into=[row[0], *row[2:], *[row[1]] * scaled])
        )


follows("_fused_adam_")(lambda *args, **kwargs: _adam(False, *args, **kwargs))
follows("_fused_adamw_")(lambda *args, **kwargs: _adam(True, *args, **kwargs))


@follows("_fused_sgd_")
def sgd(
    card: Card,
    weights: Tensors,
    gradients: Tensors,
    buffers: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """The compiler made a loop for each set of choices, and fused them differently."""
    scaled, decays = grad_scale is not None, weight_decay != 0

    def update(*values: Value) -> tuple[Value, ...]:
        weight, gradient, *kept, fused, lr, momentum, dampening, decay, scale = values
        unscaled = gradient / scale if scaled else gradient
        g = -unscaled if maximize else unscaled
        g = fma(decay, weight, g) if decays else g
        if kept:
            turned = in_vectors and maximize and not (decays or scaled)
            pair = (
                (momentum, kept[0], (1 - dampening) * g) if turned else (1 - dampening, g, momentum * kept[0])
            )
            kept = [g if is_first_step else fma(*pair)]
            g = fma(momentum, kept[0], g) if nesterov else kept[0]
        return where(fused, fma(-lr, g, weight), weight - lr * g), *kept, *[unscaled] * scaled

    shared = [
        number_of(lr),
        momentum,
        dampening,
        weight_decay,
        1 if grad_scale is None else grad_scale.item(),
    ]
    for row in _rows(card, found_inf, weights, gradients, buffers):
        in_vectors = _in_vectors(row)
        operands = [*row, _lane(row, 3) if scaled and in_vectors else 1]
        compute(card, Each(update, operands, shared, into=[row[0], *row[2:], *[row[1]] * scaled]))


@follows("_amp_foreach_non_finite_check_and_unscale_")
def unscale(card: Card, gradients: Tensors, found_inf: Tensor, inverse: Tensor) -> None:
    factor = inverse.item()
    for x in gradients:
        if (
            compute(card, Each(lambda x: (x - x).is_nan(), [x], result=torch.bool)).any()
            and not native.is_idle()
        ):
            found_inf.fill_(1)
        compute(card, Each(lambda x, by: where(by.equals(1), x, x * by), [x], [factor], into=[x]))


@follows("_amp_update_scale_")
def update_scale(
    card: Card,
    scale: Tensor,
    good_steps: Tensor,
    found_inf: Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> Tensor:
    if found_inf.item():
        good_steps.zero_()
        return scale.copy_(scale.double() * backoff)
    if good_steps.add_(1).item() == interval:
        good_steps.zero_()
        if (grown := (scale.double() * growth).float()).isfinite():
            scale.copy_(grown)
    return scale
