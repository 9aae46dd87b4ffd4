"""What a benchmark's record holds, and how it is read."""

import functools
import statistics

from gpuwitness.core import limits
from gpuwitness.evidence.entries import Label
from gpuwitness.evidence.kinds import Kind, Work, bounded
from gpuwitness.features.bench import costs, exact, figures, freivalds
from gpuwitness.features.bench.decide import decide

_OUTPUTS = limits.HOST_CARDS * limits.BENCH_WORKLOADS

BENCH = Kind(
    name="bench",
    observations={
        **dict.fromkeys(("request", "inventory", "environment", "refusal"), Label.REPORTED),
        # The reader cannot tell whether these come from the output that was committed to.
        **dict.fromkeys(("engine", "sketch", "runs", "spell", "earlier-figures"), Label.REPORTED),
        **dict.fromkeys(("output", "opening", "bands", "earlier"), Label.RECOMPUTED),
    },
    reductions={
        "tiles/1": exact.check_tiles,
        "differences/1": exact.check_differences,
        **bounded("bands/1", exact.check_bands, _OUTPUTS),
        **bounded("rebuilt/1", exact.rebuild, limits.BENCH_WORKLOADS),
        **bounded("freivalds/1", freivalds.check_sketch, _OUTPUTS),
        **bounded("checksums/1", freivalds.check_sums, limits.HOST_CARDS),
        "decision/1": freivalds.decide_residuals,
        "summary/1": functools.partial(figures.summarise, statistics.median),
        # A card at its power limit dips about once a second, and a median leaves the dips out.
        "summary/2": functools.partial(figures.summarise, statistics.fmean),
        "total/1": figures.add_up,
    },
    decide=decide,
    work=Work(
        {
            "tiles/1": costs.tiles_s,
            "differences/1": costs.differences_s,
            "bands/1": costs.bands_s,
            "checksums/1": costs.bands_s,
            "rebuilt/1": costs.rebuild_s,
            "freivalds/1": costs.sketch_s,
        },
        base_s=limits.BENCH_WORK_S,
    ),
)
