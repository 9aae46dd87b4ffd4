"""The sampled workloads of the registry, in all of their versions."""

import functools
import operator
from typing import TYPE_CHECKING

from gpuwitness.workloads import registry
from gpuwitness.workloads.sampled import Sampled

_VERSIONS: dict[str, tuple[type[Sampled], ...]] = registry.gather("spec", "SAMPLED")
NEWEST = {name: versions[-1] for name, versions in _VERSIONS.items() if versions}
"""What new rounds are made of."""

if TYPE_CHECKING:
    AnySampled = Sampled
else:
    AnySampled = functools.reduce(
        operator.or_, (each for versions in _VERSIONS.values() for each in versions)
    )
    """What a record may hold."""
