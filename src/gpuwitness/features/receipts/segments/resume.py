"""Lets an interrupted `predict` or `replay` go on from its last state."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.progress import Progress
from gpuwitness.evidence import sealing
from gpuwitness.features.receipts.receipt import (
    EVENTS,
    NAME_OF,
    Event,
    File,
    Library,
    Names,
    Saved,
    Setup,
    read_receipt,
)
from gpuwitness.features.receipts.segments.resume_folder import ResumeFolder
from gpuwitness.features.receipts.segments.stepper import Stepper
from gpuwitness.features.receipts.segments.store import Store, unsuited

PERIOD_S = 60.0
"""The most work that an interruption costs, beside the step in hand."""

Emit = Callable[[Event], None]


class _Notes(msgspec.Struct):
    states: list[Saved]
    events: list[tuple[str, Any]]


def _inputs(events: list[Event]) -> set[Event]:
    return {event for event in events if isinstance(event, File | Library)}


class _Attempt:
    """Tells `emit` nothing until the old run's last state is in place, so it can be given up till then."""

    def __init__(self, desk: ResumeFolder, notes: _Notes, emit: Emit, progress: Progress) -> None:
        self._progress = progress
        self._desk, self._emit, self._states = desk, emit, list(notes.states)
        self._earlier: list[Event] = [msgspec.convert(value, EVENTS[name]) for name, value in notes.events]
        self._events: list[Event] = []
        self._store, self._saved_s = Store(desk.folder), time.monotonic()
        self._goal = notes.states[-1].step if notes.states else 0
        self.catching_up = self._goal > 0
        self.stepper = Stepper(
            self._store,
            self._reached,
            known=notes.states,
            starts=[self._goal],
            due=self._due,
            unsaved=self._unsaved,
        )

    def _unsaved(self, error: WitnessError) -> None:
        """A later state would be of no use without this one's reads."""
        self._saved_s = math.inf
        self._progress(f"{error.message} The run goes on, but saves no more for resuming", 0, 1)

    def _due(self, step: int) -> bool:
        return time.monotonic() - self._saved_s >= PERIOD_S

    def see(self, event: Event) -> None:
        if isinstance(event, Names):
            before = (each for each in reversed(self._events) if isinstance(each, Names))
            if event == next(before, None):
                return
        self._events.append(event)
        if not self.catching_up:
            self._emit(event)

    def _reached(self, saved: Saved) -> None:
        if saved.step > self._goal:
            self._states.append(saved)
            self._desk.write(_Notes(self._states, [(NAME_OF[type(each)], each) for each in self._events]))
            self._store.keep_only_the_last_state()
        elif saved.step == self._goal:
            # It may read more now: what it wrote before the interruption.
            if not _inputs(self._events) >= _inputs(self._earlier):
                raise unsuited("its files or libraries have changed")
            self.catching_up, self._events = False, []
            for event in self._earlier:
                self.see(event)
        self._saved_s = time.monotonic()


def resumed(desk: ResumeFolder, run: Callable[[Stepper, Emit], None], emit: Emit, progress: Progress) -> None:
    if notes := desk.read(_Notes):
        progress(f"Resuming after step {notes.states[-1].step}", 0, notes.states[-1].step)
        attempt = _Attempt(desk, notes, emit, progress)
        try:
            run(attempt.stepper, attempt.see)
        except WitnessError:
            if not attempt.catching_up:
                raise
        if not attempt.catching_up:
            return
        progress("The run is no longer the one that was interrupted, so it starts again", 0, 1)
    attempt = _Attempt(desk, _Notes([], []), emit, progress)
    run(attempt.stepper, attempt.see)


def clear_the_way(desk: ResumeFolder, out: Path, setup: Setup) -> None:
    """Removes the unfinished receipt that this very run left at `out`, which it is about to write again."""
    if desk.read(_Notes) is None:
        return
    if Path(f"{out}{sealing.SUFFIX}").is_dir():
        sealing.seal_leftover(out)
    if out.is_file() and (old := read_receipt(out)).setup == setup and old.end is None:
        out.unlink()
