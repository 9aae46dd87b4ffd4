"""Reductions of what only the host saw: its times, its digests and its counts."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from gpuwitness.evidence.entries import Altered, Entry
from gpuwitness.evidence.kinds import Log
from gpuwitness.features.bench import exact, plan
from gpuwitness.features.bench.observations import Runs, Spell, output_under
from gpuwitness.features.bench.results import Stability
from gpuwitness.workloads.bench.spec import SIMULATED_SCALE, Workload


class Summary(msgspec.Struct, frozen=True):
    rate: float
    spread: float
    digest: str
    stability: Stability
    divergence: float | None


class Total(msgspec.Struct, frozen=True):
    checks: int
    errors: int


def rate(log: Log, workload: Workload, calls: int, duration_s: float) -> float:
    scale = SIMULATED_SCALE if log.simulated else 1
    return calls * workload.work * scale / plan.unit_of(workload)[1] / duration_s


def summarise(
    average: Callable[[Sequence[float]], float], log: Log, parents: Sequence[Entry], params: Any
) -> Summary:
    (entry,) = parents
    (output, bands), runs = output_under(log, entry, "runs"), entry.read(Runs)
    middle_s = statistics.median(runs.durations_s)
    stable = log.blob(entry.blobs[1]) == bands * len(runs.durations_s) and not runs.differences
    return Summary(
        rate(log, output.workload, runs.calls, average(runs.durations_s)),
        statistics.median(abs(each_s - middle_s) for each_s in runs.durations_s) / middle_s,
        exact.digest(bands),
        "bit-stable" if stable else "bounded",
        None if stable else runs.largest,
    )


def add_up(log: Log, parents: Sequence[Entry], params: Any) -> Total:
    """Over the `differences/1` of each spell of one card's soak."""
    if any(entry.name != "differences/1" for entry in parents) or len({e.parents for e in parents}) < len(
        parents
    ):
        raise Altered("A soak's total takes each spell's differences once.")
    return Total(
        sum(log.entry(entry.parents[0]).read(Spell).samples[-1].checks for entry in parents),
        sum(entry.read(exact.Checked).wrong for entry in parents),
    )
