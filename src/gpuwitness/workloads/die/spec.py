"""The parts of a reading's body, which docs/identity.md specifies."""

from gpuwitness.workloads.die.layout import BLOCKS, KEPT_ADDRESSES, LATENCY_BINS, MARKS

SAMPLED = ()
"""No CPU can recompute a reading."""


def part_counts(sms: int) -> list[int]:
    """Of each part but the last, which is the lost cycles."""
    return [2 * BLOCKS, 2 * sms, 2 * sms, LATENCY_BINS * sms, KEPT_ADDRESSES * sms, sms]


def body_bytes(sms: int) -> int:
    return 2 * (sum(part_counts(sms)) + 2 * MARKS * sms)
