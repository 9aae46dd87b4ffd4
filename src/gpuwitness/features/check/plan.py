"""Sizes each round for the card that was claimed."""

from gpuwitness.arithmetic import designs
from gpuwitness.core.policy import Policy
from gpuwitness.features.check.rounds import Workload
from gpuwitness.features.check.subjects import Subject
from gpuwitness.workloads.gemm.spec import Gemm
from gpuwitness.workloads.memory.spec import Memory
from gpuwitness.workloads.sampled import Wanted
from gpuwitness.workloads.size import Size

# 704 good leaves prove 98.0% of a round and 256 prove 94.7%. An fp8 or memory leaf costs the CPU more.
DRAWS = {"gemm": 704, "fp8": 256, "memory": 256}
_DURATIONS_S = {"gemm": 4.0, "fp8": 2.0, "memory": 4.0}
QUICK_S = 1.0
# No round trip is subtracted, so a far host gets longer rounds, of which the link takes 2.5%.
_ROUND_TRIPS = 40
LONGEST_S = 20
# What an unknown card must read at for only 4% of its table to be in doubt: an H100's default need.
_UNKNOWN_FULL_GBS = 2500.0


def durations_s(quick: bool, round_trip_s: float) -> dict[str, float]:
    least_s = min(_ROUND_TRIPS * round_trip_s, LONGEST_S)
    return {name: max(QUICK_S if quick else usual_s, least_s) for name, usual_s in _DURATIONS_S.items()}


def timeout_s(duration_s: float) -> float:
    """Long enough for one card to do the work of eight, which is then degraded and not an error."""
    return 12 * duration_s + 30


def gemm(card: Subject, round_name: str, size: Size, free_bytes: int, duration_s: float) -> Gemm:
    return Gemm.sized(card.claimed(round_name), size, Wanted(duration_s, free_bytes, deep=True))


def memory(card: Subject, key: bytes, size: Size, free_bytes: int, duration_s: float) -> Memory:
    return Memory.sized(card.claimed(), size, Wanted(duration_s, free_bytes, key))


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
