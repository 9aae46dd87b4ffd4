"""Brings what a protected job wrote into the real folders, without changing a file that is there."""

import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from gpuwitness.core.errors import WitnessError

# How native/view marks a link that stands for an unchanged real file.
_MARK = "/././."


class Keeping:
    """A new file takes its place. One that would replace another goes under `aside`, and is listed."""

    def __init__(self, aside: Path) -> None:
        self.aside, self._working = aside.absolute(), Path.cwd()
        self.set_aside: list[Path] = []
        """From `aside`."""

    def take(self, upper: Path) -> None:
        """`upper` is the layer of the view that holds the job's writes."""
        try:
            for written in _written(upper):
                self._place(written, "/" / written.relative_to(upper))
        except OSError as error:
            message = f"Cannot keep the script's file {error.filename}: {error.strerror}."
            raise WitnessError("unwritable", message) from None

    def _place(self, written: Path, real: Path) -> None:
        folder = written.is_dir() and not written.is_symlink()
        blocked = any(os.path.lexists(each) and not each.is_dir() for each in real.parents)
        if blocked or os.path.lexists(real):
            if folder or "__pycache__" in real.parts or _same(written, real):
                return
            name = real.relative_to(self._working if real.is_relative_to(self._working) else "/")
            if not self.set_aside:
                self._make_aside()
            self.set_aside.append(name)
            real = self.aside / name
        real.parent.mkdir(parents=True, exist_ok=True)
        if folder:
            real.mkdir(written.stat().st_mode & 0o777)
        else:
            shutil.move(written, real)

    def _make_aside(self) -> None:
        first, number = self.aside, 1
        while os.path.lexists(self.aside):
            number += 1
            self.aside = Path(f"{first}-{number}")
        self.aside.mkdir()


def _written(folder: Path) -> Iterator[Path]:
    """Each folder comes before what it holds."""
    for path in sorted(folder.iterdir()):
        if path.is_symlink():
            if not os.readlink(path).startswith(_MARK):  # noqa: PTH115  # A Path would drop the mark.
                yield path
        elif path.is_dir():
            yield path
            yield from _written(path)
        elif path.is_file():
            yield path


def _same(written: Path, real: Path) -> bool:
    if written.is_symlink() or real.is_symlink():
        return written.is_symlink() and real.is_symlink() and written.readlink() == real.readlink()
    return real.is_file() and filecmp.cmp(written, real, shallow=False)
