"""Rough core-seconds that recomputing takes, from parameters alone. They bound work, and judge no host.

The factors were measured on one AVX2 core, and rounded up.
"""

from gpuwitness.arithmetic.designs import PROFILES, Design
from gpuwitness.worker.shapes import TILE
from gpuwitness.workloads.argon2.spec import Argon2
from gpuwitness.workloads.gemm.spec import Gemm
from gpuwitness.workloads.memory.spec import Memory

CALL_S = 2e-4
SLOW_PRODUCT_S = 2.6e-8
"""One multiply-add under a design that the emulator has no vector path for."""
_FAST = frozenset(design for formats in PROFILES.values() for design in formats.values())


def product_s(design: Design | None) -> float:
    """One multiply-add. With no design, it is NumPy's."""
    return 3e-9 if design is None else 1.5e-10 if design in _FAST else SLOW_PRODUCT_S


def leaf_s(workload: Gemm | Memory | Argon2) -> float:
    if isinstance(workload, Gemm):
        return CALL_S + workload.depth * TILE * (TILE * product_s(workload.design) + 4e-9)
    return 2.5e-3 if isinstance(workload, Memory) else 3e-5 + 4e-7 * workload.memory_kib
