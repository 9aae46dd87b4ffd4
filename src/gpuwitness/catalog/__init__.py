"""Card models as data: what each should prove, and how hosts and people name it."""

from gpuwitness.catalog.ceilings import Ceiling, ceiling
from gpuwitness.catalog.expect import Expectation, find_expect, parse_expect
from gpuwitness.catalog.models import Model, identify, models, profile_for

__all__ = [
    "Ceiling",
    "Expectation",
    "Model",
    "ceiling",
    "find_expect",
    "identify",
    "models",
    "parse_expect",
    "profile_for",
]
