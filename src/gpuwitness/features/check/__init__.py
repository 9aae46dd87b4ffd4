"""Challenges to an untrusted host, and the verdicts that their answers support."""

from gpuwitness.features import Feature, Records

FEATURE = Feature(
    commands={"check": "cli:check"},
    public={"check": "api:check"},
    records={"check": Records("kind:CHECK", "page:sections")},
)
