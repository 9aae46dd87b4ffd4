"""A hosts file that has a header, as a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwitness.core import limits
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding
from gpuwitness.hosts.targets import is_target

# Each column's titles. Where a table has two of them, the earlier one counts.
_COLUMNS = {
    "target": "target targets sshcommand ssh address url host hosts hostname",
    "expect": "expect expected expectation gpumodel gputype gpuname model gpu card gpus cards",
    "count": "count gpucount quantity qty",
    "name": "name listing listingid id label",
    "login": "port sshport user username",
}
_NUMBER = r"(?:#|n|no|nr|num|number|count|qty|quantity|amount|total)"
_OF_CARDS = re.compile(
    rf"{_NUMBER}(?:of)?(?:gpu|card)s?|(?:gpu|card)s?(?:{_NUMBER}|per(?:host|node|machine|server|instance))"
)
ABOUT_CARDS = re.compile("gpu|card", re.IGNORECASE)
_SEPARATORS = ",;\t|"
_COMMENT = re.compile(r"#(?![0-9]|[A-Z/0]+[!?]$|N/A$)")  # Not a name such as #4711, nor a formula's error.
_FILLER = re.compile(r"[-:=\x1a]*")  # An empty row, or the rule under a Markdown header.


class BadLine(Exception):
    """A line's number, and what to do about it."""


class Row(NamedTuple):
    line: int
    cells: dict[str, str]
    """By column."""
    unread: list[tuple[str, str]]
    """Each other cell that is not empty, after its title."""
    commented: bool


class Header(NamedTuple):
    line: int
    separator: str
    titles: list[str]

    @property
    def plain(self) -> list[str]:
        bare = (re.sub(r"[^\w#]|_", "", title.lower()) for title in self.titles)
        return ["gpucount" if _OF_CARDS.fullmatch(each) else each.replace("#", "") for each in bare]

    @property
    def is_a_heading(self) -> bool:
        """One word, such as "Hosts", under which a line may go on past its target."""
        return not "".join(self.titles[1:]).strip()

    def found(self) -> dict[str, list[str]]:
        plain = self.plain
        return {
            column: [each for each in known.split() if each in plain] for column, known in _COLUMNS.items()
        }

    def columns(self) -> dict[str, int]:
        found, titles = self.found(), self.plain
        if found["login"]:
            raise BadLine(
                self.line, "put the user and the port in the target, as in ssh://user@host:22, not beside it."
            )
        if twice := next((each[0] for each in found.values() if each and titles.count(each[0]) > 1), None):
            raise BadLine(self.line, f"two columns are named '{twice}'; remove one.")
        columns = {column: titles.index(each[0]) for column, each in found.items() if each}
        # Beside a model, "GPUs" is their number.
        if "count" not in columns and (
            plural := [each for each in found["expect"][1:] if each.endswith("s")]
        ):
            columns["count"] = titles.index(plural[0])
        return columns

    def notes(self, expecting: bool) -> list[Finding]:
        """Refuses to pass over what may be the cards sold, unless a column or `expecting` gives them."""
        columns, plain = self.columns(), self.plain
        unused = {
            f"'{printable(self.titles[at], 40)}'": title
            for at, title in enumerate(plain)
            if title and at not in columns.values()
        }
        for shown, title in unused.items():
            if ABOUT_CARDS.search(title) and not expecting and "expect" not in columns:
                raise BadLine(
                    self.line, f"if {shown} holds the cards sold, title it 'expect'; else remove it."
                )
        return [Finding("unused-columns", printable(f"Not read: {', '.join(unused)}."))] if unused else []


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[: limits.TARGET_CHARS]], delimiter=separator), [])


def _holds_target(line: str, separator: str) -> bool:
    return any(map(is_target, _cells(line, separator)))


def find_header(lines: Sequence[str]) -> Header | None:
    """The line that names the most columns. What stands above it is a title, even if that is "Hosts"."""
    headers: dict[tuple[str, ...], Header] = {}
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            titles = _cells(line, separator)
            commented = re.match(r"\s*#", line) and (len(titles) < 2 or re.match(r"\s*#+ (?!of )", line))
            if not commented and (header := Header(number, separator, titles)).found()["target"]:
                headers.setdefault(tuple(titles), header)
    if not headers:
        return None
    header = max(headers.values(), key=lambda each: (sum(map(bool, each.found().values())), each.line))
    for number, line in enumerate(lines[: header.line - 1], 1):
        if not _COMMENT.match(line.lstrip()) and _holds_target(line, header.separator):
            raise BadLine(number, f"it holds a host, but the header is line {header.line}; put that first.")
    return header


def _records(lines: Sequence[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row under the header, after the number of its first line. No quote may hide a host."""
    first, taken, at = header.line + 1, list[str](), header.columns()["target"]

    def is_host(text: str) -> bool:
        return any(map(is_target, text.replace('"', "").split(header.separator)[at : at + 1]))

    def fed() -> Iterator[str]:
        for text in lines[header.line :]:
            if not taken and _COMMENT.match(text.lstrip()) and text.count('"') % 2:
                text = text.replace('"', "")
            taken.append(text)
            yield text + "\n"

    try:
        for row in csv.reader(fed(), delimiter=header.separator, skipinitialspace=True):
            if "".join(taken).count('"') % 2 or (len(taken) > 1 and sum(map(is_host, taken)) > 1):
                raise BadLine(first, "a quote is not closed.")
            yield first, [cell.strip() for cell in row]
            first += len(taken)
            taken.clear()
    except csv.Error as error:
        raise BadLine(first, f"it is not CSV ({error}); look for a quote that is not closed.") from None


def rows(lines: Sequence[str], header: Header) -> Iterator[Row]:
    titles, columns = [title.strip() for title in header.titles], header.columns()
    width = max(at for at, title in enumerate(titles, 1) if title)
    taken = set(columns.values())
    for line, cells in _records(lines, header):
        if _FILLER.fullmatch("".join(cells)) or cells == titles:
            continue
        commented = bool(_COMMENT.match(cells[0]))
        if any(cells[width:]) and not commented:
            advice = f"give each column a title, and quote any cell that holds {header.separator!r}"
            raise BadLine(line, f"it has more cells than the header; {advice}.")
        read = {column: "".join(cells[at : at + 1]) for column, at in columns.items()}
        unread = [(titles[at], cell) for at, cell in enumerate(cells[:width]) if cell and at not in taken]
        yield Row(line, read, unread, commented)
