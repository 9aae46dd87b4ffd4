"""A hosts file that has a header, as a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwitness.core import limits
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding

# Each column's titles. Where a table has two of them, the earlier one counts.
_COLUMNS = {
    "target": "target targets sshcommand ssh address url host hosts hostname",
    "expect": "expect expected expectation gpumodel gputype gpuname model gpu card gpus cards",
    "count": "count gpucount quantity qty",
    "name": "name listing listingid id label",
    "login": "port sshport user username",
}
_NUMBER = r"(?:#|n|no|nr|num|number|count|qty|quantity)"
_OF_CARDS = re.compile(rf"{_NUMBER}(?:of)?(?:gpu|card)s?|(?:gpu|card)s?{_NUMBER}")
_SEPARATORS = ",;\t|"
_COMMENT = re.compile(r"#(?![0-9]|[A-Z/0]+[!?]$|N/A$)")  # Not a name such as #4711, nor a formula's error.


class BadLine(Exception):
    """A line's number, and what to do about it."""


class Row(NamedTuple):
    line: int
    cells: dict[str, str]
    """By column."""
    commented: bool


class Header(NamedTuple):
    line: int
    separator: str
    titles: list[str]

    @property
    def plain(self) -> list[str]:
        bare = (re.sub(r"[^\w#]|_", "", title.lower()) for title in self.titles)
        return ["gpucount" if _OF_CARDS.fullmatch(each) else each.replace("#", "") for each in bare]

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
            if re.search("gpu|card", title) and not expecting and "expect" not in columns:
                raise BadLine(
                    self.line, f"if {shown} holds the cards sold, title it 'expect'; else remove it."
                )
        return [Finding("unused-columns", printable(f"Not read: {', '.join(unused)}."))] if unused else []


def find_header(lines: Sequence[str]) -> Header | None:
    """The line that names the most columns. What stands above it is a title, even if that is "Hosts"."""
    headers = []
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            titles = next(csv.reader([line[: limits.TARGET_CHARS]], delimiter=separator), [])
            commented = re.match(r"\s*#", line) and (len(titles) < 2 or re.match(r"\s*#+ (?!of )", line))
            if not commented and (header := Header(number, separator, titles)).found()["target"]:
                headers.append(header)
    return max(headers, key=lambda each: (sum(map(bool, each.found().values())), each.line), default=None)


def rows(lines: Sequence[str], header: Header) -> Iterator[Row]:
    above, separator, titles = header
    reader = csv.reader((line + "\n" for line in lines[above:]), delimiter=separator, skipinitialspace=True)
    width = max(at for at, title in enumerate(titles, 1) if title.strip())
    line, columns = above + 1, header.columns()
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if "".join(cells).strip("\x1a") and row != titles:
                commented = bool(_COMMENT.match(cells[0]))
                if any(cells[width:]) and not commented:
                    raise BadLine(
                        line, f"it has more cells than the header; quote any that holds {separator!r}."
                    )
                if "".join(lines[line - 1 : above + reader.line_num]).count('"') % 2 and not commented:
                    raise BadLine(line, "a quote is not closed.")
                yield Row(
                    line, {column: "".join(cells[at : at + 1]) for column, at in columns.items()}, commented
                )
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"it is not CSV ({error}); look for a quote that is not closed.") from None
