"""The versions of the pinned operators, and of torch, that can be run. This imports no torch."""

ARITHMETIC = 3
"""Goes up with any change to the bits of an operator, to the state's naming, or to its hashing."""
ARITHMETICS = (2, 3)
"""Each released version can still be run. operators/pinned/version_2.py holds all that differs in 2."""
OLDEST_TORCH = (2, 11)
PROFILES = ("ampere", "ada", "hopper", "blackwell")
"""The designs whose products the pinned operators can follow."""


def minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])
