"""A verified record as a page, a statement or a proof."""

from gpuwitness.features import Feature

FEATURE = Feature(
    commands={"report": "cli:report"}, public={"report": "run:report"}, listed_after={"report": "verify"}
)
