"""Where a user's key and cards are kept."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

_VARIABLE = "GPUWITNESS_HOME"


def home() -> Path:
    return Path(os.environ.get(_VARIABLE) or platformdirs.user_data_dir("gpuwitness"))


def without_home(text: str) -> str:
    """For text that may be published. A home folder's path holds its user's name."""
    for folder, shown in ((home(), f"${_VARIABLE}"), (os.path.expanduser("~"), "~")):  # noqa: PTH111
        if os.path.isabs(folder) and (path := os.fspath(folder).rstrip("/")):  # noqa: PTH117
            text = re.sub(rf"(?<![\w.-]){re.escape(path)}(?![\w-])", shown, text)
    return text


@contextmanager
def temporary_home() -> Iterator[Path]:
    """Gives the whole process an empty home, so that it leaves no key or card behind."""
    before = os.environ.get(_VARIABLE, "")
    with tempfile.TemporaryDirectory() as folder:
        os.environ[_VARIABLE] = folder
        try:
            yield Path(folder)
        finally:
            os.environ[_VARIABLE] = before
