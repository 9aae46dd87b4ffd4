"""The reductions that turn right answers and the verifier's clock into rates and capacity."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.clock import NS_PER_S
from gpuwitness.evidence.entries import Altered, Entry, read_as
from gpuwitness.evidence.kinds import Log
from gpuwitness.features.check.rounds import Commit, Opening, Timing
from gpuwitness.workloads import sampling
from gpuwitness.workloads.sampled import Checked
from gpuwitness.workloads.size import size_for

# On an H100, a table with 2% in host memory is read 1.3 times slower, and with 5%, 3.3 times.
_HIDDEN_SHARE = Fraction(4, 100)


class Rate(msgspec.Struct, frozen=True):
    """In TFLOP/s, or GB/s for a memory round."""

    proven: float
    alone: float
    """What the card's own reply would prove, were it the host's only card."""


class Effort(NamedTuple):
    work: Fraction
    elapsed_s: Fraction
    needed_rate: Fraction


def share_clock(efforts: Sequence[Effort]) -> list[Fraction]:
    """Rates whose sum no host can reach with less hardware, however it passes work between its cards.

    Of cards asked at one instant, the first k to answer have proven their work over the kth's time. The
    largest such group whose members all meet their need is credited so. A card that answers later may have
    been helped by the early ones, so the late share only what the host's best total leaves over.
    """
    order = sorted(range(len(efforts)), key=lambda card: efforts[card].elapsed_s)
    ranked = [efforts[card] for card in order]
    totals = itertools.accumulate(effort.work for effort in ranked)
    best_total = max((work / last.elapsed_s for work, last in zip(totals, ranked, strict=True)), default=0)
    on_time = max(
        (
            count
            for count, last in enumerate(ranked, 1)
            if all(effort.work >= effort.needed_rate * last.elapsed_s for effort in ranked[:count])
        ),
        default=0,
    )
    rates = [effort.work / ranked[on_time - 1].elapsed_s for effort in ranked[:on_time]]
    left, late_work = best_total - sum(rates), sum(effort.work for effort in ranked[on_time:])
    rates += [min(left * late.work / late_work, late.work / late.elapsed_s) for late in ranked[on_time:]]
    return [rate for _, rate in sorted(zip(order, rates, strict=True))]


def prove_rates(log: Log, parents: Sequence[Entry], params: Any) -> dict[int, Rate]:
    """Parents: a round's timing, then its `leaves/1`. Parameters: the rate that each card needs."""
    timing, *checks = parents
    if timing.name != "timing" or any(check.name != "leaves/1" for check in checks):
        raise Altered("Rates need a timing and checked leaves.")
    elapsed_ns = dict(zip(timing.parents, timing.read(Timing).elapsed_ns, strict=True))
    needs = read_as(params, dict[int, float])
    efforts = {}
    for check in checks:
        if check.read(Checked).outcome == "right":
            opening = log.entry(check.parents[0])
            commit = log.entry(opening.parents[0]).read(Commit)
            work = Fraction(commit.workload.work(size_for(log.simulated)), commit.workload.work_a_unit)
            efforts[commit.card] = Effort(
                work * sampling.proven_share(opening.read(Opening).draws),
                Fraction(elapsed_ns[opening.parents[0]], NS_PER_S),
                Fraction(needs[commit.card]),
            )
    return {
        card: Rate(_rounded_down(rate), _rounded_down(effort.work / effort.elapsed_s))
        for (card, effort), rate in zip(efforts.items(), share_clock([*efforts.values()]), strict=True)
    }


def prove_capacity(log: Log, parents: Sequence[Entry], params: Any) -> dict[int, float]:
    """GiB on each card. Parents: the memory round's `rates/1`. Parameters: each card's full rate.

    At its full rate a card can keep 4% of the table elsewhere, and at half of that rate twice as much.
    """
    (entry,) = parents
    if entry.name != "rates/1":
        raise Altered("Capacity needs rates.")
    rates, full_gbs = entry.read(dict[int, Rate]), read_as(params, dict[int, float])
    proven = {}
    for commit in (log.entry(hash).read(Commit) for hash in log.entry(entry.parents[0]).parents):
        if commit.workload.has_table and (rate := rates.get(commit.card)) and rate.proven:
            hidden = _HIDDEN_SHARE * max(Fraction(1), Fraction(full_gbs[commit.card]) / Fraction(rate.proven))
            table_gib = Fraction(commit.workload.table_bytes(size_for(log.simulated)), limits.GIB)
            proven[commit.card] = _rounded_down(table_gib * max(Fraction(0), 1 - hidden))
    return proven


def _rounded_down(value: Fraction) -> float:
    return math.floor(value * 1000) / 1000
