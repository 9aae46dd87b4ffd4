"""A whole feature in one folder. Tests add it to the list."""

from gpuwitness.features import Feature, Records

FEATURE = Feature(
    commands={"toss": "cli:toss"},
    public={"toss": "run:toss"},
    records={"coin": Records("run:COIN", "view:sections", compare="run:compare"), "toy": Records("run:TOY")},
)
