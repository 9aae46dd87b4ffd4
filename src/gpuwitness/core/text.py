"""Text for messages. A host's or a record's stays text."""

from gpuwitness.core import limits


def printable(text: str, most: int = limits.TEXT_CHARS) -> str:
    """One line of bounded length, with no control, escape or direction-changing characters."""
    line = " ".join(text[: 4 * most].split())
    line = "".join(char if char.isprintable() else "\N{REPLACEMENT CHARACTER}" for char in line)
    return line if len(line) <= most else line[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"


def counted(count: int, thing: str) -> str:
    """Such as "1 step" and "2,000 steps"."""
    return f"{count:,} {thing}{'s' * (count != 1)}"
