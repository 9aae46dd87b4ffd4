"""Training receipts. Reading and comparing them needs no torch; running a script does."""

from gpuwitness.features import Feature, Records

FEATURE = Feature(
    commands={"predict": "cli:predict", "record": "cli_record:record", "replay": "cli_replay:replay"},
    public={"predict": "commands:predict", "record": "commands:record", "replay": "commands:replay"},
    records={"receipt": Records("receipt:RECEIPT", "page:sections", compare="judge:compare_receipts")},
)
