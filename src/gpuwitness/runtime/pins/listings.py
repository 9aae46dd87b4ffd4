"""Lists every folder in the order of its names. A file system's own order differs between machines."""

import glob
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self
from unittest import mock

_listdir, _scandir = os.listdir, os.scandir


def listdir(path: Any = None) -> list[Any]:
    return sorted(_listdir(path))


class _SortedScan:
    def __init__(self, path: Any = None) -> None:
        with _scandir(path) as entries:
            self._entries = iter(sorted(entries, key=lambda entry: entry.name))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


@contextmanager
def in_order() -> Iterator[None]:
    """glob, pathlib and os.walk all list through these two."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(os, listdir=listdir, scandir=_SortedScan))
        # Python 3.13's pathlib keeps a reference of its own.
        globber = getattr(glob, "_StringGlobber", None)
        if globber and vars(globber).get("scandir") and globber.scandir is _scandir:
            stack.enter_context(mock.patch.object(globber, "scandir", _SortedScan))
        yield
