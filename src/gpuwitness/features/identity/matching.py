"""Scores readings against each other. Nothing here touches a host or the database.

A readout's score is 1 - 0.32 (d / r)^2, where d is the root-mean-square distance between two readings. The
fused score is the mean of the four, so a reach r is the distance in one readout that alone brings it to 0.92.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Annotated, Generic, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gpuwitness.core.text import printable
from gpuwitness.features.identity import population
from gpuwitness.features.identity.reading import READOUTS, Floats, Reading, Series, levelled, split
from gpuwitness.workloads.die.layout import READING_VERSION

K = TypeVar("K", bound=Hashable)
_Spread = Annotated[float, msgspec.Meta(ge=1e-6, le=1e18)]

PLAN_REACH = 0.65
# The root-mean-square distance in each readout that alone brings the fused score down to SAME.
# Heat has moved cards' levelled tickets by up to 0.31, and their lost cycles by up to 0.10.
REACH = (40, 0.6, PLAN_REACH, 0.25)
# Only the clocks part cards with one floor plan, and two such H200s were 0.18 apart. Between such cards,
# the lost cycles have this reach. A card that moves further is missed, which is the lesser error.
NARROW_REACH = 0.12
_LOST_CYCLES = READOUTS.index("lost_cycles")
SAME = 0.92
NEW = 0.84
SCORE_SCALE = f"1 means equal readings, {SAME} or more the same die, {NEW} or less another"
FEWEST_CARDS = 4
SCALE_CARDS = 64
# A process that computes takes about half, and a display should take a few hundredths.
MOST_PAUSED = 0.1
_ROWS_AT_ONCE = 512


class Scale(msgspec.Struct, frozen=True):
    """The squared distance that scores 0 in each readout, and how many cards are known to differ by it."""

    spreads: Annotated[tuple[_Spread, ...], msgspec.Meta(max_length=len(READOUTS))]
    cards: int
    shared_plans: Annotated[tuple[bytes, ...], msgspec.Meta(max_length=SCALE_CARDS)] = ()
    """The floor plans that more than one known card has."""

    def scores(self, these: Floats, those: Floats) -> Floats:
        """By readout, this and that: 1 for equal traits, and less as they part. Their mean is fused."""
        pairs = zip(levelled(these), levelled(those), self.spreads, strict=True)
        losses = np.stack([_squared_distances(a, b) / spread for a, b, spread in pairs])
        shared = np.ix_(self.shares_a_plan(these), self.shares_a_plan(those))
        losses[_LOST_CYCLES][shared] *= (REACH[_LOST_CYCLES] / NARROW_REACH) ** 2
        return 1 - losses

    def fused(self, these: Floats, those: Floats) -> Floats:
        """In slices that stay in the CPU's cache."""
        slices = np.array_split(those, 1 + len(those) // _ROWS_AT_ONCE)
        return np.hstack([self.scores(these, each).mean(0) for each in slices])

    def points(self, traits: Floats, centre: Floats) -> Floats:
        """Rows for `same_pairs`: a fused score is 1 less their squared distance. All need one centre.

        No reach is narrowed, since these only raise suspicions, and there a miss is the greater error.
        """
        parts = zip(levelled(traits), levelled(centre), self.spreads, strict=True)
        return np.hstack([(a - b) / np.float32(len(self.spreads) * spread) ** 0.5 for a, b, spread in parts])

    def shares_a_plan(self, traits: Floats) -> NDArray[np.bool_]:
        """For each row, whether its floor plan is one of `shared_plans`."""
        shares, plans = np.zeros(len(traits), bool), split(traits)[2]
        for plan in self.shared_plans:
            shares |= _are_plan(plans, np.frombuffer(plan, "<f4"))
        return shares


def _are_plan(plans: Floats, plan: Floats) -> NDArray[np.bool_]:
    if plans.shape[1:] != plan.shape or not np.isfinite(plan).all():
        raise ValueError("a shared floor plan has the wrong length, or is not numbers")
    return np.asarray(np.square(plans - plan).mean(1) <= PLAN_REACH**2)


def same_pairs(these: Floats, those: Floats) -> list[list[int]]:
    """The rows and columns of points that are one die. It is one product, since a fleet has billions."""
    products = these @ those.T
    products -= np.einsum("ij,ij->i", those, those) / 2
    least = (np.einsum("ij,ij->i", these, these) - (1 - SAME)) / 2
    rows = np.flatnonzero(products.max(1) >= least)
    found = np.argwhere(products[rows] >= least[rows, None])
    found[:, 0] = rows[found[:, 0]]
    pairs: list[list[int]] = found.tolist()
    return pairs


def _squared_distances(these: Floats, those: Floats) -> Floats:
    # What all cards share cancels in a difference. Taking it out first keeps float32's digits for the rest.
    centre = these[:SCALE_CARDS].mean(0)
    a, b = these - centre, those - centre
    distances: Floats = np.maximum(
        np.einsum("ij,ij->i", a, a)[:, None] + np.einsum("ij,ij->i", b, b) - 2 * a @ b.T, 0
    )
    return distances


def fixed_scale(like: Reading, cards: int) -> Scale:
    """For the series of this reading.

    It is not fitted, since floor plans come in families, and the spread between cards would hide siblings.
    """
    parts = split(np.empty(like.series.width, np.float32))
    pairs = zip(parts, REACH, strict=True)
    return Scale(tuple(len(part) * reach**2 / len(parts) / (1 - SAME) for part, reach in pairs), cards)


def scale_of(traits: Sequence[Floats], like: Reading) -> Scale | None:
    """None unless the traits are of enough different cards to show that the probe can part this model.

    `like` is any reading of their series.
    """
    if len(traits) < FEWEST_CARDS:
        return None
    count = min(len(traits), SCALE_CARDS)
    sample = np.stack([traits[at * len(traits) // count] for at in range(count)])
    scale, plans = fixed_scale(like, count), split(sample)[2]
    if (cards := len(set(first_alike(sample, scale)))) < FEWEST_CARDS:
        return None
    differences = scale.fused(sample, sample) < SAME
    scale = replace(scale, shared_plans=population.shared_plans(like))
    for plan, different in zip(plans, differences, strict=True):
        if (different & _are_plan(plans, plan) & ~scale.shares_a_plan(sample)).any():
            scale = replace(scale, shared_plans=(*scale.shared_plans, plan.astype("<f4").tobytes()))
    return replace(scale, cards=cards)


@functools.lru_cache
def reference_traits(series: Series, simulated: bool) -> Sequence[Floats]:
    """One reading of each card of the reference population."""
    readings = {
        each.card: each.reading for each in population.reference(simulated) if each.reading.series == series
    }
    return [reading.traits() for reading in readings.values()]


def scale_for(readings: Sequence[Reading], enrolled: Sequence[Floats] = ()) -> Scale | None:
    """For readings of one series. Hosts' cards are counted only where the shipped ones are too few."""
    like = readings[0]
    shipped = reference_traits(like.series, like.simulated)
    return (
        scale_of(shipped, like)
        or scale_of([*shipped, *enrolled], like)
        or scale_of([*shipped, *enrolled, *(reading.traits() for reading in readings)], like)
    )


def first_alike(traits: Floats, scale: Scale) -> list[int]:
    """For each row, the first row that is the same card, which may be itself."""
    firsts: list[int] = []
    for start in range(0, len(traits), _ROWS_AT_ONCE):
        end = start + _ROWS_AT_ONCE
        alike = scale.fused(traits[start:end], traits[:end]) >= SAME
        for row, others in enumerate(alike, start):
            earlier = np.flatnonzero(others[:row])
            firsts.append(firsts[earlier[0]] if len(earlier) else row)
    return firsts


def flaw(reading: Reading) -> str | None:
    """Why a reading can be compared with nothing."""
    if reading.probe != READING_VERSION:
        return (
            f"It was read by version {reading.probe} of the probe, and this is version {READING_VERSION}. "
            "Read it again with `gpuwitness identify`."
        )
    if reading.paused > MOST_PAUSED:
        return f"The card is busy: other work took {reading.paused:.0%} of its time. Read it when it is idle."
    return None


def obstacle(reading: Reading, scale: Scale | None) -> str | None:
    """Why a reading cannot be matched at this scale."""
    if reason := flaw(reading):
        return reason
    if scale is None:
        return (
            f"Fewer than {FEWEST_CARDS} different '{printable(reading.model)}' cards with {reading.sms} SMs "
            "are known, shipped or enrolled, so nothing shows how much two of them differ. "
            "`gpuwitness cards enroll RECORD` adds this one."
        )
    if len(scale.spreads) != len(READOUTS):
        raise ValueError("a scale is for another version of the probe than its reading")
    first, second = reading.halves()
    # Halves differ by twice the squared distance that two whole readings would. The floor plan has no halves.
    unsteadiness = (1 - np.delete(scale.scores(first[None], second[None]), 2).mean()) / 2
    if unsteadiness > 1 - NEW:
        return "The two halves of its reading differ as two cards would. Read it again when it is idle."
    return None


def by_series(readings: Mapping[K, Reading]) -> list[dict[K, Reading]]:
    """Those without a flaw, in sets that can be compared."""
    sets: dict[tuple[Series, bool], dict[K, Reading]] = defaultdict(dict)
    for key, reading in readings.items():
        if not flaw(reading):
            sets[reading.series, reading.simulated][key] = reading
    return list(sets.values())


class Dies(msgspec.Struct, Generic[K], frozen=True):
    groups: tuple[tuple[K, ...], ...]
    """The keys of each die. A group of two or more is one die under several listings."""
    untold: dict[K, str]
    """The keys that are in no group, each with the reason."""


def find_dies(readings: Mapping[K, Reading]) -> Dies[K]:
    """Says which of any number of readings, under keys of the caller's choice, are one die.

    It needs no database: where the shipped population lacks a model, the readings must themselves be of
    `FEWEST_CARDS` dies or more. Readings of different models are never grouped.
    A group is a suspicion, which checking its listings at the same moment settles.
    """
    untold = {key: reason for key, reading in readings.items() if (reason := flaw(reading))}
    groups: dict[K, list[K]] = defaultdict(list)
    for alike in by_series(readings):
        scale = scale_for(list(alike.values()))
        untold |= {key: reason for key, reading in alike.items() if (reason := obstacle(reading, scale))}
        if scale and (keys := [key for key in alike if key not in untold]):
            firsts = first_alike(np.stack([alike[key].traits() for key in keys]), scale)
            for key, first in zip(keys, firsts, strict=True):
                groups[keys[first]].append(key)
    return Dies(tuple(map(tuple, groups.values())), untold)
