"""Tests with no tolerance: the CPU redoes part of an output, and names each wrong element and bit."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from gpuwitness.core import limits
from gpuwitness.evidence import merkle
from gpuwitness.evidence.entries import Altered, Entry, read_as
from gpuwitness.evidence.kinds import Log
from gpuwitness.features.bench.freivalds import distance
from gpuwitness.features.bench.observations import Bands, Opening, Output, output_under
from gpuwitness.features.bench.results import Fault
from gpuwitness.worker.shapes import TILE
from gpuwitness.workloads import sampling
from gpuwitness.workloads.bench import layout
from gpuwitness.workloads.bench.spec import Attention, Floats, Workload, band_roots


class Checked(msgspec.Struct, frozen=True):
    recomputed: int = 0
    wrong: int = 0
    far: bool = False
    """Whether any is further off than another order of adding would explain."""
    faults: tuple[Fault, ...] = ()
    committed: bool = True
    """False if what the host showed is not what it had committed to."""


class Rebuilt(msgspec.Struct, frozen=True):
    share: float
    different: tuple[int, ...]


def together(checks: Iterable[Checked]) -> Checked:
    checks = list(checks)
    return Checked(
        sum(each.recomputed for each in checks),
        sum(each.wrong for each in checks),
        any(each.far for each in checks),
        tuple(fault for each in checks for fault in each.faults)[: limits.BENCH_FAULTS],
        all(each.committed for each in checks),
    )


def near_share(format: str | None) -> float:
    """As in a check's rounds: a unit in the last kept place for each block of the longest sum."""
    return 0 if format is None else 2**-2 if format in ("e4m3", "e5m2") else 2**-8


def _near(workload: Workload) -> float:
    """A score's last bit can tip a bf16 weight, and so move a row of attention's output by 2^-7."""
    return 2**-6 if isinstance(workload, Attention) else near_share(workload.core_format)


def compare(
    found: Floats, expected: Floats, rows: Sequence[int], first_column: int, near: float, run: int = 0
) -> Checked:
    theirs, ours = found.view(np.uint32), expected.view(np.uint32)
    places = np.argwhere(theirs != ours)
    faults = []
    for row, column in places[: limits.BENCH_FAULTS].tolist():
        word, right = int(theirs[row, column]), int(ours[row, column])
        bits = tuple(bit for bit in range(32) if (word ^ right) >> bit & 1)
        faults.append(Fault(run, rows[row], first_column + column, bits, f"{word:08x}", f"{right:08x}"))
    far = bool(faults) and distance(found, expected) >= near
    return Checked(found.size, len(places), far, tuple(faults))


def picked(workload: Workload, bands: bytes, opening: Opening) -> list[int]:
    return sampling.picks(
        bands, bytes.fromhex(opening.salt), opening.draws, workload.bands * workload.band_tiles
    )


def opened_tiles(output: Output, bands: bytes, opening: Opening, data: bytes) -> Checked:
    workload = output.workload
    leaves = picked(workload, bands, opening)
    try:
        tiles = list(sampling.opened_leaves(bands, workload.band_tiles, leaves, data))
    except ValueError:
        return Checked(committed=False)
    if len(bands) != workload.bands * merkle.HASH_BYTES:
        return Checked(committed=False)
    checks = []
    for leaf, tile in zip(leaves, tiles, strict=True):
        rows, columns = _tile(*divmod(leaf, workload.columns // TILE))
        found = np.frombuffer(tile, np.float32).reshape(TILE, TILE)
        expected = workload.block(rows, columns, output.design)
        checks.append(compare(found, expected, rows, columns.start, _near(workload)))
    return together(checks)


def listed_differences(output: Output, listed: bytes) -> Checked:
    """Two runs disagree at each place, and the CPU says which is wrong. One fault counts once."""
    workload = output.workload
    by_tile: dict[tuple[int, int], dict[tuple[int, int, int], None]] = defaultdict(dict)
    count = min(len(listed) // layout.DIFFERENCE.size, limits.BENCH_FAULTS)
    for run, place, first, later in layout.DIFFERENCE.iter_unpack(listed[: count * layout.DIFFERENCE.size]):
        row, column = divmod(place, workload.columns)
        if row < workload.side:
            within = row % TILE * TILE + column % TILE
            by_tile[row // TILE, column // TILE] |= {(0, within, first): None, (run, within, later): None}
    checks = []
    for corner, words in by_tile.items():
        rows, columns = _tile(*corner)
        expected = workload.block(rows, columns, output.design)
        for run, within, word in words:
            found = expected.copy()
            found.view(np.uint32).flat[within] = word
            checks.append(compare(found, expected, rows, columns.start, _near(workload), run))
    in_order = sorted((each for each in checks if each.faults), key=lambda each: each.faults[0].run)
    return msgspec.structs.replace(together(in_order), recomputed=0)


def check_tiles(log: Log, parents: Sequence[Entry], params: Any) -> Checked:
    (entry,) = parents
    return opened_tiles(*output_under(log, entry, "opening"), entry.read(Opening), log.blob(entry.blobs[0]))


def check_differences(log: Log, parents: Sequence[Entry], params: Any) -> Checked:
    (entry,) = parents
    return listed_differences(output_under(log, entry, "runs", "spell")[0], log.blob(entry.blobs[0]))


def check_bands(log: Log, parents: Sequence[Entry], params: Any) -> Checked:
    (entry,) = parents
    output, roots = output_under(log, entry, "bands")
    workload, bands, data = output.workload, entry.read(Bands), log.blob(entry.blobs[0])
    rows = range(bands.first * workload.band_rows, (bands.first + bands.count) * workload.band_rows)
    if rows.stop > workload.side or len(data) != 4 * len(rows) * workload.columns:
        return Checked(committed=False)
    found = np.frombuffer(data, np.float32).reshape(len(rows), -1)
    if band_roots(found, workload.band_rows) != b"".join(split(roots)[bands.first :][: bands.count]):
        return Checked(committed=False)
    if not workload.is_exact:
        return Checked()
    expected = workload.block(rows, range(workload.columns), output.design)
    return compare(found, expected, rows, 0, _near(workload))


def first_band_to_rebuild(workload: Workload) -> int:
    """An output that would take a CPU over some seconds is rebuilt in part, from a random start."""
    return secrets.randbelow(workload.bands - most_bands(workload) + 1)


def rebuild(log: Log, parents: Sequence[Entry], params: Any) -> Rebuilt:
    """Makes a run of whole bands of an earlier record's output from its seed alone."""
    (entry,) = parents
    output, roots = entry.read(Output), split(log.blob(entry.blobs[0]))
    workload = output.workload
    first, count = read_as(params, int), most_bands(workload)
    if entry.name != "earlier" or not 0 <= first <= workload.bands - count:
        raise Altered(f"The entry at {entry.place} has no such bands to rebuild.")
    rows = range(first * workload.band_rows, (first + count) * workload.band_rows)
    ours = split(band_roots(workload.block(rows, range(workload.columns), output.design), workload.band_rows))
    different = (band for band, root in enumerate(ours, first) if [root] != roots[band : band + 1])
    return Rebuilt(count / workload.bands, tuple(different))


def split(roots: bytes) -> list[bytes]:
    return [roots[at : at + merkle.HASH_BYTES] for at in range(0, len(roots), merkle.HASH_BYTES)]


def digest(roots: bytes) -> str:
    """The root of the whole output's tree."""
    return merkle.root(split(roots)).hex()


def first_differing_band(ours: bytes, theirs: bytes) -> int | None:
    pairs = enumerate(zip(split(ours), split(theirs), strict=False))
    return next((band for band, (one, other) in pairs if one != other), None)


def most_bands(workload: Workload) -> int:
    share = min(
        limits.REBUILD_WORK / workload.work, limits.REBUILD_ELEMENTS / workload.side / workload.columns
    )
    return max(1, int(min(share, 1) * workload.bands))


def _tile(row: int, column: int) -> tuple[range, range]:
    return range(row * TILE, (row + 1) * TILE), range(column * TILE, (column + 1) * TILE)
