"""Writes a file that replaces nothing, and that exists only once it is whole."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from gpuwitness.core.errors import WitnessError


def write_new(path: Path, parts: Iterable[bytes]) -> None:
    """A kill leaves at most a hidden draft, which starts with a zero byte and so is no file of any format."""
    try:
        with tempfile.TemporaryDirectory(prefix=".gpuwitness-", dir=path.parent) as folder:
            draft, rest = Path(folder, "draft"), iter(parts)
            with draft.open("wb") as file:
                if first := next(rest, b""):
                    file.write(b"\0" + first[1:])
                file.writelines(rest)
                file.seek(0)
                file.write(first[:1])
                file.flush()
                os.fsync(file.fileno())
            path.open("xb").close()  # Claims the name, also where the disk has no hard links.
            draft.replace(path)
    except OSError as error:
        raise WitnessError("unwritable", f"Cannot write {path}: {error.strerror}; name a new file.") from None
