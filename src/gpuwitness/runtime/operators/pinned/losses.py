"""Losses, written in the other operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime.operators.pinned.table import operator, operators, widened

_NONE, _MEAN = 0, 1


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _targets(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor]:
    """Each target as an index along the classes, and its weight in float32."""
    counted = target != ignored
    index = (target * counted).long()
    return index.unsqueeze(min(1, x.dim() - 1)), counted.float() if weight is None else weight[
        index
    ].float() * counted


@operator("nll_loss_forward", "nll_loss2d_forward", composite=True)
def _nll(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    index, weights = _targets(x, target, weight, ignored)
    picked = x.gather(min(1, x.dim() - 1), index).view(target.shape)
    losses, total = torch.where(weights != 0, -picked * weights, 0), weights.sum()
    return (losses.sum() / total if reduction == _MEAN else _reduced(losses, reduction)).to(x.dtype), total


@operator("nll_loss_backward", "nll_loss2d_backward", composite=True)
def _nll_backward(
    slope: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, *rest: Any
) -> Tensor:
    ignored, total = rest
    index, weights = _targets(x, target, weight, ignored)
    pulls = torch.where(weights != 0, -weights * (slope / total if reduction == _MEAN else slope), 0)
    return x.new_zeros(x.shape).scatter_(min(1, x.dim() - 1), index, pulls.to(x.dtype).view(index.shape))


def _of_error(name: str, loss: Callable[..., Tensor], derivative: Callable[..., Tensor]) -> None:
    def forward(x: Tensor, target: Tensor, reduction: int = _MEAN, *knee: float) -> Tensor:
        return _reduced(loss(x - target, *knee), reduction)

    def backward(slope: Tensor, x: Tensor, target: Tensor, reduction: int, *knee: float) -> Tensor:
        return derivative(x - target, *knee) * (slope / x.numel() if reduction == _MEAN else slope)

    operators({name: widened(forward), f"{name}_backward": widened(backward)}, composite=True)


def _huber(error: Tensor, knee: float = 1) -> Tensor:
    return torch.where(error.abs() < knee, error * error / 2, knee * (error.abs() - knee / 2))


_of_error("mse_loss", lambda error: error * error, lambda error: 2 * error)
_of_error("huber_loss", _huber, lambda error, knee: error.clamp(-knee, knee))
_of_error("smooth_l1_loss", lambda e, knee=1: _huber(e, knee) / knee, lambda e, knee: (e / knee).clamp(-1, 1))


@operator("binary_cross_entropy_with_logits", composite=True)
@widened
def _with_logits(
    x: Tensor, target: Tensor, weight: Any = None, boost: Any = None, reduction: int = _MEAN
) -> Any:
    log_sigmoid = torch.nn.functional.logsigmoid
    losses = (target - 1) * log_sigmoid(-x) - (target if boost is None else target * boost) * log_sigmoid(x)
    return _reduced(losses if weight is None else losses * weight, reduction)


@operator("xlogy", composite=True)
@widened
def _xlogy(x: Any, y: Any) -> Tensor:
    if not isinstance(y, Tensor):
        y = x.new_full((), y, dtype=torch.result_type(x, 1.0))
    return torch.where((y == y) & (x == 0), 0, x * y.log())
