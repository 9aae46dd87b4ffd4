"""Each host's last verdict and its reason, as a table for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.files import require_writable, write_whole, writing
from gpuwitness.core.text import printable
from gpuwitness.features.fleet.results import Outcome, Standing

VERDICTS = "verdicts.csv"
# A spreadsheet may have saved it again, in its own way.
_HEADING = re.compile(r"\W*".join(["", *Standing.__struct_fields__]).encode())


def withdraw_verdicts(folder: Path) -> None:
    """A run that is cut short may have changed a verdict that the last one listed."""
    path = folder / VERDICTS
    require_writable(path, lambda held: bool(_HEADING.match(held)), "a fleet's list of verdicts")
    with writing(path):
        path.unlink(missing_ok=True)


def write_verdicts(folder: Path, outcomes: Iterable[Outcome]) -> None:
    def lines() -> Iterator[bytes]:
        yield _line(Standing.__struct_fields__)
        for outcome in outcomes:
            yield _line(_inert(cell or "") for cell in msgspec.structs.astuple(outcome.standing))

    write_whole(folder / VERDICTS, lines())


def _line(cells: Iterable[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(cells)
    return line.getvalue().encode()


def _inert(cell: str) -> str:
    """A spreadsheet runs what starts like a formula, and in some locales starts a cell at each semicolon."""
    return re.sub(r'(^|;)(?=[ "]*[-=+@])', r"\1'", printable(cell, limits.PAGE_TEXT_CHARS))
