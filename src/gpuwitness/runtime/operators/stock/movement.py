"""Operators that only make or move numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.table import Unfollowed, exact, follows
from gpuwitness.runtime.stock.follow import follow

aten: Any = torch.ops.aten

exact("""
    empty empty_strided resize_ is_set_to fill_.Scalar zero_ eye
    tril_indices triu_indices _local_scalar_dense equal _assert_async
    flip tril triu index index_select take masked_select masked_scatter_ nonzero
    index_fill_.int_Scalar repeat_interleave.Tensor im2col searchsorted bucketize
""")


def converted(card: Card, x: Tensor, dtype: torch.dtype) -> Tensor:
    """As the card converts, which differs from a CPU in NaNs and in numbers out of range."""
    if x.dtype == dtype:
        return x
    made = torch.empty_like(x, dtype=dtype)
    follow(card, aten.copy_.default, (made, x), {})
    return made


@follows("cat")
def cat(card: Card, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(types := {x.dtype for x in parts}) > 1:
        dtype = functools.reduce(torch.promote_types, types)
        parts = [converted(card, x, dtype) for x in parts]
    return torch.cat(list(parts), dim)


@follows("cat.out")
def cat_into(card: Card, parts: Sequence[Tensor], dim: int = 0, *, out: Tensor) -> Tensor:
    parts = [converted(card, x, out.dtype) if torch.can_cast(x.dtype, out.dtype) else x for x in parts]
    return torch.cat(parts, dim, out=out)


@follows("fill_.Tensor")
def fill_(card: Card, x: Tensor, value: Tensor) -> Tensor:
    return x.fill_(
        value.item() if card.is_host(value) and not value.dim() else converted(card, value, x.dtype)
    )  # type: ignore[arg-type,unused-ignore]


@follows("index_fill_.int_Tensor")
def index_fill_(card: Card, x: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    return x.index_fill_(dim, index, value)


def bits_of(x: Tensor) -> Tensor:
    """Some of a CPU's kernels move bf16 through float32, which changes a NaN."""
    return x.view(torch.int16) if x.dtype == torch.bfloat16 else x


follows("_efficientzerotensor")(lambda card, size, **kind: aten.zeros(size, **kind))


@follows("gather")
def gather(card: Card, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    return bits_of(x).gather(dim, index).view(x.dtype)


@follows("scatter.value")
def scatter(card: Card, x: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    return bits_of(x).scatter(dim, index, bits_of(x.new_full((), value)).item()).view(x.dtype)


@follows("nonzero_static")
def nonzero_static(card: Card, x: Tensor, **how: Any) -> Tensor:
    return torch.nonzero_static(x, **how).T.contiguous().T


def _by_rows(op: Any) -> Callable[..., Tensor]:
    """A CPU keeps channels last where the card's kernel does not."""
    return lambda card, x, *rest: op(bits_of(x).contiguous(), *rest).contiguous().view(x.dtype)


def _through_float32(op: Any) -> Callable[..., Tensor]:
    def model(card: Card, x: Tensor, *rest: Any) -> Tensor:
        found = _by_rows(op)(card, x, *rest)
        narrow = x.is_floating_point() and x.itemsize == 2
        return converted(card, converted(card, found, torch.float32), x.dtype) if narrow else found

    return model


for _name in [f"reflection_pad{dims}d" for dims in (1, 2, 3)]:
    follows(_name)(_by_rows(getattr(aten, _name)))
for _name in [f"replication_pad{dims}d" for dims in (1, 2, 3)]:
    follows(_name)(_through_float32(getattr(aten, _name)))
follows("roll")(_by_rows(aten.roll))


@follows("pixel_shuffle")
def pixel_shuffle(card: Card, x: Tensor, factor: int) -> Tensor:
    return torch.pixel_shuffle(x, factor).contiguous()


@follows("pixel_unshuffle")
def pixel_unshuffle(card: Card, x: Tensor, factor: int) -> Tensor:
    return torch.pixel_unshuffle(x, factor).contiguous()


@follows("channel_shuffle")
def channel_shuffle(card: Card, x: Tensor, groups: int) -> Tensor:
    return torch.channel_shuffle(x, groups).contiguous()


def _without_lookalikes(op: Any) -> Callable[..., Any]:
    """Which of two equal numbers stays, and how NaNs are grouped, is up to the kernel."""

    def model(card: Card, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.is_floating_point() and (x.isnan() | ((x == 0) & x.signbit())).any():
            raise Unfollowed("unique among NaNs or negative zeros")
        return op(x, *args, **kwargs)

    return model


@follows("_unique2")
def unique(
    card: Card, x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, ...]:
    """The card sorts whether asked to or not."""
    found = _without_lookalikes(aten._unique2)(card, x.contiguous(), True, return_inverse, return_counts)
    return tuple(found)


follows("unique_consecutive")(_without_lookalikes(aten.unique_consecutive))


@follows("record_stream")
def record_stream(card: Card, x: Tensor, stream: object) -> None:
    """The virtual device does one thing at a time."""
