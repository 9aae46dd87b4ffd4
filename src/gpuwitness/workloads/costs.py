"""Rough core-seconds that recomputing takes, from parameters alone. They bound work, and judge no host.

The factors were measured on one AVX2 core, and rounded up.
"""

from gpuwitness.arithmetic.designs import PROFILES, Design

CALL_S = 2e-4
SLOW_PRODUCT_S = 2.6e-8
"""One multiply-add under a design that the emulator has no vector path for."""
_FAST = frozenset(design for formats in PROFILES.values() for design in formats.values())


def product_s(design: Design | None) -> float:
    """One multiply-add. With no design, it is NumPy's."""
    return 3e-9 if design is None else 1.5e-10 if design in _FAST else SLOW_PRODUCT_S
