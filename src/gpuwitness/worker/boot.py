"""The first file to run on a host. It makes the rest of the worker importable from memory, and serves.

It runs before its package exists, so it imports nothing from it at the top.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import os
import sys
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NoReturn

PACKAGE = "gpuwitness.worker"


class _FromMemory(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Comes before any gpuwitness that the host has installed, so that both ends always match."""

    def __init__(self, files: dict[str, str], alone: bool) -> None:
        """Unless it is `alone`, what was not sent comes from the installed package."""
        self._files = {f"<gpuwitness>/{name}": text for name, text in files.items()}
        self._alone = alone
        if alone:
            for folder in {str(folder) for path in self._files for folder in PurePosixPath(path).parents}:
                self._files.setdefault(f"{folder}/__init__.py", "")

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name.partition(".")[0] != "gpuwitness":
            return None
        try:
            self.get_filename(name)
        except ModuleNotFoundError:
            if self._alone:
                raise
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=self.is_package(name))

    def get_filename(self, name: str | None = None) -> str:
        stem = "/".join(["<gpuwitness>", *str(name).split(".")[1:]])
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if path in self._files:
                return path
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def get_data(self, path: str) -> bytes:
        return self._files[path].encode()


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """Moves the link off the standard streams, where any library, in Python or in C, may print.

    Errors go nowhere as well, because terminals and some relays mix them into the output.
    """
    reader, writer = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    sys.stdout = sys.stderr = os.fdopen(nowhere, "w", encoding="utf-8", errors="replace")
    return reader, writer


def main(bundle: dict[str, Any], token: str) -> NoReturn:
    simulate = bundle["simulate"]
    sys.meta_path.insert(0, _FromMemory(bundle["files"], alone=simulate is None))
    reader, writer = _take_streams()
    try:
        loop = importlib.import_module(f"{PACKAGE}.loop")
        vars(importlib.import_module("gpuwitness.cuda.sources"))["bundled"] = bundle["kernels"]
        sim = None if simulate is None else importlib.import_module("gpuwitness.hosts.sim")
    except Exception as error:
        reason = repr(error).replace(">", "")[:200]
        writer.write(f"<{token}:no-import {reason}>".encode("ascii", "replace"))
        os._exit(1)

    def open_host() -> Any:
        # The back end loads with the first request, so that its failure is a reply like any other.
        if sim is not None:
            return sim.open_host(simulate)
        return importlib.import_module(f"{PACKAGE}.{bundle['entry']}").open_host()

    writer.write(f"<{token}:serving>".encode())
    try:
        loop.serve(reader, writer, open_host)
    finally:
        os._exit(0)  # An orderly exit could wait for a kernel. The driver frees the card of a dead process.
