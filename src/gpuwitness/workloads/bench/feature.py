"""The `bench` requests: acquire an output, commit to it, show parts of it, and make it again."""

from __future__ import annotations

import contextlib
import math
import platform
from typing import Any

from ...worker.shapes import TILE
from . import layout
from .jobs import JOBS
from .machine import Machine

Answer = tuple[dict[str, Any], bytes]

# Short enough for the driver to queue whole, so that the sensors are read while the card is busy.
_SOAK_BATCH_S = 0.05
_SAMPLE_S = 1.0
_SENSORS = ("sm_clock_mhz", "temperature_c", "power_w")


class Bench:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._owned = contextlib.ExitStack()

    def environment(self) -> Answer:
        return {"python": platform.python_version(), "system": platform.platform()}, b""

    def acquire(self, workload: str, seed: str, design: list[int], room: int, **shape: Any) -> Answer:
        """Runs once and keeps that output. `room` is how many differences from it can be listed."""
        self.release()
        machine, own = self._machine, self._owned.enter_context
        self._job = job = JOBS[workload](machine, self._owned, seed, design)
        job.set_up(**shape)
        self._first = job.matrix(job.out.rows, job.out.columns)
        self._tally = own(machine.alloc(layout.TALLY.size + room * layout.DIFFERENCE.size))
        self._digests = own(machine.digests(self._first))
        return {"one_chain": job.one_chain}, self._keep()

    def sketch(self, seed: str) -> Answer:
        """Must come before any further run, which would overwrite what the guards read."""
        return {}, self._job.sketch(bytes.fromhex(seed))

    def open(self, leaves: list[int]) -> Answer:
        first, parts = self._first, []
        for leaf in leaves:
            row, column = (TILE * at for at in divmod(leaf, first.columns // TILE))
            for line in range(row, row + TILE):
                parts.append(first.buffer.read(4 * (line * first.columns + column), 4 * TILE))
            parts.append(self._digests.path(leaf))
        return {}, b"".join(parts)

    def read(self, first_row: int, rows: int) -> Answer:
        row_bytes = 4 * self._first.columns
        return {}, self._first.buffer.read(first_row * row_bytes, rows * row_bytes)

    def repeat(self, batches: int, batch_s: float) -> Answer:
        """Times batches of bare calls. The last output of each is hashed and compared, off the clock."""
        job, calls = self._job, self._calls_in(batch_s)
        durations_s, bands = [], []
        with self._machine.digests(job.out) as digests:
            for batch in range(1, batches + 1):
                durations_s.append(self._time(calls))
                job.collect()
                bands.append(digests.bands())
                self._machine.compare(self._first.buffer, job.out.buffer, batch, self._tally)
        tally, listed = self._differences()
        return {"calls": calls, "durations_s": durations_s, **tally}, b"".join(bands) + listed

    def soak(self, duration_s: float) -> Answer:
        """One product after another, at the card's own pace and with no pauses, each compared whole."""
        machine, job, calls = self._machine, self._job, self._calls_in(_SOAK_BATCH_S)
        started_s = machine.finish()
        checks, time_s = 0, 0.0
        samples: list[dict[str, Any]] = []
        while time_s < duration_s:
            due_s, sensors = min(time_s + _SAMPLE_S, duration_s), None
            while sensors is None or time_s < due_s:
                for _ in range(calls):
                    checks += 1
                    job.run()
                    machine.compare(self._first.buffer, job.out.buffer, checks, self._tally)
                sensors = sensors or machine.status()
                time_s = machine.finish() - started_s
            differences = layout.TALLY.unpack(self._tally.read(0, layout.TALLY.size))[0]
            counts = {"time_s": time_s, "checks": checks, "differences": differences}
            samples.append({**counts, **{name: sensors.get(name) for name in _SENSORS}})
        tally, listed = self._differences()
        return {"samples": samples, **tally}, listed

    def release(self) -> Answer:
        self._owned.close()
        return {}, b""

    def _keep(self) -> bytes:
        job = self._job
        self._tally.zero()
        job.out.buffer.zero()
        job.run()
        job.collect()
        self._machine.copy(job.out.buffer, self._first.buffer)
        return self._digests.bands()

    def _time(self, calls: int) -> float:
        run, started_s = self._job.run, self._machine.finish()
        for _ in range(calls):
            run()
        return self._machine.finish() - started_s

    def _calls_in(self, duration_s: float) -> int:
        """Finding out also brings the card's clocks up."""
        calls = 1
        while duration_s and (took_s := self._time(calls)) < duration_s / 4:
            calls *= 4
        return math.ceil(calls * duration_s / took_s) if duration_s else 1

    def _differences(self) -> Answer:
        data = self._tally.read()
        count, largest = layout.TALLY.unpack_from(data)
        listed = data[layout.TALLY.size :][: count * layout.DIFFERENCE.size]
        return {"differences": count, "largest": largest if math.isfinite(largest) else None}, listed
