"""Runs a list of checks, each under a time limit and with its own log, and prints their table."""

import argparse
import asyncio
import contextlib
import os
import re
import shlex
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_FIGURE_CHARS = 160


def last_line(printed: str) -> str:
    return (printed.strip().splitlines() or [""])[-1]


class Check(NamedTuple):
    name: str
    commands: str
    """Python's arguments, run from the repository's root. Commands on further lines follow in turn.

    `{out}` is a path for this check alone, to which a suffix may be added, and `{folder}` is the run's.
    """
    figure: Callable[[str], str] = last_line
    """From what the last command printed. It raises if that is not what was due."""
    timeout_s: float = 90


class Outcome(NamedTuple):
    name: str
    word: str
    elapsed_s: float
    figure: str

    def __str__(self) -> str:
        return f"{self.name:<24}{self.word:<9}{self.elapsed_s:>7.1f}  {self.figure[:_FIGURE_CHARS]}"


async def _call(arguments: list[str], stem: Path, environment: dict[str, str]) -> int:
    with Path(f"{stem}.out").open("wb") as printed, Path(f"{stem}.log").open("ab") as log:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, *arguments),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=printed,
            stderr=log,
            cwd=ROOT,
            env=environment,
            start_new_session=True,
        )
    try:
        return await process.wait()
    finally:
        # Whatever it started goes with it, or the next check would not have the card to itself.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def _run(check: Check, folder: Path, environment: dict[str, str]) -> Outcome:
    stem, started_s = folder / re.sub(r"\W+", "-", check.name), time.monotonic()

    def text(suffix: str) -> str:
        return Path(f"{stem}{suffix}").read_text(errors="replace")

    try:
        async with asyncio.timeout(check.timeout_s):
            for command in check.commands.strip().splitlines():
                arguments = [word.format(out=stem, folder=folder) for word in shlex.split(command)]
                if code := await _call(arguments, stem, environment):
                    break
        if code:
            word, figure = "FAILED", f"exit {code}: {last_line(text('.out')) or last_line(text('.log'))}"
        else:
            word, figure = "ok", check.figure(text(".out"))
    except TimeoutError:
        word, figure = "TIMEOUT", last_line(text(".log"))
    except Exception as error:
        word, figure = "FAILED", f"{type(error).__name__}: {error}"
    outcome = Outcome(check.name, word, time.monotonic() - started_s, figure)
    print(outcome, flush=True)
    return outcome


async def _run_all(alone: Sequence[Check], together: Sequence[Check], folder: Path) -> list[Outcome]:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    environment = os.environ | {"GPUWITNESS_HOME": str(folder / "home")}
    outcomes = [await _run(check, folder, environment) for check in alone]
    # Side by side, each process's own threads would only fight over the cores.
    environment |= {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    return outcomes + await asyncio.gather(*(_run(check, folder, environment) for check in together))


def main(alone: Sequence[Check], together: Sequence[Check], arguments: Sequence[str] | None = None) -> int:
    """Runs each of `alone` in turn, and then all of `together` at once. Gives the exit code."""
    parser = argparse.ArgumentParser("scripts/card", description="Runs every check that needs a real card.")
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder for the logs and records")
    parser.add_argument("-k", default="", metavar="PATTERN", help="only names with this text, or ONE|OTHER")
    options = parser.parse_args(arguments)
    names, wanted = [check.name for check in (*alone, *together)], options.k.lower().split("|")
    alone, together = (
        [check for check in checks if any(text.strip() in check.name.lower() for text in wanted)]
        for checks in (alone, together)
    )
    if not (alone or together):
        parser.error(f"no check is named like '{options.k}'; there are: {', '.join(names)}")
    folder = (options.out or ROOT / "build" / time.strftime("card-%Y%m%d-%H%M%S")).resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            parser.error(f"{folder} is not empty; name a new folder")
    except OSError as error:
        parser.error(f"cannot use {folder}: {error.strerror}")

    started_s, heading = time.monotonic(), f"{'check':<24}{'outcome':<9}{'seconds':>7}  figure"
    print(heading, flush=True)
    try:
        outcomes = asyncio.run(_run_all(alone, together, folder))
    except (asyncio.CancelledError, KeyboardInterrupt):
        parser.exit(2, f"Stopped. The logs so far are in {folder}.\n")
    held = sum(outcome.word == "ok" for outcome in outcomes)
    total = f"{held} of {len(outcomes)} held, in {time.monotonic() - started_s:.0f} s."
    (folder / "table.txt").write_text("".join(f"{line}\n" for line in (heading, *outcomes, total)))
    print(f"{total} Logs and records are in {folder}.")
    return int(held < len(outcomes))
