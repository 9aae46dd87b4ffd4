"""Sizes each round for the card that was claimed."""

import math

import msgspec

from gpuwitness import catalog
from gpuwitness.arithmetic import designs
from gpuwitness.core import limits
from gpuwitness.core.policy import Policy
from gpuwitness.features.check.rounds import Workload, fresh_nonce
from gpuwitness.features.check.subjects import Subject
from gpuwitness.worker import shapes
from gpuwitness.workloads.gemm.spec import Gemm
from gpuwitness.workloads.memory.spec import Memory
from gpuwitness.workloads.size import Size

# 704 good leaves prove 98.0% of a round and 256 prove 94.7%. An fp8 or memory leaf costs the CPU more.
DRAWS = {"gemm": 704, "fp8": 256, "memory": 256}
_DURATIONS_S = {"gemm": 4.0, "fp8": 2.0, "memory": 4.0}
_QUICK_S = 1.0
# No round trip is subtracted, so a far host gets longer rounds, of which the link takes 2.5%.
_ROUND_TRIPS = 40
_LONGEST_S = 20
# Beside the table: its checksums, two waves' trees, the kernels, and what the driver needs to launch them.
_SPARE_BYTES = 256 * limits.MIB
_SPARE_SHARE = 1 / 1024
# What an unknown card must read at for only 4% of its table to be in doubt: an H100's default need.
_UNKNOWN_FULL_GBS = 2500.0


def durations_s(quick: bool, round_trip_s: float) -> dict[str, float]:
    least_s = min(_ROUND_TRIPS * round_trip_s, _LONGEST_S)
    return {name: max(_QUICK_S if quick else usual_s, least_s) for name, usual_s in _DURATIONS_S.items()}


def timeout_s(duration_s: float) -> float:
    """Long enough for one card to do the work of eight, which is then degraded and not an error."""
    return 12 * duration_s + 30


def gemm(
    card: Subject, round_name: str, size: Size, free_bytes: int, duration_s: float, deep: bool = False
) -> Gemm:
    """A `deep` round spends less of the card's time on hashing, and more of the CPU's on each leaf."""
    row_bytes = size.deep_row_bytes if deep and round_name == "gemm" else size.row_bytes

    def fits(side: int) -> bool:
        # The inputs and the output, and a quarter more for the trees and the library.
        return 1.25 * side * ((1 + size.panels) * row_bytes + 4 * side) + _SPARE_BYTES <= free_bytes

    side = next(filter(fits, size.sides), size.sides[-1])
    inputs = card.inputs(round_name)
    depth = row_bytes // shapes.INPUTS[inputs].code_bytes
    band_tflop = 2 * size.panels * side**2 * depth * size.gemm_scale / 1e12
    return Gemm(
        nonce=fresh_nonce(),
        inputs=inputs,
        design=card.design(round_name),
        side=side,
        depth=depth,
        panels=size.panels,
        bands=_parts(card.likely_rate(round_name) * duration_s / band_tflop),
    )


def gemm_set_up(card: Subject, workload: Gemm) -> dict[str, object]:
    """The engine is tested against the design that the driver reports, whatever name the card goes by."""
    profile = catalog.profile_for(card.card.capability)
    design = designs.design(profile, workload.inputs) if profile and _has(profile, workload) else None
    if card.own_designs:
        profile, design = card.profile, workload.design
    return {
        "inputs": workload.inputs,
        "side": workload.side,
        "depth": workload.depth,
        "panels": workload.panels,
        "design": design and msgspec.structs.astuple(design),
        "strict": design is not None and profile in designs.MEASURED,
    }


def memory(
    card: Subject,
    key: bytes,
    size: Size,
    free_bytes: int,
    duration_s: float,
    table_bytes: float | None = None,
) -> Memory:
    """The table fills the free memory, or as much of it as `table_bytes`."""
    chunk_bytes = shapes.CHUNK_BYTES * size.table_scale
    room = min(free_bytes, card.card.memory_mib * limits.MIB) * (1 - _SPARE_SHARE) - _SPARE_BYTES
    wave_gb = size.lanes * shapes.LANE_PAGES * shapes.PAGE_BYTES * size.read_scale / 1e9
    return Memory(
        nonce=fresh_nonce(),
        key=key.hex(),
        chunks=max(1, min(int(room) // chunk_bytes, math.ceil((table_bytes or room) / chunk_bytes))),
        lanes=size.lanes,
        waves=_parts(card.likely_rate("memory") * duration_s / wave_gb),
    )


def full_rate_gbs(card: Subject) -> float:
    return card.needed_rate("memory", Policy()) or _UNKNOWN_FULL_GBS


def rivals(workload: Workload) -> dict[str, designs.Design]:
    """Each other way to add these inputs, under the name of the first profile that has it."""
    found: dict[str, designs.Design] = {}
    if isinstance(workload, Gemm):
        for profile in designs.PROFILES:
            design = designs.design(profile, workload.inputs) if _has(profile, workload) else workload.design
            if design is not None and design not in (workload.design, *found.values()):
                found[profile] = design
    return found


def _has(profile: str, workload: Gemm) -> bool:
    return workload.inputs in designs.formats(profile)


def _parts(wanted: float) -> int:
    return min(math.ceil(wanted), limits.ROUND_PARTS)
