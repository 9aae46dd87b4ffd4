"""Gathers and scatters. The host works out and checks which row goes where, and one kernel moves them.

Rows that meet in one place are added in the order of their indices, so there are no atomics.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.backends.machine import View
from gpuwitness.runtime.backends.pinned_calls import (
    Here,
    apply,
    dense,
    empty,
    from_host,
    full,
    launch,
    number_type,
    to_host,
)
from gpuwitness.runtime.backends.plans import Unsupported, contiguous
from gpuwitness.runtime.operators.pinned.table import operator, operators

aten = torch.ops.aten
Numbers = NDArray[np.int64]


def _places(shape: Sequence[int], pick: Callable[[Tensor], Tensor]) -> Tensor:
    """Where each element that a stock operator picks lies in a contiguous tensor of this shape."""
    total: Any = 0 if shape else pick(torch.zeros((), dtype=torch.int64, device="cpu"))
    for d, step in enumerate(contiguous(tuple(shape))):
        offsets = torch.arange(shape[d], device="cpu") * step
        total = total + pick(offsets.view(-1, *[1] * (len(shape) - d - 1)).expand(shape))
    return total  # type: ignore[no-any-return]


def _move(
    source: Tensor, out: Tensor, width: int, sources: Numbers, targets: Numbers, *starts: Numbers
) -> Tensor:
    lists = [
        View(from_host(torch.from_numpy(np.ascontiguousarray(each))), (), ())
        for each in (sources, targets, *starts)
    ]
    rows = [View(x, (width,), (1,)) for x in (source, out)]
    shape, number = (len(targets), width), number_type(out.dtype)
    launch("move_rows", "", shape, [rows[0], *lists], rows[1:], number=number, elements=len(sources) * width)
    return out


def _take(x: Tensor, places: Tensor, row: Sequence[int] = ()) -> Tensor:
    sources = places.reshape(-1).numpy()
    out = empty([*places.shape, *row], x.dtype)
    return _move(dense(x), out, math.prod(row), sources, np.arange(len(sources)))


def _put(
    out: Tensor, places: Tensor, values: Any, add: bool, row: Sequence[int] = (), skip: int = -1
) -> Tensor:
    """Into a contiguous tensor. Unless they are added, the last of the rows that meet wins."""
    shape, targets = (*places.shape, *row), places.reshape(-1).numpy()
    whole = isinstance(values, Tensor) and values.shape == shape
    source = dense(values) if whole else full(shape, values, out.dtype)
    order = np.argsort(targets, kind="stable")
    order = order[targets[order] != skip]
    starts = np.flatnonzero(np.diff(targets[order], prepend=-1, append=-1))
    met = targets[order[starts[:-1]]]
    if add:
        return _move(source, out, math.prod(row), order, met, starts)
    return _move(source, out, math.prod(row), order[starts[1:] - 1], met)


def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, Sequence[int]]:
    on_host = [None if each is None else to_host(each) for each in indices]
    used = sum(each.dim() if each is not None and each.dtype is torch.bool else 1 for each in indices)
    return _places(x.shape[:used], lambda offsets: aten.index(offsets, on_host)), x.shape[used:]


def _selected(shape: Sequence[int], dim: int, index: Tensor) -> tuple[Tensor, Sequence[int]]:
    dim, on_host = dim % max(len(shape), 1), to_host(index).reshape(-1)
    return _places(shape[: dim + 1], lambda offsets: offsets.index_select(dim, on_host)), shape[dim + 1 :]


def _gathered(x: Tensor, dim: int, index: Tensor) -> Tensor:
    on_host = to_host(index)
    return _places(x.shape, lambda offsets: offsets.gather(dim, on_host))


def _start(x: Tensor, out: Tensor | None) -> Tensor:
    return x if out is x and x.is_contiguous() else apply("copy", x)


@operator("index_put", "_index_put_impl")
def _index_put(
    x: Tensor, indices: Any, values: Tensor, add: bool = False, *_: Any, out: Any = None
) -> Tensor:
    places, row = _indexed(x, indices)
    return _put(_start(x, out), places, from_host(values), add, row)


@operator("index_add")
def _index_add(
    x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: float = 1, out: Any = None
) -> Tensor:
    places, row = _selected(x.shape, dim, index)
    return _put(_start(x, out), places, values if alpha == 1 else apply("mul", values, alpha), True, row)


@operator("scatter")
def _scatter(
    x: Tensor, dim: int, index: Tensor, values: Any, reduce: str | None = None, out: Any = None
) -> Tensor:
    if reduce not in (None, "add"):
        raise Unsupported(f"scatter with reduce={reduce}")
    if isinstance(values, Tensor) and values.dim():
        values = values[tuple(map(slice, index.shape))]
    return _put(_start(x, out), _gathered(x, dim, index), values, reduce == "add")


def _mark(index: Tensor) -> object:
    return (
        id(Here.device),
        torch_shim.version(index),
        index.dtype,
        index.data_ptr(),
        index.shape,
        index.stride(),
    )


@operator("embedding", kind="exact")
def _embedding(table: Tensor, index: Tensor, *_: Any) -> Tensor:
    """Keeps its copy of the indices, since reading them again would wait for the whole backward pass."""
    on_host = to_host(index)
    if table.requires_grad and not index.is_cpu:
        vars(index.untyped_storage())["looked_up"] = _mark(index), on_host
    return _take(table, *_selected(table.shape, 0, on_host)).view(*index.shape, table.shape[1])


@operator("embedding_dense_backward")
def _embedding_backward(slope: Tensor, index: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    if by_frequency:
        raise Unsupported("an embedding with scale_grad_by_freq")
    out = full([count, slope.shape[-1]], 0, slope.dtype)
    mark, on_host = vars(index.untyped_storage()).pop("looked_up", (None, None))
    on_host = on_host if mark == _mark(index) else to_host(index)
    return _put(out, on_host.long(), slope, True, slope.shape[-1:], padding)


operators({"scatter_add": functools.partial(_scatter, reduce="add")})
operators(
    {
        "index.Tensor": lambda x, indices: _take(x, *_indexed(x, indices)),
        "index_select": lambda x, dim, index: _take(x, *_selected(x.shape, dim, index)),
        "gather": lambda x, dim, index, sparse_grad=False: _take(x, _gathered(x, dim, index)),
    },
    kind="exact",
)
