"""Tells cards of one model apart by their silicon. For many hosts, see `take_readings` and `find_dies`."""

from gpuwitness.features import Feature, Records

FEATURE = Feature(
    commands={"identify": "cli:identify", "cards": "cli_cards:app", "leaks": "cli:leaks"},
    public={"identify": "identify:identify", "leaks": "leaks:leaks"},
    records={
        "identify": Records("identify:IDENTIFY", "page:identify_sections"),
        "leaks": Records("leaks:LEAKS", "page:leaks_sections"),
    },
)
