"""A card's arithmetic, and the order of its libraries' products, from their outputs alone."""

from gpuwitness.features import Feature, Records

FEATURE = Feature(
    commands={"probe": "cli:probe"},
    public={"probe": "run:probe"},
    records={"probe": Records("kind:PROBE", "page:sections")},
)
