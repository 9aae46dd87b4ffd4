"""Runs a script's text in this process, as `python script` would."""

import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.refusal import Refusal
from gpuwitness.core.text import counted, printable
from gpuwitness.runtime.pins.workers import seed_globals
from gpuwitness.runtime.ranks import variables


class Stop(BaseException):
    """Ends the script where it stands. Not an Exception, so that the script's own handlers let it by."""


def run_main(
    path: Path,
    arguments: Sequence[str],
    steps: Callable[[], int],
    refusal: Callable[[], WitnessError | None] = lambda: None,
) -> bool:
    """Whether the script came to its end, and was not stopped.

    What it raises becomes a WitnessError that says after how many `steps`, unless a `refusal` caused it.
    """
    try:
        with _as_main(path, arguments), _ending_children():
            runpy.run_path(str(path), run_name="__main__")
    except Stop:
        return False
    except (WitnessError, Refusal):
        raise
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code:
            raise refusal() or _scripts_own(error, path, steps()) from None
    return True


@contextmanager
def _ending_children() -> Iterator[None]:
    """A child of `os.fork` that comes to the script's end must not go on to do its parent's work too."""
    process, status = os.getpid(), 1
    try:
        yield
        status = 0
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
        raise
    except Exception:
        if os.getpid() != process:
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != process:
            sys.stderr.flush()
            os._exit(status)


@contextmanager
def _as_main(path: Path, arguments: Sequence[str]) -> Iterator[None]:
    """As `python script` would have it, but seeded, in case the script is not, and printing to stderr."""
    seed_globals()
    before = set(sys.modules)
    # Its children and its native code print to the descriptor.
    sys.stdout.flush()
    printed_to = os.dup(1)
    os.dup2(2, 1)
    try:
        with mock.patch.multiple(
            sys, argv=[str(path), *arguments], path=[str(path.parent), *sys.path], stdout=sys.stderr
        ):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(printed_to, 1)
        os.close(printed_to)
        # So that another run in this process reads, and notes, the script's own modules anew.
        for name in set(sys.modules) - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if file.startswith(str(path.parent / name.partition(".")[0])):
                del sys.modules[name]


def _scripts_own(error: BaseException, path: Path, steps: int) -> WitnessError:
    if isinstance(error, FileNotFoundError) and error.filename:
        return WitnessError("missing-file", f"The script needs the file {printable(str(error.filename))}.")
    if isinstance(error, KeyError) and str(error).strip("'") in variables.NAMES:
        message = f"The script reads {error} from its environment, as torchrun sets it; give --ranks N."
        return WitnessError("no-ranks", message)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != str(path):
        frames = frames.tb_next
    if not isinstance(error, SystemExit):
        traceback.print_exception(type(error), error, frames)
    what = printable(f"{type(error).__name__}: {error}")
    return WitnessError(
        "script-error", f"The script {path.name} raised {what}, after {counted(steps, 'step')}."
    )
