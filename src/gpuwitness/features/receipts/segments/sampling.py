"""Which segments an audit redoes, and what that would catch."""

import hashlib
from collections.abc import Sequence

CONFIDENCE = 0.95


def pick(root: str, seed: str, starts: Sequence[int], count: int) -> list[int]:
    """Uniform, without repeats, and the same on every machine."""
    ranked = sorted(starts, key=lambda start: hashlib.sha256(f"{root} {start} {seed}".encode()).digest())
    return sorted(ranked[:count])


def unseen_steps(lengths: Sequence[int], count: int) -> int:
    """A forgery of more steps than this is caught with CONFIDENCE, even in the longest segments."""
    missed, steps = 1.0, 0
    for forged, length in enumerate(sorted(lengths, reverse=True)):
        missed *= 1 - count / (len(lengths) - forged)
        if missed <= 1 - CONFIDENCE:
            break
        steps += length
    return steps
