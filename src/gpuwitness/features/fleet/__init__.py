"""Many hosts from one small machine."""

from gpuwitness.features import Feature

FEATURE = Feature(commands={"fleet": "cli:fleet"}, public={"fleet": "api:fleet"})
