"""What the fused attentions share, and PyTorch's choice among them."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from gpuwitness.core import limits
from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.operators.stock import native
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.table import TooLarge, Unfollowed, chooses

aten: Any = torch.ops.aten
Part = tuple[int, slice, slice]
"""An element of the batch, some of its heads, and the heads of keys that those see."""
_SCORES = 1 << 25
"""Worked on at once, unless one group of heads has more."""
zeros = functools.partial(torch.zeros, dtype=torch.float32)
"""Whatever default type the script has set."""


def single(x: float) -> float:
    return torch.tensor(x, dtype=torch.float32, device="cpu").item()


def scale_of(q: Tensor, scale: float | None) -> float:
    return single(1 / math.sqrt(q.shape[-1]) if scale is None else scale)


def parts_of(card: Card, q: Tensor, k: Tensor, products: int) -> Iterator[Part]:
    """All of a call, or nothing while the kernels are idle. A score costs so many `products`."""
    if card.profile != "hopper":
        raise Unfollowed(f"attention on a card of the profile {card.profile}")
    card.multiply_adds += products * q.numel() * k.shape[2]
    group = q.shape[1] // k.shape[1]
    step = max(1, _SCORES // max(1, group * q.shape[2] * k.shape[2]))
    for element in range(len(q) * bool(q.numel() and not native.is_idle())):
        for first in range(0, k.shape[1], step):
            yield element, slice(first * group, (first + step) * group), slice(first, first + step)


def last_part(card: Card, q: Tensor, k: Tensor) -> Part:
    """What a CPU redoes of a real card's call."""
    next(parts_of(card, q, k, 0), None)
    group = q.shape[1] // k.shape[1]
    if group * q.shape[2] * k.shape[2] > limits.CONFIRMED_SCORES:
        raise TooLarge
    return len(q) - 1, slice(q.shape[1] - group, None), slice(k.shape[1] - 1, None)


def taken(part: Part, *tensors: Tensor, keys: bool = False) -> list[Tensor]:
    return [x[part[0], part[2 if keys else 1]].detach().cpu() for x in tensors]


def first_head(part: Part, q: Tensor) -> int:
    return int(part[0] * q.shape[1] + part[1].start)


def _suits_flash(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, grouped: bool) -> bool:
    heads = q.shape[1] == k.shape[1] or (grouped and q.shape[1] % k.shape[1] == 0)
    widths = q.shape[3] == v.shape[3] <= 256 and all(x.stride(3) == 1 or q.shape[3] == 1 for x in (q, k, v))
    return mask is None and q.itemsize == 2 and heads and widths and not (causal and q.shape[2] != k.shape[2])


def _suits_efficient(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    in_rows = all(x.stride(-1) == 1 for x in (q, k, v, mask) if x is not None)
    widths = all(x.shape[3] * x.itemsize % 16 == 0 for x in (q, v))
    return q.shape[1] == k.shape[1] and in_rows and widths


def _bias(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, aten.scalar_tensor(-math.inf, dtype=q.dtype, device=mask.device))
    if any(step % 8 for step in mask.stride()[:-1]):
        mask = pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]
    return mask.expand(*q.shape[:3], k.shape[2])


@chooses("scaled_dot_product_attention")
def choose(
    card: Card,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch's own composite does the rest, and raises what there is to raise."""
    alike = (
        q.dim() == k.dim() == v.dim() == 4 and k.shape[:3] == v.shape[:3] and q.dtype == k.dtype == v.dtype
    )
    if not (alike and q.shape[::3] == k.shape[::3] and q.dtype in native.TYPES and q.itemsize < 8):
        return NotImplemented
    if not (q.numel() and k.numel() and v.numel()):
        raise Unfollowed("attention over nothing")
    for backend in torch_shim.attention_backends():
        if backend == SDPBackend.CUDNN_ATTENTION:
            raise Unfollowed("cuDNN's attention")
        if backend == SDPBackend.MATH:
            break
        if backend == SDPBackend.FLASH_ATTENTION and _suits_flash(q, k, v, mask, causal, enable_gqa):
            scale, width = 1 / math.sqrt(q.shape[3]) if scale is None else scale, q.shape[3]
            q, k, v = (pad(x, (0, -width % 8)) if width % 8 else x for x in (q, k, v))
            y = aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal, scale=scale)[0]
            return y[..., :width] if width % 8 else y
        if backend == SDPBackend.EFFICIENT_ATTENTION and _suits_efficient(q, k, v, mask):
            bias = None if mask is None else _bias(mask, q, k)
            learns = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
            return aten._scaled_dot_product_efficient_attention(
                q, k, v, bias, learns, dropout, causal, scale=scale
            )[0]
    return NotImplemented
