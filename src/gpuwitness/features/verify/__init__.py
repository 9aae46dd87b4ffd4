"""Offline verification: no GPU and no network."""

from gpuwitness.features import Feature

FEATURE = Feature(
    commands={"compare": "cli_compare:compare", "verify": "cli:verify", "seal": "cli:seal", "key": "cli:key"},
    public={"compare": "compare:compare", "verify": "steps:verify"},
    listed_after={"compare": "record"},
)
