"""Reads a format's design off sums of a few powers of two, in three round trips.

All rests on one trait of the model: a sum is cut toward zero, so `big - small` comes out under `big` just
when `small` outlives its alignment to the block's top exponent, however few bits the result keeps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpuwitness.arithmetic import matmul
from gpuwitness.arithmetic.designs import NO_FLOOR, Design, layout
from gpuwitness.arithmetic.profile_file import Call, Parameters
from gpuwitness.features.probe.black_box import Floats, Inquiry, Job, NotRecovered, differing

_TOP = 16  # The largest exponent that a product has in every format.
_BIG = math.ldexp(1, _TOP)
_LEAST_RESULT = -149
# The most that a Design holds.
_LONGEST, _DEEPEST = 64, 40
_TILE = 8


class Term(NamedTuple):
    """The product `x * y * 2^exponent` at place `k`."""

    k: int
    exponent: int
    x: float = 1
    y: float = 1


class Sums:
    """Unrelated sums, as the diagonals of a batch of small products."""

    def __init__(self, call: Call, sums: Sequence[Sequence[Term]]) -> None:
        self._count = len(sums)
        a, bt = np.zeros((2, -(-len(sums) // _TILE) * _TILE, call.k), np.float32)
        for row, terms in enumerate(sums):
            for k, exponent, x, y in terms:
                # In halves, neither factor is subnormal until both must be.
                a[row, k], bt[row, k] = math.ldexp(x, exponent - exponent // 2), math.ldexp(y, exponent // 2)
        self.job = Job(call, a.reshape(-1, _TILE, call.k), bt.reshape(-1, _TILE, call.k))

    def read(self, outputs: Floats) -> Floats:
        return outputs.diagonal(axis1=1, axis2=2).flatten()[: self._count]

    def predict(self, design: Design) -> Floats:
        """For sums whose terms all lie in the last two blocks."""
        a, bt = (each[..., -2 * design.length :] for each in (self.job.a, self.job.bt))
        return self.read(matmul(a, bt.mT, design, self.job.call.format, threads=1))


def whole_blocks(call: Call, length: int) -> Call:
    return replace(call, k=-(-call.k // length) * length)


def read_design(call: Call) -> Inquiry[Parameters]:
    """A hypothesis, which fresh inputs have yet to confirm."""
    fields = layout(call.format)
    least_product = 2 * (fields.least_exponent - fields.mantissa_bits)
    depths = range(1, min(_DEEPEST + 1, _TOP - least_product) + 1)
    ladder = Sums(call, [[Term(0, _TOP), Term(1, _TOP - depth, -1)] for depth in depths])
    signed = [
        Sums(call, [[Term(0, _TOP, sign), Term(1, _TOP - depth, 1.5 * sign)] for depth in depths[:-1]])
        for sign in (1, -1)
    ]
    rungs, up, down = yield [ladder.job, signed[0].job, signed[1].job]
    _require_cutting(signed[0].read(up), signed[1].read(down), depths[:-1])
    fraction_bits = _fraction_bits(ladder.read(rungs))

    # Once the big terms have cancelled, a term too small for their block counts only if it opens the next.
    places = range(2, _LONGEST + 2)
    small = _TOP - fraction_bits - 1
    edges = Sums(call, [[Term(0, _TOP), Term(k - 1, _TOP, -1), Term(k, small)] for k in places])
    (outputs,) = yield [edges.job]
    length = _length(places, edges.read(outputs))

    # A later block would align these sums again and hide their last bits, so they end the chain.
    call = whole_blocks(call, length)
    last = call.k - 1
    heap = [Term(k, _TOP, 1.75, 1.75) for k in range(last - length, last)]
    carries = Sums(
        call,
        [[*heap, Term(last, _TOP - depth)] for depth in range(fraction_bits + 1)]
        + [[Term(last - 1, _TOP), Term(last, _TOP - depth, -1)] for depth in range(1, fraction_bits + 1)],
    )
    tops = range(max(2 * fields.least_exponent, least_product + fraction_bits, _LEAST_RESULT), _TOP + 1)
    floors = Sums(call, [[Term(last - 1, top), Term(last, top - fraction_bits, -1)] for top in tops])
    of_carries, of_floors = yield [carries.job, floors.job]
    of_carries, of_floors = carries.read(of_carries), floors.read(of_floors)

    fitting = []
    for keep_bits in range(_widest(of_carries), 25):
        design = Design(length, fraction_bits, keep_bits, NO_FLOOR)
        if differing(carries.predict(design), of_carries).any():
            break
        if (missed := np.flatnonzero(differing(floors.predict(design), of_floors))).size:
            design = replace(design, floor=tops[missed[-1]] + 1)
        if not differing(floors.predict(design), of_floors).any():
            fitting.append(design)
    if not fitting:
        raise NotRecovered(
            f"it seems to add blocks of {length} with {fraction_bits} fraction bits, "
            "but no number of kept bits and no floor give its sums"
        )
    return Parameters(
        length=length,
        fraction_bits=fraction_bits,
        keep_bits=None if len(fitting) > 1 and fitting[-1].keep_bits == 24 else fitting[-1].keep_bits,
        floor=None if fitting[-1].floor == NO_FLOOR else fitting[-1].floor,
    )


def _require_cutting(positive: Floats, negative: Floats, depths: range) -> None:
    exact = np.array([_BIG + math.ldexp(1.5, _TOP - depth) for depth in depths])
    up, down = (positive > exact).any(), (negative < -exact).any()
    if up or down:
        how = "to nearest" if up and down else "up" if up else "down"
        raise NotRecovered(f"some sums outgrow the exact ones, as in rounding {how}; the model cuts to zero")


def _fraction_bits(rungs: Floats) -> int:
    felt = rungs != _BIG
    count = int(felt.sum())
    if felt.all():
        raise NotRecovered(f"it still feels a term {count} bits under the top, which is as far as probes go")
    if not count or not felt[:count].all():
        raise NotRecovered("there is no one depth under the top exponent at which terms stop counting")
    return count


def _length(places: range, sums: Floats) -> int:
    openers = [k for k, total in zip(places, sums, strict=True) if total]
    length = math.gcd(*openers)
    if not 1 <= length <= _LONGEST or openers != [k for k in places if k % length == 0]:
        raise NotRecovered(f"it does not add in a chain of equal blocks of up to {_LONGEST} products")
    return length


def _widest(sums: Floats) -> int:
    """The most significant bits that any of them has."""
    digits = int(np.bitwise_or.reduce(sums.view(np.uint32))) & 0x7FFFFF | 0x800000
    return 25 - (digits & -digits).bit_length()
