"""The entry point. Exit code 1 accuses a host, so nothing but the verdict `fail` may leave with it.

Python and Typer both use that code for their own troubles. Until the guard stands, only the standard library
is imported: a broken installation is such a trouble.
"""

import itertools
import json
import os
import sys
import traceback
from typing import NoReturn

from gpuwitness.views import streams

_ERROR, _INTERRUPTED = 2, 130


def main() -> NoReturn:
    # Or else NumPy's import leaves a thread spinning on every core for a tenth of a second.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    arguments = sys.argv[1:]
    as_json = "--json" in itertools.takewhile("--".__ne__, arguments)
    stdout = streams.guard()
    code = _ERROR
    try:
        code = _exit_code(arguments, as_json)
        sys.stdout.flush()
        if stdout and (reason := stdout.lost):
            code = _ERROR
            print(f"error: Cannot write the result: {reason}.", file=sys.stderr)
    except BaseException:  # Even telling of a crash has failed, as when memory has run out.
        code = _ERROR
    sys.exit(code)


def _exit_code(arguments: list[str], as_json: bool) -> int:
    try:
        return _run(arguments, as_json)
    except streams.Concluded as end:
        return end.status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BaseException as error:
        status = (error.code or 0) if isinstance(error, SystemExit) else None
        if isinstance(status, int) and (status in (0, _ERROR) or 128 < status < 256):  # Or a signal's.
            return status
        traceback.print_exc()
        _tell_of_crash(error, as_json)
        return _ERROR


def _run(arguments: list[str], as_json: bool) -> int:
    import typer

    from gpuwitness.cli import commands
    from gpuwitness.views import output

    try:
        sys.exit(commands.app(arguments, "gpuwitness", standalone_mode=not as_json))
    except typer.TyperException as error:
        output.refuse("bad-usage", error.format_message(), as_json)


def _tell_of_crash(error: BaseException, as_json: bool) -> None:
    advice = (
        "gpuwitness is not installed whole; install it again"
        if isinstance(error, ImportError)
        else "This is a bug in gpuwitness; please report it"
    )
    message = f"{advice}: {ascii(error)[:1000]}"
    if not as_json:
        print(f"error: {message}", file=sys.stderr)
        return
    finding = {"code": "internal-error", "message": message, "verdict": "error", "card": None}
    result = {"verdict": "error", "simulated": False, "findings": [finding], "record": None, "claims": []}
    print(json.dumps(result | {"signer": None, "recorded_verdict": None}))
