"""cuDNN's convolutions, where they are products in disguise. Only outputs tell in which order.

The terms of an output run over groups of channels, then the filter's places, then the channels of a group.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, unfold

from gpuwitness.core import limits
from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.operators.stock.card import Card, like
from gpuwitness.runtime.operators.stock.folds import narrowed, require_narrow
from gpuwitness.runtime.operators.stock.orders import CUTS, Order, order_for, summed
from gpuwitness.runtime.operators.stock.table import Unfollowed, follows
from gpuwitness.runtime.stock.follow import follow, same_bits
from gpuwitness.runtime.stock.interception import mapped

aten: Any = torch.ops.aten
WAYS = FORWARD, INPUT, WEIGHT = "conv", "conv-input", "conv-weight"
_SAMPLED = 4
"""Channels of a result that a CPU redoes."""


class Conv(NamedTuple):
    x: Tensor
    weight: Tensor
    dy: Tensor
    stride: Sequence[int]
    padding: Sequence[int]

    def call(self, way: str) -> str:
        kind = (
            "tf32"
            if self.x.dtype == torch.float32 and torch_shim.allows_tf32("conv")
            else str(self.x.dtype)[6:]
        )
        sizes = (
            ",".join(map(str, each)) for each in (self.x.shape, self.weight.shape, self.stride, self.padding)
        )
        return " ".join([way, kind, *sizes]) + " last" * (self.layout == torch.channels_last)

    def told(self, way: str) -> str:
        part = {FORWARD: "", INPUT: "the input's gradient in ", WEIGHT: "the weight's gradient in "}[way]
        return f"{part}the convolution of {[*self.x.shape]} with weights of {[*self.weight.shape]}"

    @property
    def layout(self) -> torch.memory_format:
        return torch_shim.shared_layout(self.x, self.weight)

    def factors(self, way: str) -> tuple[Tensor, Tensor]:
        """(places, channels, taps) and (outputs, channels, taps). For a weight, images are the channels."""
        taps = self.weight.shape[2:]
        if way == INPUT:
            reach = [n + 2 * p + t - 1 for n, p, t in zip(self.x.shape[2:], self.padding, taps, strict=True)]
            spread = self.dy.new_zeros(*self.dy.shape[:2], *reach)
            (top, left), (down, across), (height, width) = (
                (t - 1 for t in taps),
                self.stride,
                self.dy.shape[2:],
            )
            spread[..., top::down, left::across][..., :height, :width] = self.dy
            patches = unfold(pad(spread, [-p for p in self.padding[::-1] for _ in "ab"]), taps)
            return _by_places(patches, taps.numel()).flip(2), self.weight.transpose(0, 1).flatten(2)
        patches = unfold(self.x, taps, padding=tuple(self.padding), stride=tuple(self.stride))
        if way == FORWARD:
            return _by_places(patches, taps.numel()), self.weight.flatten(2)
        return patches.transpose(0, 1), self.dy.transpose(0, 1).flatten(2)

    def on_card(self, way: str) -> Tensor:
        how = self.stride, self.padding, [1, 1], False, [0, 0], 1
        wanted = [way == INPUT, way == WEIGHT, False]
        found: Tensor = (
            aten.convolution(self.x, self.weight, None, *how)
            if way == FORWARD
            else aten.convolution_backward(self.dy, self.x, self.weight, None, *how, wanted)[way == WEIGHT]
        )
        return found


def _by_places(patches: Tensor, taps: int) -> Tensor:
    return torch.unflatten(patches.mT.flatten(0, 1), 1, (-1, taps))


def _sums(card: Card, group: int, order: Order, *factors: Tensor) -> Tensor:
    group = min(group, factors[0].shape[1])
    a, bt = (pad(x, (0, 0, 0, -x.shape[1] % group)).unflatten(1, (-1, group)).mT.flatten(1) for x in factors)
    return narrowed(summed(card.profile, order, a[None], bt[None])[0], a.dtype)


def _computed(card: Card, conv: Conv, way: str) -> Tensor:
    if not (found := re.fullmatch(r"group([1-9]\d{0,5}) (.*)", card.orders.get(conv.call(way), ""))):
        raise Unfollowed(conv.told(way), needs_order=True)
    card.multiply_adds += conv.dy.numel() * conv.weight[0].numel()
    a, bt = conv.factors(way)
    order = order_for(found[2], a.dtype, a[0].numel(), torch_shim.allows_tf32("conv"))
    sums = _sums(card, int(found[1]), order, a, bt)
    shape = {FORWARD: conv.dy, INPUT: conv.x, WEIGHT: conv.weight}[way].shape
    whole = sums.T.reshape(shape) if way == WEIGHT else sums.view(shape[0], *shape[2:], -1).movedim(3, 1)
    return torch.empty(shape, dtype=sums.dtype, memory_format=conv.layout).copy_(whole)


def _sample(conv: Conv, way: str, result: Tensor) -> tuple[Tensor, ...]:
    """The first channels of the last image's outputs, or of the weights, with their factors."""
    if way == WEIGHT:
        part = conv._replace(x=conv.x[:, :_SAMPLED], dy=conv.dy[:, :_SAMPLED])
        wanted = result[:_SAMPLED, :_SAMPLED].flatten(1).T
    else:
        weight = conv.weight[:_SAMPLED] if way == FORWARD else conv.weight[:, :_SAMPLED]
        part, wanted = Conv(conv.x[-1:], weight, conv.dy[-1:], *conv[3:]), result[-1, :_SAMPLED].flatten(1).T
    return *Conv(*mapped(lambda x: x.detach().cpu(), part)).factors(way), wanted.cpu()


def _repeated(x: Tensor, shape: Sequence[int], periods: Sequence[int]) -> Tensor:
    for axis, period in enumerate(periods):
        x = x.index_select(axis, torch.arange(shape[axis], device=x.device) % (period or shape[axis]))
    return x


def _trial(conv: Conv, way: str) -> tuple[Tensor, ...] | None:
    """Its images and channels repeat, so a sample stands for all. None if its outputs do not repeat too.

    In a narrow type the second half of the terms cancels the first, so that rounding shows.
    """
    generator, given = torch.Generator().manual_seed(0), (conv.x, conv.weight, conv.dy)
    x, weight, dy = (like(x) if all(x.stride()) else x.new_empty(x.shape) for x in given)
    factors = {
        FORWARD: [(x, (1, 0)), (weight, (_SAMPLED, 0))],
        INPUT: [(dy, (1, 0)), (weight, (0, _SAMPLED))],
        WEIGHT: [(x, (0, _SAMPLED)), (dy, (0, _SAMPLED))],
    }
    for sign, (factor, periods) in zip((1, -1), factors[way], strict=True):
        shape = [period or size for period, size in zip((*periods, 0, 0), factor.shape, strict=True)]
        numbers = torch.empty(shape, dtype=torch.float32, device="cpu").normal_(generator=generator)
        if factor.itemsize == 4:
            numbers.view(torch.int32).bitwise_and_(~0xFFF)  # Half of these are ties for tf32.
        else:
            terms = numbers.pow_(3).transpose(0, periods.index(0))
            terms[len(terms) // 2 :][: len(terms) // 2] = sign * terms[: len(terms) // 2]
        factor.copy_(_repeated(numbers.to(factor.device), factor.shape, periods))
    twin = Conv(x, weight, dy, *conv[3:])
    result = twin.on_card(way)
    repeated = _repeated(result, result.shape, (_SAMPLED if way == WEIGHT else 1, _SAMPLED))
    return _sample(twin, way, result) if same_bits(repeated, result, layouts=False) else None


def _candidates(a: Tensor, way: str) -> Iterator[tuple[int, Order]]:
    channels, depth, wide = a.shape[1], a[0].numel(), a.dtype == torch.float32
    groups = (
        [1] if way == WEIGHT else list(dict.fromkeys(min(n, channels) for n in (64, 32, channels, 16, 8, 1)))
    )
    units = [Order("mma8", cut=cut) for cut in CUTS] if wide else [Order("mma16"), Order("mma8")]
    splits = dict.fromkeys(-(-depth // (count * 32)) * 32 for count in range(2, 17))
    for split, group, unit in itertools.product((0, *splits), groups, (*units, Order("fma"))):
        yield group, unit._replace(split=split)


def _find(card: Card, conv: Conv, way: str, result: Tensor) -> bool:
    if len(card.orders) >= limits.RECEIPT_ORDERS or (trial := _trial(conv, way)) is None:
        return False
    # A few places rule most orders out.
    few = slice(None, None, len(trial[0]) // (8 * _SAMPLED) + 1)
    samples = (trial[0][few], trial[1], trial[2][few]), trial, _sample(conv, way, result)
    for group, order in _candidates(trial[0], way):
        if all(
            same_bits(_sums(card, group, order, a, bt), wanted, layouts=False) for a, bt, wanted in samples
        ):
            return card.orders.setdefault(conv.call(way), f"group{group} {order}") == f"group{group} {order}"
    return False


def _conv(x: Tensor, weight: Tensor, dy: Tensor | None, *how: Any) -> Conv:
    stride, padding, dilation, transposed, _, groups = how
    require_narrow("a convolution", x)
    if x.dim() != 4 or transposed or groups != 1 or set(dilation) != {1} or not x.numel():
        raise Unfollowed("a convolution that is not plain and of two dimensions")
    if not torch.backends.cudnn.enabled or torch.backends.cudnn.benchmark:
        raise Unfollowed("a convolution without cuDNN, or one that cuDNN chooses by timing")
    if dy is None:
        dy = x.new_empty(()).expand(aten.convolution(x.to("meta"), weight.to("meta"), None, *how).shape)
    return Conv(x, weight, dy, (list(stride) * 2)[:2], (list(padding) * 2)[:2])


def _found(card: Card, conv: Conv, results: dict[str, Tensor | None]) -> bool:
    if lost := [way for way, y in results.items() if y is not None and not _find(card, conv, way, y)]:
        raise Unfollowed(f"the convolution {conv.call(lost[0])}, whose order was not found")
    return True


def _confirm(card: Card, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *how: Any) -> bool:
    bare = y if bias is None else aten.convolution(x, weight, None, *how)
    added = bias is None or same_bits(bare + bias.view(-1, 1, 1), y)
    return _found(card, _conv(x, weight, None, *how), {FORWARD: bare}) and added


@follows("convolution", _confirm)
def forward(card: Card, x: Tensor, weight: Tensor, bias: Tensor | None, *how: Any) -> Any:
    y = _computed(card, _conv(x, weight, None, *how), FORWARD)
    return y if bias is None else follow(card, aten.add_.Tensor, (y, bias.view(-1, 1, 1)), {})


def _bias_slope(card: Card, conv: Conv) -> Any:
    dy = conv.dy.cpu().contiguous(memory_format=conv.layout)
    return follow(card, aten.sum.dim_IntList, (dy, [0, 2, 3]), {})


def _confirm_backward(
    card: Card, result: Any, dy: Tensor, x: Tensor, weight: Tensor, _: Any, *how: Any
) -> bool:
    conv, (dx, dw, db) = _conv(x, weight, dy, *how[:-1]), result
    wanted = {INPUT: dx if how[-1][0] else None, WEIGHT: dw if how[-1][1] else None}
    return _found(card, conv, wanted) and (not how[-1][2] or same_bits(_bias_slope(card, conv), db))


@follows("convolution_backward", _confirm_backward)
def backward(card: Card, dy: Tensor, x: Tensor, weight: Tensor, _: Any, *how: Any) -> tuple[Any, ...]:
    conv, wanted = _conv(x, weight, dy, *how[:-1]), how[-1]
    slopes = (
        _computed(card, conv, way) if is_wanted else None
        for way, is_wanted in zip(WAYS[1:], wanted, strict=False)
    )
    return *slopes, _bias_slope(card, conv) if wanted[2] else None
