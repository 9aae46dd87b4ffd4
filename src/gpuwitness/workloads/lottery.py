"""The lottery, version 1: which leaves win, and the exact tests of how fast winners come.

Winners are taken to be a Poisson process. Trials are really Bernoulli, and vary a little less.
"""

import bisect
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec
from scipy import special

from gpuwitness.core import limits
from gpuwitness.evidence import merkle


class Terms(msgspec.Struct, frozen=True):
    """The search ends at `winners` winners, or after `window_s`."""

    difficulty: Annotated[int, msgspec.Meta(ge=1, le=limits.LOTTERY_DIFFICULTY)]
    winners: Annotated[int, msgspec.Meta(ge=1, le=limits.LOTTERY_WINNERS)]
    window_s: float | None


def wins(leaf: bytes, difficulty: int) -> bool:
    return int.from_bytes(merkle.leaf_hash(leaf), "big") >> (256 - difficulty) == 0


def losers(numbers: Sequence[int], leaves: Iterable[bytes], difficulty: int) -> list[int]:
    return [number for number, leaf in zip(numbers, leaves, strict=True) if not wins(leaf, difficulty)]


def longest_wait(winners: int, level: float) -> float:
    """The fixed-sample test: `winners` take longer than this many mean gaps with probability `level`."""
    return float(special.gammainccinv(winners, level))


def fewest_winners(expected: float, level: float) -> int:
    """The fixed-time test: fewer than this many come with probability at most `level`."""
    counts = range(math.ceil(expected) + 1)
    return bisect.bisect(counts, False, key=lambda count: special.pdtr(count, expected) > level)


def least_rate(winners: int, elapsed_s: float, level: float) -> float:
    """A lower confidence bound on winners a second."""
    return float(special.gammaincinv(winners, level)) / elapsed_s if winners else 0.0


@functools.lru_cache
def winners_needed(ratio: float, false_alarm: float, miss: float) -> int:
    """The least sample that tells a card from one that takes `ratio` times as long."""

    def enough(winners: int) -> bool:
        return bool(special.gammainc(winners, longest_wait(winners, false_alarm) / ratio) <= miss)

    return 1 + bisect.bisect(range(1, 1 << 40), False, key=enough)
