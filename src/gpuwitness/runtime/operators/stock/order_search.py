"""Finds from its outputs in which order a library adds a product's terms.

Random terms would hide the order in a narrow result. These cancel, so the result is what rounding left over.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock.orders import CUTS, ENDINGS, LONGEST_RUN, TREES, Order, ended, summed

ROWS, COLUMNS = 7, 9
"""The inputs repeat with these periods, so a few outputs stand for all."""
_OUTPUTS = 48
"""A wrong order gives one of them right less than half of the time."""
_MOST_SPLITS = 40


class Trial(NamedTuple):
    """A few rows and columns of a product, on the host."""

    a: Tensor
    bt: Tensor
    addend: Tensor | None
    result: Tensor


def cancelling(depth: int, seed: int) -> tuple[Tensor, Tensor]:
    """Rows of `a` and of `bt`, whose terms come in opposite pairs at random places."""
    random, half = np.random.RandomState(seed), depth // 2
    shape = ROWS + COLUMNS, depth - half
    # Thirteen bits make one number in four a tie for tf32.
    bits = np.where(random.rand(*shape) < 0.5, 12, 23)
    values = np.ldexp(np.floor(np.ldexp(1 + random.rand(*shape), bits)), random.randint(-5, 6, shape) - bits)
    values *= random.choice([-1, 1], shape)
    values[:, half:] *= 2.0**-8
    twins = values[:, :half] * np.repeat([-1, 1], [ROWS, COLUMNS])[:, None]
    # Unless they differ in their last bits, equal terms would be cut alike, and tf32's cut would not show.
    twins *= 1 + 2.0**-12 * random.randint(-1, 2, twins.shape) * (random.rand(*twins.shape) < 4 / depth)
    mixed = torch.from_numpy(np.hstack([values, twins])[:, random.permutation(depth)].astype(np.float32))
    return mixed[:ROWS], mixed[ROWS:]


def tied(depth: int, seed: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """One term lies midway between two results, and the rest are so small that their order decides."""
    random, unit = np.random.RandomState(seed), torch.finfo(dtype).eps
    values = random.standard_normal((ROWS + COLUMNS, depth)) * 2.0**-7 / depth**0.25
    values[:, random.randint(depth)] = [
        *[48] * ROWS,
        *32 * (1 + unit * (2 * random.randint(16, size=COLUMNS) + 1)),
    ]
    mixed = torch.from_numpy(values.astype(np.float32))
    return mixed[:ROWS], mixed[ROWS:]


def patterns(rows: int, columns: int, depth: int, dtype: torch.dtype) -> Iterator[tuple[Tensor, ...]]:
    """Rows of `a` and of `bt`, and a row of addends as large as the results."""
    for seed in range(-(-_OUTPUTS // (min(rows, ROWS) * min(columns, COLUMNS)))):
        normal = np.random.RandomState(seed).standard_normal((ROWS + COLUMNS, depth + 1))
        plain = torch.from_numpy(normal.astype(np.float32))
        addends = plain[ROWS:, :1].T
        yield *cancelling(depth, seed), addends * 2.0**-10
        yield *tied(depth, seed, dtype), addends * 2.0**-14
        yield plain[:ROWS, 1:], plain[ROWS:, 1:], addends * depth**0.5


def _splits(depth: int) -> list[int]:
    counts = range(2, _MOST_SPLITS)
    lengths = (-(-depth // (count * grain)) * grain for grain in (64, 32, 16, 8, 4, 1) for count in counts)
    return [length for length in dict.fromkeys(lengths) if 8 <= length < depth]


def candidates(depth: int, dtype: torch.dtype, tf32: bool) -> Iterator[Order]:
    """The likely ones first."""
    units = ["mma16", "mma8"] if dtype != torch.float32 else ["mma8", "mma4"] * tf32
    cuts = CUTS if dtype == torch.float32 else CUTS[:1]
    chains = [Order(unit, tile, cut=cut) for tile in (0, 32, 64, 128, 16) for unit in units for cut in cuts]
    yield from chains
    yield from (Order("fma", tile) for tile in (0, 8, 16))
    ways = [
        Order("fma", ways=ways, run=run, tree=tree)
        for run, ways, tree in itertools.product((1, 2, 4, 8, 16, 32), (2, 4, 8, 16, 32, 64, 128, 256), TREES)
        if ways * run < 2 * depth
    ]
    yield from ways
    # Or each thread takes one stretch of the row.
    for count, tree in itertools.product((2, 4, 8, 16, 32, 64, 128), TREES):
        if count < depth <= count * LONGEST_RUN:
            yield Order("fma", ways=count, run=-(-depth // count), tree=tree)
    for split in _splits(depth):
        yield from (order._replace(split=split) for order in (Order("fma"), *chains[: 2 * len(cuts)]))


def _gives(order: Order, sums: Tensor, trial: Trial, alpha: float, beta: float) -> bool:
    found = ended(order, sums.clone(), trial.a.dtype, trial.addend, alpha, beta)
    return torch.equal(found.view(torch.uint8), trial.result.view(torch.uint8))


def fitting(
    profile: str, orders: Iterable[Order], trials: Sequence[Trial], sample: Trial, *factors: float
) -> Order | None:
    """The first that, with some ending, gives every bit of the trials and of the sample."""
    whole: Any = [None if each[0] is None else torch.cat(each) for each in zip(*trials, strict=True)]
    for order in orders:
        sums = summed(profile, order, *whole[:2])
        for ending in ENDINGS[: 1 if sample.addend is None else None]:
            found = order._replace(ending=ending)
            if _gives(found, sums, Trial(*whole), *factors) and _gives(
                found, summed(profile, order, sample.a, sample.bt), sample, *factors
            ):
                return found
    return None
