"""A job's private copy-on-write view of the files. The library in native/view keeps it."""

import ctypes
import functools
import importlib
import importlib.util
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpuwitness.core.errors import WitnessError

PRELOAD = "DYLD_INSERT_LIBRARIES" if sys.platform == "darwin" else "LD_PRELOAD"
_PATH_BYTES = 8192
_entered = False


def protected() -> bool:
    """Whether this process is a job, or a fork of one, whose view has been seen to work."""
    return _entered


def library() -> str:
    spec = importlib.util.find_spec("gpuwitness.runtime._view")
    if not spec or not spec.origin:
        raise WitnessError("no-protection", "gpuwitness lacks its library _view.so; install it again.")
    return spec.origin


@contextmanager
def scratch_folder(writable: Sequence[str]) -> Iterator[Path]:
    """Holds all that the job writes."""
    for folder in writable:
        Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpuwitness-", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        (scratch / "files").mkdir()
        (scratch / "files").chmod(0o755 | stat.S_ISVTX)
        # The loader would split the library's own path at any space in it.
        (scratch / "view.so").symlink_to(library())
        yield scratch


def preloading(scratch: Path, variables: Mapping[str, str]) -> dict[str, str]:
    return {PRELOAD: ":".join(filter(None, [str(scratch / "view.so"), variables.get(PRELOAD)]))}


def enter(scratch: Path, writable: Sequence[str]) -> None:
    """From here on, this process and its children see the view."""
    global _entered
    os.environ["GPUWITNESS_VIEW"] = str(scratch)
    os.environ["GPUWITNESS_VIEW_WRITABLE"] = "".join(f"{folder}\n" for folder in writable)
    view = ctypes.CDLL(library())
    view.gpuwitness_view_start()
    canary = f"{scratch.name}.canary"
    os.close(os.open(scratch / "files" / canary, os.O_CREAT | os.O_WRONLY))
    if not Path("/", canary).exists():
        raise WitnessError(
            "no-protection",
            f"The script was not run, since {sys.executable} did not load {scratch / 'view.so'}, which keeps "
            "your files from it. Use a dynamically linked Python, and a TMPDIR with no space or colon in it.",
        )
    Path("/", canary).unlink()
    _redirect_safetensors(view)
    _entered = True


def _redirect_safetensors(view: ctypes.CDLL) -> None:
    """It moves a finished file into place by a system call of its own, which the library cannot see."""
    if not importlib.util.find_spec("safetensors"):
        return

    def serialize_file(
        stock: Callable[..., Any], tensors: Any, filename: Any, *args: Any, **kwargs: Any
    ) -> Any:
        real = ctypes.create_string_buffer(_PATH_BYTES)
        failed = view.gpuwitness_view_replace(os.fsencode(filename), real)
        return stock(tensors, filename if failed else os.fsdecode(real.value), *args, **kwargs)

    importlib.import_module("safetensors")
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "safetensors" and (stock := vars(module).get("serialize_file")):
            vars(module)["serialize_file"] = functools.partial(serialize_file, stock)


def abandon(scratch: Path) -> None:
    """Removes the view from inside. Other threads go on seeing it, and so still reach no real file."""
    ctypes.CDLL(library()).gpuwitness_view_leave()
    shutil.rmtree(scratch, ignore_errors=True)
