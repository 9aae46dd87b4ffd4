"""Fused dropout. PyTorch's own composite already chooses it on the virtual device, as it does on a card."""

import torch
from torch import Tensor

from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.operators.stock import native
from gpuwitness.runtime.operators.stock.card import Card, alignment
from gpuwitness.runtime.operators.stock.draws import FLOATS, as_stored, launch
from gpuwitness.runtime.operators.stock.table import Unfollowed, follows


def _scaled(x: Tensor, mask: Tensor, scale: float, y: Tensor) -> Tensor:
    if x.dtype not in FLOATS:
        raise Unfollowed(f"dropout in {x.dtype}")
    x, mask = (
        each if each.stride() == y.stride() else torch.empty_like(y, dtype=each.dtype).copy_(each)
        for each in (x, mask)
    )
    native.call("masked_scale", x.dtype, x, mask, float(scale), y, y.numel())
    return y


@follows("native_dropout")
def dropout(card: Card, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """A thread's draws go to as many neighbours as it can load at once."""
    if train is False or not x.numel():
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if p == 1:
        return torch.zeros_like(x), torch.zeros_like(x, dtype=torch.bool)
    width = min(alignment(x), 16) // x.itemsize if as_stored(x).is_contiguous() else 1
    width = min(width, x.numel() & -x.numel())
    keep = torch.tensor(1 - p, dtype=torch.float32)
    mask = torch.empty_like(x, dtype=torch.bool)
    drawn = mask if width > 1 or mask.is_contiguous() else torch.empty(x.shape, dtype=torch.bool)
    native.call("dropout_mask", launch(card, x), float(keep), width, drawn, x.numel())
    return _scaled(x, mask.copy_(drawn), float(1 / keep), torch.empty_like(x)), mask


@follows("native_dropout_backward")
def dropout_backward(card: Card, dy: Tensor, mask: Tensor, scale: float) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"Mask should be Bool Scalar Type, not {mask.dtype}")
    dx = torch.empty_like(dy, memory_format=torch_shim.shared_layout(dy))
    return _scaled(dy, mask.expand(dy.shape), scale, dx)
