"""A watch in a terminal, in Prometheus's text, and as a command that runs on an alarm."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich import box
from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Verdict, verdict_of, worst
from gpuwitness.features.watch.alarm import THRESHOLD
from gpuwitness.features.watch.results import WatchedCard, WatchResult
from gpuwitness.views import prometheus
from gpuwitness.views.terminal import badge, details

_PREFIX = "gpuwitness_watch_"
_CARD_METRICS = {
    "rounds_total": ("rounds", "Rounds watched."),
    "on_time_rounds_total": ("on_time", "Rounds that were proven by their deadline."),
    "alarms_total": ("alarms", "Alarms raised."),
    "score": ("score", f"The evidence toward an alarm, which is raised at {THRESHOLD}."),
    "round_seconds": ("last_round_s", "The last round, on the verifier's clock."),
    "deadline_seconds": ("deadline_s", "The last round's deadline."),
}


def table(result: WatchResult) -> Table:
    watched = f"{result.probe} for {result.elapsed_s:,.0f} s" + " (simulated)" * result.simulated
    caption = Text(f"{watched}\nLate rounds raise the score. The alarm is at {THRESHOLD}.")
    titles = ("Card", "Verdict", result.unit, "On time", "Last, s", "Deadline, s", "Score", "Alarms")
    shown = Table(*titles, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True, caption=caption)
    for card in result.cards:
        rate, last, limit = (
            f"{each:,.4g}" if each else "-" for each in (card.rate, card.last_round_s, card.deadline_s)
        )
        cells = rate, f"{card.on_time}/{card.rounds}", last, limit, f"{card.score:.1f}", str(card.alarms)
        shown.add_row(Text(str(card.index)), badge(card.verdict), *map(Text, cells))
    return shown


@details.register
def _(result: WatchResult) -> Iterator[RenderableType]:
    yield table(result)


def metrics(result: WatchResult) -> Iterator[prometheus.Metric]:
    host = {"target": result.target, "probe": result.probe, "simulated": str(result.simulated).lower()}
    cards = [(host | {"card": str(card.index), "name": card.name}, card) for card in result.cards]
    for name, (field, help) in _CARD_METRICS.items():
        samples = [(labels, value) for labels, card in cards if (value := getattr(card, field)) is not None]
        yield prometheus.Metric(
            f"gpuwitness_watch_{name}", help, samples, "counter" if name.endswith("_total") else "gauge"
        )
    codes = [(labels, card.verdict.exit_code) for labels, card in cards]
    yield prometheus.Metric("gpuwitness_watch_verdict", "The exit code of the card's verdict so far.", codes)
    yield prometheus.Metric(
        "gpuwitness_watch_gap_seconds_total", "Time unwatched.", [(host, result.gap_s)], "counter"
    )


def _split(command: str) -> list[str]:
    with contextlib.suppress(ValueError):
        if (words := shlex.split(command)) and shutil.which(words[0]):
            return words
    message = (
        f"--on-alarm takes a program and its arguments, with no shell; '{printable(command)}' cannot be run."
    )
    raise WitnessError("bad-usage", message)


def _run_alarm(words: list[str], facts: dict[str, str]) -> None:
    """The watch outlives its failure.

    Its output goes to stderr, since stdout is the result's. It goes by way of a file, or else a reader who
    has left would kill the command at its first word.
    """
    try:
        with tempfile.TemporaryFile() as said:
            try:
                subprocess.run(
                    words,
                    env=os.environ | facts,
                    stdin=subprocess.DEVNULL,
                    stdout=said,
                    stderr=said,
                    timeout=limits.ALARM_COMMAND_S,
                    check=True,
                )
            finally:
                said.seek(0)
                print(said.read(limits.KEPT_TEXT_BYTES).decode(errors="replace"), end="", file=sys.stderr)
    except (OSError, subprocess.SubprocessError) as error:
        print(f"The --on-alarm command failed: {printable(str(error))}", file=sys.stderr)


def _hosts_verdict(result: WatchResult) -> Verdict:
    return verdict_of(each for each in result.findings if each.card is None)


def _cause(result: WatchResult, card: WatchedCard) -> str:
    own = (each for each in result.findings if each.card in (None, card.index))
    return next((each.message for each in own if each.verdict is not Verdict.PASS), "")


@contextlib.contextmanager
def live(metrics_file: Path | None, on_alarm: str | None) -> Iterator[Callable[[WatchResult], None]]:
    """A table on a terminal; elsewhere a line when a card's verdict changes."""
    words = None if on_alarm is None else _split(on_alarm)
    if metrics_file:
        prometheus.require_replaceable(metrics_file, _PREFIX)
    console = Console(stderr=True)
    seen: dict[int, tuple[Verdict, int, bool]] = {}
    with (
        ThreadPoolExecutor(1) as commands,
        Live(Text("Reaching the host"), console=console, transient=True, redirect_stdout=False) as view,
    ):

        def update(result: WatchResult) -> None:
            if console.is_terminal:
                view.update(table(result))
            # What spoils the whole watch is told of once, under its first card, unless a card is to blame.
            blamed = [card for card in result.cards if card.verdict is not Verdict.PASS] or result.cards[:1]
            for card in result.cards:
                lost = not card.can_pass and card in blamed
                verdict = worst([card.verdict, _hosts_verdict(result)]) if lost else card.verdict
                before, seen[card.index] = seen.get(card.index), (verdict, card.alarms, lost)
                if before == seen[card.index]:
                    continue
                if lost and not (before and before[2]):
                    print(f"Card {card.index} can no longer pass. {_cause(result, card)}", file=sys.stderr)
                if card.rounds and not console.is_terminal:
                    print(f"Card {card.index} after round {card.rounds}: {verdict}", file=sys.stderr)
                if words and lost:
                    facts = {
                        "CARD": str(card.index),
                        "VERDICT": verdict.value,
                        "RECORD": result.record or "",
                    }
                    commands.submit(
                        _run_alarm, words, {f"GPUWITNESS_{key}": text for key, text in facts.items()}
                    )
            try:
                if metrics_file:
                    prometheus.require_replaceable(metrics_file, _PREFIX)
                    prometheus.write(metrics_file, metrics(result))
            except WitnessError as error:  # A week's watch is worth more than one scrape.
                print(error, file=sys.stderr)

        yield update
