"""Reads a hosts file: one target a line, or a table as a spreadsheet saves it."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from gpuwitness import catalog
from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.files import read_bounded
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding
from gpuwitness.features.fleet.table import ABOUT_CARDS, BadLine, Header, Row, find_header, rows
from gpuwitness.hosts import sim
from gpuwitness.hosts.targets import Simulated, Ssh, Target, is_target, parse_target

_SPACE = r"[\s,;|]+"
_EMPTY = re.compile(r'[\s,;|"\x1a]*(#.*)?')
_QUOTED = re.compile(r'"((?:[^"]|"")*)"(.*)')
_COUNTED = re.compile(r"[1-9]\d? ?[x\xd7] ?[a-z]", re.IGNORECASE)
_FEW = re.compile("[2-9]|1[0-6]")  # Cards in one host, where more is likelier their memory.
_HEADER_LINES = 20
_FORM = (
    "The file must be plain text: one target a line, or a table under a header such as name,target,expect, "
    "with no # before it and commas, semicolons, tabs or bars between."
)
_expectation = functools.lru_cache(1024)(catalog.parse_expect)


class Listing(msgspec.Struct, frozen=True):
    line: int
    target: str
    """As written, so it can hold a secret."""
    expect: str | None
    name: str | None = None

    @property
    def label(self) -> str:
        return parse_target(self.target).label

    @property
    def simulated(self) -> bool:
        return isinstance(parse_target(self.target), Simulated)

    @property
    def expected(self) -> catalog.Expectation | None:
        return None if self.expect is None else _expectation(self.expect)

    @property
    def place(self) -> Target:
        place = parse_target(self.target)
        return msgspec.structs.replace(place, host=place.host.lower()) if isinstance(place, Ssh) else place

    @property
    def sold(self) -> tuple[int | None, list[str]] | None:
        expected = self.expected
        return (expected.count, [model.name for model in expected.models]) if expected else None

    @property
    def meaning(self) -> str:
        """The same for two spellings of one listing."""
        return msgspec.json.encode([self.place, self.place.label, self.sold, self.name]).decode()


def read_listings(path: Path, expect: str | None = None) -> tuple[list[Listing], list[Finding]]:
    """Every line is checked before any host is reached. `expect` is for the lines that have none."""
    if expect is not None:
        _expectation(expect)
    lines, notes = _lines(path), list[Finding]()
    listings, seen, repeats = list[Listing](), dict[object, Listing](), []
    try:
        for listing in _listed(lines, expect, notes):
            listing = _checked(
                msgspec.structs.replace(listing, expect=listing.expect or expect), not listings
            )
            # Checked beside itself, an honest host would prove half of what it has.
            first = seen.setdefault((listing.place, listing.name), listing)
            if first is listing or listing.simulated:
                listings.append(listing)
            elif first.sold == listing.sold:
                repeats.append(listing.line)
            else:
                raise BadLine(
                    listing.line, f"line {first.line} has the same host with other cards; keep one."
                )
    except BadLine as error:
        raise _bad(path, f"line {error.args[0]}: {error.args[1]}") from None
    if not listings:
        raise _bad(path, "it names no host; write one target a line, such as ssh://user@host 8xH100.")
    if repeats:
        message = f"Lines that repeat an earlier one were left out: {len(repeats)}, from line {repeats[0]}."
        notes.append(Finding("repeated-hosts", message))
    return listings, notes


def _bad(path: Path, problem: str) -> WitnessError:
    return WitnessError("bad-hosts", f"Cannot use the hosts file {path}: {problem}")


def _lines(path: Path) -> list[str]:
    try:
        text = read_bounded(path, limits.HOSTS_FILE_BYTES).decode()
    except OSError as error:
        raise _bad(path, f"{error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise _bad(path, "it is not UTF-8 text; save it as UTF-8, or from a spreadsheet as 'CSV UTF-8'.")
    # Files that were joined keep each one's byte order mark.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
    if text.count("\n") > limits.HOSTS_FILE_LINES:
        raise _bad(path, f"it is too long; split it into files of under {limits.HOSTS_FILE_LINES:,} lines.")
    lines = text.split("\n")
    for at, line in enumerate(lines):
        if len(line) > limits.TARGET_CHARS:
            lines[at] = line.strip(" \xa0")
        if len(lines[at]) > limits.HOSTS_LINE_CHARS:
            raise _bad(
                path, f"line {at + 1}: it is too long, at over {limits.HOSTS_LINE_CHARS:,} characters."
            )
    return lines


def _checked(listing: Listing, is_first: bool) -> Listing:
    try:
        place = parse_target(listing.target)
        if isinstance(place, Simulated) and place.name not in sim.CASES:
            sim.open_host(place.name)
        listing.expected  # noqa: B018 (read, to be refused now)
    except WitnessError as error:
        problem = error.message.replace("--expect", "the expectation")
        # Where not even the first is a target, the fault is likelier in the whole file's form.
        advice = f" {_FORM}" if is_first and not is_target(listing.target) else ""
        raise BadLine(listing.line, problem + advice) from None
    return listing


def _listed(lines: Sequence[str], expect: str | None, notes: list[Finding]) -> Iterator[Listing]:
    if not (header := find_header(_head(lines))):
        return _plain(lines)
    if not header.is_a_heading:
        return _rows(lines, header, expect, notes)
    heading = lines[header.line - 1]
    return _plain(["" if at < header.line or line == heading else line for at, line in enumerate(lines)])


def _head(lines: Sequence[str]) -> Sequence[str]:
    """The lines that may hold a header: up to the first that starts like a target, as "ssh command" does."""
    for number, line in enumerate(lines[:_HEADER_LINES], 1):
        if not _EMPTY.fullmatch(line) and is_target(_split(line)[0]):
            return lines[:number]
    return lines[:_HEADER_LINES]


def _rows(
    lines: Sequence[str], header: Header, expect: str | None, notes: list[Finding]
) -> Iterator[Listing]:
    notes += header.notes(expect is not None)
    hidden, unheld = [], []
    for row in rows(lines, header):
        if not row.commented:
            listing = _row(row.line, row.cells, expect)
            _refuse_unread_cards(row, listing.expect)
            if not listing.expect and "expect" in row.cells:
                unheld.append(row.line)
            yield listing
        elif is_target(row.cells["target"]):
            hidden.append(row.line)
    if unheld:
        message = (
            f"Rows that name no cards are held to the host's word: {len(unheld)}, from line {unheld[0]}."
        )
        notes.append(Finding("nothing-expected", message))
    if hidden:
        message = f"Hosts whose row starts with # were left out: {len(hidden)}, from line {hidden[0]}."
        notes.append(Finding("commented-hosts", message))


def _row(line: int, cells: dict[str, str], default: str | None) -> Listing:
    if not cells["target"]:
        raise BadLine(line, "its target is empty; fill it in, or remove the line.")
    sold, count = cells.get("expect") or default, re.sub(r"[.,]0{1,2}$", "", cells.get("count", ""))
    if count and not (count.isdecimal() and len(count) < 10):
        raise BadLine(line, f"its count of cards is '{printable(count, 40)}'; write a whole number.")
    if count and not sold:
        raise BadLine(line, "it gives a count of cards but no model; add one in a column named 'expect'.")
    if "count" in cells and not count and sold and not _count(sold):
        raise BadLine(line, "its count is empty, so any number of cards would pass; fill it in.")
    if count and sold:
        counted = _count(sold)
        if counted not in (None, int(count)):
            raise BadLine(line, f"it expects {counted} cards, but its count is {count}; mend one.")
        sold = sold if counted else f"{count}x {sold}"
    return Listing(line, cells["target"], sold, printable(cells.get("name", "")) or None)


def _refuse_unread_cards(row: Row, sold: str | None) -> None:
    """With its model or count passed over, one card could pass for eight."""
    for title, cell in row.unread:
        if ABOUT_CARDS.search(title) and _FEW.fullmatch(cell) and not _count(sold):
            column = "count"
        elif not (cell.isdecimal() or row.cells.get("expect") or (title and sold)) and catalog.find_expect(
            cell
        ):
            column = "expect"
        else:
            continue
        shown = printable(cell, 40)
        raise BadLine(
            row.line, f"if '{shown}' is what was sold, title its column '{column}'; else remove it."
        )


def _plain(lines: Sequence[str]) -> Iterator[Listing]:
    for number, line in enumerate(lines, 1):
        if _EMPTY.fullmatch(line):
            continue
        target, expect = _split(line)
        if not target:
            raise BadLine(number, f"no target stands in its first {limits.HOSTS_LINE_WORDS} words. {_FORM}")
        if not expect and _may_end_in_cards(line, target):
            raise BadLine(
                number,
                "its end could be the command's or the cards expected; put the target in double quotes.",
            )
        yield Listing(number, target, expect or None)


def _split(line: str) -> tuple[str, str]:
    """A target can hold spaces and commas, so it ends where its own form says that it can."""
    line = line.strip(" \t\xa0,;|")
    if len(line) > limits.TARGET_CHARS:
        return line, ""
    if quoted := _QUOTED.fullmatch(line):
        return quoted[1].replace('""', '"'), _tail(quoted[2])
    command = line.lower().startswith("exec:")
    gaps = re.finditer(_SPACE, line)
    if command:  # A space alone parts its words.
        gaps = (gap for gap in gaps if re.search("[\t,;|]", gap[0]) or line.startswith("#", gap.end()))
    for count, gap in enumerate(gaps):
        if count == limits.HOSTS_LINE_WORDS:
            return "", ""
        target, rest = line[: gap.start()], line[gap.end() :]
        if not rest.startswith("-") and is_target(target):
            return target, _tail(rest)
    return line, ""


def _tail(text: str) -> str:
    return text.partition("#")[0].strip(' \t\xa0,;|"')


def _count(sold: str | None) -> int | None:
    found = catalog.find_expect(sold or "")
    return found.count if found else None


def _may_end_in_cards(line: str, target: str) -> bool:
    """As in `exec:./attach --machine 4090`."""
    if not line.strip().lower().startswith("exec:"):
        return False
    words = target.split()[1:]
    ends = [" ".join(words[-count:]) for count in range(1, min(len(words), 4) + 1)]
    return any(catalog.find_expect(end) or _COUNTED.match(end) for end in ends)
