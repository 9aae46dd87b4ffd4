"""Rough core-seconds that each heavy reduction of a benchmark takes, given its one parent."""

from typing import Any

from gpuwitness.core import limits
from gpuwitness.evidence.entries import Entry
from gpuwitness.evidence.kinds import Log
from gpuwitness.features.bench import exact, freivalds
from gpuwitness.features.bench.observations import Bands, Opening, Output, output_under
from gpuwitness.worker.shapes import TILE
from gpuwitness.workloads.bench import layout
from gpuwitness.workloads.bench.spec import Atomics, Attention, Product
from gpuwitness.workloads.costs import CALL_S, product_s

_DRAWN_S = 5e-9
_ROW_S = 2e-6  # Each drawn row starts a stream.
ELEMENT_S = 7e-8
"""To hash, compare or probe one element of an output, or to take its softmax."""


def tiles_s(log: Log, opening: Entry, params: Any) -> float:
    return _tiles_s(output_under(log, opening, "opening")[0], opening.read(Opening).draws)


def differences_s(log: Log, runs: Entry, params: Any) -> float:
    count = min(len(log.blob(runs.blobs[0])) // layout.DIFFERENCE.size, limits.BENCH_FAULTS)
    return _tiles_s(output_under(log, runs, "runs", "spell")[0], count)


def bands_s(log: Log, bands: Entry, params: Any) -> float:
    return _bands_s(output_under(log, bands, "bands")[0], bands.read(Bands).count)


def rebuild_s(log: Log, earlier: Entry, params: Any) -> float:
    output = earlier.read(Output)
    return _bands_s(output, exact.most_bands(output.workload))


def sketch_s(log: Log, sketch: Entry, params: Any) -> float:
    output, corner = output_under(log, sketch, "sketch")[0], freivalds.CALIBRATION_SIDE
    depth = getattr(output.workload, "depth", 0)
    probing_s = depth * (5 * output.workload.side + layout.PROBES**2) * _DRAWN_S
    return probing_s + 2 * _block_s(output, corner, corner)


def _tiles_s(output: Output, count: int) -> float:
    # The sums of an accumulation are made whole, once.
    return _block_s(output, TILE, TILE) * (min(count, 1) if isinstance(output.workload, Atomics) else count)


def _bands_s(output: Output, count: int) -> float:
    rows, columns = min(count * output.workload.band_rows, output.workload.side), output.workload.columns
    return _block_s(output, rows, columns) + rows * columns * ELEMENT_S


def _block_s(output: Output, rows: int, columns: int) -> float:
    def matmul_s(columns: int, depth: int) -> float:
        drawing_s = (rows + columns) * (depth * _DRAWN_S + _ROW_S)
        return CALL_S + drawing_s + rows * columns * depth * product_s(output.design)

    workload = output.workload
    if isinstance(workload, Product):
        return matmul_s(columns, workload.depth)
    if isinstance(workload, Attention):
        side = workload.side
        return matmul_s(side, workload.depth) + rows * side * ELEMENT_S + matmul_s(columns, side)
    drawn = 4 * workload.work if isinstance(workload, Atomics) else rows * workload.columns
    return CALL_S + drawn * _DRAWN_S
