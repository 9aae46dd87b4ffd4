"""Finds how a library's call strings blocks together, and confirms that on fresh inputs."""

import itertools
from typing import get_args

import numpy as np

from gpuwitness.arithmetic import matmul
from gpuwitness.arithmetic.designs import Design
from gpuwitness.arithmetic.profile_file import Bias, Call, Order, Rounding
from gpuwitness.features.probe.black_box import Floats, Inquiry, Job, NotRecovered, differing
from gpuwitness.features.probe.draws import TILE, Draws

_FILTER_POSITIONS = 9
_LEAST_STEP = 16
_BIG = 2.0**14


def follow(job: Job, design: Design, order: Order) -> Floats:
    """The job's outputs on a card that adds in this way."""
    a, bt, k = job.a, job.bt, job.call.k
    if order.input_rounding:
        a, bt = (rounded(each, 10, order.input_rounding) for each in (a, bt))
    if order.channel_group:
        places = np.arange(k).reshape(-1, order.channel_group, _FILTER_POSITIONS).mT.flatten()
        a, bt = a[..., places], bt[..., places]
    bias = None if job.bias is None else job.bias[:, None]

    def chain(start: int) -> Floats:
        part = slice(start, start + (order.slice or k))
        c = bias if order.bias == "first" and start == 0 else None
        return matmul(a[..., part], bt[..., part].mT, design, job.call.format, c, threads=1)

    total = chain(0)
    for start in range(0, k, order.slice or k)[1:]:
        total += chain(start)
    if bias is None:
        return total
    if order.bias == "after-rounding":
        total = rounded(total, 7)
    return rounded(total if order.bias == "first" else total + bias, 7)


def rounded(values: Floats, mantissa_bits: int, how: Rounding = "nearest-even") -> Floats:
    """To bf16 or tf32, which have float32's exponents."""
    bits, spare = values.view(np.uint32), 23 - mantissa_bits
    if how == "nearest-even":
        bits = bits + ((1 << spare - 1) - 1) + (bits >> spare & 1)
    elif how == "nearest-away":
        bits = bits + (1 << spare - 1)
    return (bits >> spare << spare).view(np.float32)


def read_order(call: Call, design: Design, seed: bytes) -> Inquiry[tuple[Order, int]]:
    """The order, and the number of outputs that confirm it."""
    draws = Draws(seed, call)
    trial = draws.for_order()
    if call.engine == "convolution":
        (outputs,) = yield [trial]
        slice_length = None
    else:
        step = -(-_LEAST_STEP // design.length) * design.length
        outputs, rungs = yield [trial, _ladder(call, step)]
        slice_length = _slice_length(rungs.flatten()[: -(-call.k // step)], step)

    misses = {
        order: int(differing(follow(trial, design, order), outputs).sum())
        for order in _candidates(call, slice_length)
    }
    order = min(misses, key=misses.__getitem__)
    if misses[order]:
        raise NotRecovered(_missed(order, misses[order], outputs.size))
    if list(misses.values()).count(0) > 1:
        raise NotRecovered("more than one order gives its outputs")
    return order, (yield from confirm(call, design, order, draws))


def confirm(call: Call, design: Design, order: Order, draws: Draws) -> Inquiry[int]:
    """Holds a finished hypothesis to inputs that had no part in choosing it."""
    jobs = [draws.for_order(), *([draws.for_design()] if call.engine == "chain" else [])]
    answers = yield jobs
    misses = [differing(follow(job, design, order), each) for job, each in zip(jobs, answers, strict=True)]
    count = sum(each.size for each in misses)
    if wrong := sum(int(each.sum()) for each in misses):
        raise NotRecovered(_missed(order, wrong, count))
    return count


def _ladder(call: Call, step: int) -> Job:
    """Output number t is a big term at the start of K, plus 3/4 of its last place at `t * step`.

    A chain cuts the small term off, while float32 addition of two chains' sums rounds it up.
    """
    rows, columns = min(TILE, call.m), min(TILE, call.n)
    places = np.arange(step, call.k, step)
    batch = len(places) // (rows * columns) + 1
    item, row, column = np.unravel_index(places // step, (batch, rows, columns))
    a, bt = (np.zeros((batch, count, call.k), np.float32) for count in (rows, columns))
    a[..., 0] = bt[..., 0] = 2.0**7
    a[item, row, places], bt[item, column, places] = 1.5 * 2.0**-5, 2.0**-5
    if call.engine != "linear":
        return Job(call, a, bt)
    # This puts the sum on a tie between two bf16 results, which float32's last place then decides.
    a[..., 1] = bt[..., 1] = 2.0**3
    return Job(call, a, bt, np.zeros((batch, columns), np.float32))


def _slice_length(rungs: Floats, step: int) -> int | None:
    apart = rungs != _BIG
    if not apart.any():
        return None
    first = int(apart.argmax())
    if not first or not apart[first:].all():
        raise NotRecovered("its first chain is not one stretch of K, or not the same one for every output")
    return first * step


def _candidates(call: Call, slice_length: int | None) -> list[Order]:
    channels = call.k // _FILTER_POSITIONS
    groups = [group for group in range(1, channels + 1) if channels % group == 0]
    return [
        Order(slice=slice_length, bias=bias, channel_group=group, input_rounding=rounding)
        for bias, group, rounding in itertools.product(
            get_args(Bias) if call.engine == "linear" else [None],
            groups if call.engine == "convolution" else [None],
            get_args(Rounding) if call.format == "tf32" else [None],
        )
    ]


def most_products(call: Call) -> int:
    """The multiply-adds that `read_order` emulates, at most."""
    batches = 2 * len(_candidates(call, None)) + 7
    return batches * min(TILE, call.m) * min(TILE, call.n) * call.k


def describe(order: Order) -> str:
    bias = {
        "first": "starting from the bias",
        "last": "bias added in float32",
        "after-rounding": "bias added to the rounded sum",
    }
    parts = [
        f"slices of {order.slice} added in float32" if order.slice else "one chain",
        order.bias and bias[order.bias],
        order.channel_group and f"channels in groups of {order.channel_group}",
        order.input_rounding and f"inputs rounded {order.input_rounding}",
    ]
    return ", ".join(part for part in parts if part)


def _missed(order: Order, wrong: int, count: int) -> str:
    return f"the closest model ({describe(order)}) misses {wrong} of {count} outputs"
