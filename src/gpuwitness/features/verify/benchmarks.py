"""Until compare.py asks `features.comparison_of`."""

from typing import Any

from gpuwitness.evidence.trust import Trust
from gpuwitness.features.bench import stored


def compare_benchmarks(one: Any, other: Any) -> Any:
    return Trust.of().applied(stored.compare_benchmarks(one, other, Trust.of()), one, other)
