"""Writes and sums at given places. Under deterministic algorithms, the card sorts the places first."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import native
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.table import Unfollowed, follows
from gpuwitness.runtime.stock.follow import follow

aten: Any = torch.ops.aten
Indices = Sequence[Tensor | None]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_WARP = 32
_MOST_UNSORTED = 3072


class Way(enum.IntEnum):
    """How the rows that go to one place are added. As in native/stock/scatters.cpp."""

    ONE_BY_ONE = 0
    SUM_FIRST = 1
    ACROSS_A_WARP = 2
    BY_CHUNKS = 3
    BY_TENS = 4
    BY_TENS_AVERAGED = 5


def _runs(places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each place once, where its run ends in the sorted order, and that order."""
    in_order, origins = places.flatten().long().sort(stable=True)
    targets, counts = in_order.unique_consecutive(return_counts=True)
    return targets, counts.cumsum(0), origins


def add_rows(table: Tensor, places: Tensor, rows: Tensor, way: Way) -> None:
    """`table` is (outer, height, width) and `rows` is (outer, places, width). Both are contiguous."""
    if table.dtype not in _FLOATS:
        raise Unfollowed(f"a scattered sum in {table.dtype}")
    if rows.numel() and not native.is_idle():
        targets, ends, origins = _runs(places)
        if targets[0] < 0 or targets[-1] >= table.shape[1]:
            raise IndexError("index out of range")
        sizes = *table.shape[:2], *rows.shape[1:]
        native.call("add_rows", table.dtype, table, rows, *sizes, targets, ends, len(ends), origins, way)


@follows("embedding_dense_backward")
def embedding_backward(
    card: Card, gradient: Tensor, indices: Tensor, height: int, padding: int, by_frequency: bool
) -> Tensor:
    count, width = indices.numel(), gradient.shape[-1]
    way = Way.BY_CHUNKS if count <= _MOST_UNSORTED else Way.BY_TENS
    table = gradient.new_zeros(height, width)
    rows = gradient.contiguous().view(1, count, width)
    add_rows(table[None], indices, rows, Way.BY_TENS_AVERAGED if by_frequency else way)
    if 0 <= padding < height:
        table[padding] = 0
    return table


def _by_dimension(x: Tensor, indices: Indices) -> dict[int, Tensor]:
    """The indices as whole numbers, by the dimension that each is for."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            if index.shape != x.shape[len(found) : len(found) + index.dim()]:
                raise IndexError(f"The shape of the mask {index.shape} does not match the tensor's {x.shape}")
            found += index.nonzero().unbind(1)
        elif index is not None and index.dtype not in (torch.int64, torch.int32):
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        else:
            found.append(index)
    if len(found) > x.dim():
        raise IndexError(f"too many indices for tensor of dimension {x.dim()} (got {len(found)})")
    return {dim: index.long() for dim, index in enumerate(found) if index is not None}


def _put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    if native.is_idle():
        return x
    if values.dtype != x.dtype or not (given := _by_dimension(x, indices)):
        raise Unfollowed("index_put with no index, or with values of another type")
    first, count = min(given), len(given)
    if max(given) - first >= count:
        first = 0
    turned = x.movedim(list(given), list(range(first, first + count)))
    before, indexed, after = turned.shape[:first], turned.shape[first:][:count], turned.shape[first + count :]
    places = torch.zeros((), dtype=torch.int64)
    for index, size in zip(torch.broadcast_tensors(*given.values()), indexed, strict=True):
        if ((index < -size) | (index >= size)).any():
            raise IndexError(f"an index is out of bounds for a dimension of size {size}")
        places = places * size + index % max(size, 1)
    outer, width = math.prod(before), math.prod(after)
    rows = values.expand(*before, *places.shape, *after).contiguous().view(outer, places.numel(), width)
    table = turned.contiguous().view(outer, math.prod(indexed), width)
    if not accumulate:
        targets, ends, origins = _runs(places)
        table[:, targets] = _passed_through(rows[:, origins[ends - 1]])
    elif x.is_floating_point() or x.is_complex():
        way = Way.ACROSS_A_WARP if width == 1 else Way.SUM_FIRST if width <= _WARP else Way.ONE_BY_ONE
        add_rows(table, places, rows, way)
    else:
        table.index_add_(1, places.flatten(), rows)
    if not turned.is_contiguous():
        turned.copy_(table.view(turned.shape))
    return x


def _passed_through(rows: Tensor) -> Tensor:
    """The kernel widens a short float and rounds it again, which leaves only one kind of NaN."""
    if rows.is_floating_point() and rows.itemsize == 2:
        rows.view(torch.int16).masked_fill_(rows.isnan(), 0x7FFF)
    return rows


@follows("_index_put_impl_")
def index_put_(
    card: Card, x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    given = [index for index in indices if index is not None]
    is_mask = len(given) == 1 and given[0].dtype in (torch.bool, torch.uint8) and not card.is_host(given[0])
    if is_mask and not accumulate and values.numel() == 1:
        if card.is_host(values):  # PyTorch fills instead.
            return x.index_put_(tuple(indices), values)  # type: ignore[arg-type,unused-ignore]
        if values.isnan().any() and not native.is_idle():
            raise Unfollowed("putting one NaN through a mask")
    return _put(x, indices, values, accumulate)


def _in_both_forms(name: str) -> Callable[[Callable[..., Any]], None]:
    """The function changes its first tensor. PyTorch's CPU kernel checks the arguments."""
    packet, _, overload = name.partition(".")
    checked = getattr(getattr(aten, packet), overload)

    def add(change: Callable[..., Any]) -> None:
        def model(in_place: bool, card: Card, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            out = x if in_place else x.clone(memory_format=torch.contiguous_format)
            if not native.is_idle():
                checked(x, *args, **kwargs)
                dim, index, source, *rest = args
                if index.numel():
                    whole, index, source = torch.atleast_1d(out, index, source)
                    change(card, whole, dim % whole.dim(), index, source, *rest, **kwargs)
            return out

        follows(name)(functools.partial(model, False))
        follows(f"{packet}_.{overload}")(functools.partial(model, True))

    return add


@_in_both_forms("index_add.default")
def index_add(card: Card, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> None:
    scaled = source if alpha == 1 else follow(card, aten.mul.Tensor, (source, alpha), {})
    _put(x, [*[None] * dim, index], scaled, True)


@_in_both_forms("index_copy.default")
def index_copy(card: Card, x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    _put(x, [*[None] * dim, index], source, False)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> None:
    source, others = source.as_strided(index.shape, source.stride()), set(range(x.dim())) - {dim}
    indices: Indices
    if not any(index.stride(other) for other in others):
        indices = [*[None] * dim, index.as_strided([index.shape[dim]], [index.stride(dim)])]
    else:
        grid = torch.meshgrid(*map(torch.arange, index.shape), indexing="ij")
        indices = [*grid[:dim], index, *grid[dim + 1 :]]
    _put(x, indices, source, accumulate)


_in_both_forms("scatter.src")(lambda card, *given: _scatter(*given, False))  # type: ignore[call-arg,unused-ignore]
_in_both_forms("scatter_add.default")(lambda card, *given: _scatter(*given, True))  # type: ignore[call-arg,unused-ignore]


@_in_both_forms("scatter_reduce.two")
def scatter_reduce(
    card: Card, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> None:
    if reduce in ("sum", "mean"):
        _scatter(x if include_self else x.scatter_(dim, index, 0), dim, index, source, True)
    elif x.is_floating_point() and (reduce == "prod" or _has_lookalikes(x) or _has_lookalikes(source)):
        raise Unfollowed(f"a scattered {reduce} whose result depends on a race")
    else:
        x.scatter_reduce_(dim, index, source, reduce, include_self=include_self)
    if reduce == "mean":
        counts = torch.full_like(x, include_self)
        _scatter(counts, dim, index, torch.ones_like(source), True)
        counts.masked_fill_(counts == 0, 1)
        if x.is_floating_point():
            follow(card, aten.div_.Tensor, (x, counts), {})
        else:
            x.div_(counts, rounding_mode="floor")


def _has_lookalikes(x: Tensor) -> bool:
    return bool((x.isnan() | ((x == 0) & x.signbit())).any())
