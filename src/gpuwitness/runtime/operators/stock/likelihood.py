"""The negative log-likelihood, with which cross-entropy ends."""

import math

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import native
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.folds import by_halves, dealt, narrowed, require_narrow, stored
from gpuwitness.runtime.operators.stock.formulas import where
from gpuwitness.runtime.operators.stock.pointwise_losses import MEAN, NONE
from gpuwitness.runtime.operators.stock.table import Unfollowed, follows


def _picked(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """Which targets count, their classes, and their weights."""
    require_narrow("nll_loss", x)
    counts = (target != ignored) & (not native.is_idle())
    classes = target.long().where(counts, 0)
    if ((classes < 0) | (classes >= x.shape[min(1, x.dim() - 1)])).any():
        raise IndexError("Target is out of bounds.")
    return counts, classes, (x.new_ones(()) if weight is None else weight[classes]).where(counts, 0)


def _each(x: Tensor, counts: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    chosen = x.gather(1, classes.unsqueeze(1)).squeeze(1)
    return stored(x.dtype, lambda x, w, counts: where(counts, -w * x, 0), chosen, weights, counts)


@follows("nll_loss_forward")
def loss(
    card: Card, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    counts, classes, weights = _picked(x, target.reshape(x.shape[:-1].numel()), weight, ignored)
    if x.dim() == 1:
        # In a mean of one, the weight cancels.
        factor = x.new_ones(1) if reduction == MEAN else weights
        one = _each(x[None], counts, classes, factor)[0]
        return one.fill_(math.nan) if reduction == MEAN and counts and weights == 0 else one, weights[0]
    if reduction == NONE:
        return _each(x, counts, classes, weights), x.new_zeros(())
    if not len(x):
        return x.new_full((), math.nan if reduction == MEAN else 0), x.new_zeros(())
    threads = min(max(1 << round(math.log2(max(len(x) // 16, 1))), 32), 1024)
    if x.dtype == torch.float32:
        chosen = x.gather(1, classes[:, None]).T.where(counts, 0)
        sums = dealt(-chosen, threads, times=weights[None])
    else:
        sums = dealt(_each(x, counts, classes, weights)[None], threads)
    total, share = by_halves(sums)[0], by_halves(dealt(weights[None], threads))[0]
    found = (
        stored(x.dtype, lambda a, b: a / b, total, share) if reduction == MEAN else narrowed(total, x.dtype)
    )
    return found, narrowed(share, x.dtype)


@follows("nll_loss2d_forward")
def loss_of_images(
    card: Card, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    if reduction != NONE:
        raise Unfollowed("the sum in nll_loss over images, which a card adds in no fixed order")
    return _each(x, *_picked(x, target, weight, ignored)), x.new_zeros(())


@follows("nll_loss_backward nll_loss2d_backward")
def slope(
    card: Card,
    dy: Tensor,
    given: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    share: Tensor,
) -> Tensor:
    x = given[None] if given.dim() == 1 else given
    counts, classes, weights = _picked(x, target.reshape(x.shape[:1] + x.shape[2:]), weight, ignored)
    if reduction == MEAN:
        dy = stored(x.dtype, lambda dy, share: dy / share, dy, share)
    slopes = stored(x.dtype, lambda dy, w, counts: where(counts, -dy * w, 0), dy, weights, counts)
    return x.new_zeros(x.shape).scatter_(1, classes.unsqueeze(1), slopes.unsqueeze(1)).view(given.shape)
