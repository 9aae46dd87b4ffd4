"""Evenly spaced numbers. The CPU's own kernel sizes the result and checks the arguments."""

from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import formulas as f
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.elementwise import Each, compute, convert, working_type
from gpuwitness.runtime.operators.stock.formulas import Value, fma, own, own_fma, where
from gpuwitness.runtime.operators.stock.table import follows

aten: Any = torch.ops.aten


def _stepped(card: Card, start: float, step: float, out: Tensor) -> Tensor:
    places = torch.arange(out.numel()).view(out.shape)
    if not out.is_floating_point():
        return out.copy_(places * int(step) + int(start))
    each = Each(lambda i, start, step: fma(step, i, start), [places], [start, step], working_type(out.dtype))
    each.into = [out]
    return compute(card, each)


@follows("arange.start_out")
def arange(card: Card, start: float, end: float, step: float = 1, *, out: Tensor) -> Tensor:
    return _stepped(card, start, step, aten.arange.start_out(start, end, step, out=out))


@follows("range.out")
def closed_range(card: Card, start: float, end: float, step: float = 1, *, out: Tensor) -> Tensor:
    return _stepped(card, start, step, aten.range.out(start, end, step, out=out))


def _spaced(card: Card, start: float, end: float, base: float | None, out: Tensor) -> Tensor:
    """The first half counts up from the start, and the second down from the end."""
    count, whole, powers = out.numel(), not out.is_floating_point(), base is not None

    dtype, places = torch.float32 if whole else out.dtype, torch.arange(count)
    rising = places < count // 2
    steps = places.where(rising, count - 1 - places)
    if whole:
        start, end = int(start), int(end)

    def number(rising: Value, i: Value, start: Value, end: Value, gaps: Value, base: Value) -> Value:
        start, end = own(start), own(end)
        step = own(own(end - start) / own(gaps))
        x = where(rising, own_fma(step, i, start), own_fma(-step, i, end))
        return f.power(own(base), x) if powers else x

    found = compute(card, Each(number, [rising, steps], [start, end, count - 1, base or 0], dtype))
    return convert(card, out, found.view(out.shape))


@follows("linspace.out")
def linspace(card: Card, start: float, end: float, count: int, *, out: Tensor) -> Tensor:
    aten.linspace.out(start, end, count, out=out)
    return _spaced(card, start, end, None, out) if count > 1 else out


@follows("logspace.out")
def logspace(card: Card, start: float, end: float, count: int, base: float = 10, *, out: Tensor) -> Tensor:
    aten.logspace.out(start, end, count, base, out=out)
    return _spaced(card, start, end, base, out) if count > 1 else out
