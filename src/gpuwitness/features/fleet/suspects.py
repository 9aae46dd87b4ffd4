"""Finds the listings that may share a card. Readings wait on the disk, so memory stays flat."""

import itertools
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.verdict import Finding
from gpuwitness.evidence.record import open_record
from gpuwitness.features.fleet.results import Outcome
from gpuwitness.features.identity import matching
from gpuwitness.features.identity.outcomes import readings_in
from gpuwitness.features.identity.reading import Floats, Reading
from gpuwitness.hosts.inventory import Inventory

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE uuids (uuid TEXT, simulated INTEGER, host TEXT);
CREATE TABLE readings (series BLOB, host TEXT, reading BLOB);
CREATE INDEX by_series ON readings (series);
CREATE TABLE blocks (hosts BLOB, points BLOB);
"""
_SAME_UUID = """
SELECT DISTINCT host, first FROM uuids
JOIN (SELECT uuid, simulated, min(host) AS first FROM uuids GROUP BY 1, 2)
USING (uuid, simulated) WHERE host != first
"""
_BLOCK_READINGS = 1024


def find_suspects(folder: Path, outcomes: Iterable[Outcome]) -> tuple[list[dict[str, str]], list[Finding]]:
    """Each group's hosts, with the reason that each is in it. Simulated and real cards never meet."""
    try:
        with closing(Comparison()) as comparison:
            cards = sum(_keep(comparison, folder, outcome) for outcome in outcomes if outcome.record)
            groups, compared = comparison.groups()
    except sqlite3.OperationalError as error:
        raise WitnessError(
            "no-room", f"Cannot compare the dies ({error}); set TMPDIR to a folder with room, and run again."
        ) from None
    message = (
        f"The dies of {cards - compared:,} of {cards:,} cards could not be compared: they were busy, "
        f"gave no reading, or fewer than {matching.FEWEST_CARDS} of their model are known."
    )
    return groups, [Finding("dies-not-compared", message)] * (compared < cards)


class Comparison:
    def __init__(self) -> None:
        self._store = sqlite3.connect("")
        self._store.executescript(_SCHEMA)
        self.close = self._store.close

    def add(self, host: str, simulated: bool, uuids: Iterable[str], readings: Iterable[Reading]) -> None:
        insert, encode = self._store.executemany, msgspec.msgpack.encode
        insert("INSERT INTO uuids VALUES (?, ?, ?)", ((uuid, simulated, host) for uuid in uuids if uuid))
        usable = (each for each in readings if not matching.flaw(each))
        rows = ((encode([each.series, simulated]), host, encode(each)) for each in usable)
        insert("INSERT INTO readings VALUES (?, ?, ?)", rows)

    def groups(self) -> tuple[list[dict[str, str]], int]:
        """And how many readings could be compared."""
        groups = _Groups()
        every_series = self._store.execute("SELECT DISTINCT series FROM readings").fetchall()
        compared = sum(_match(self._store, series, groups) for (series,) in every_series)
        for host, other in self._store.execute(_SAME_UUID):
            groups.join(host, other, "It reports the same card id as {}.")
        return groups.all(), compared


class _Groups:
    """A union-find over the hosts that have met another."""

    def __init__(self) -> None:
        self._above: dict[str, str] = {}
        self._why: dict[str, str] = {}

    def join(self, one: str, other: str, why: str) -> None:
        # A check has already put one host's cards on one clock.
        if one != other:
            self._why.setdefault(one, why.format(other))
            self._why.setdefault(other, why.format(one))
            self._above[self._root(one)] = self._root(other)

    def all(self) -> list[dict[str, str]]:
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        for host in sorted(self._why):
            groups[self._root(host)][host] = self._why[host]
        return [*groups.values()]

    def _root(self, host: str) -> str:
        while (above := self._above.get(host, host)) != host:
            self._above[host] = self._above.get(above, above)
            host = above
        return host


def _keep(comparison: Comparison, folder: Path, outcome: Outcome) -> int:
    """Returns the host's number of cards. A record that was taken away leaves them uncompared."""
    assert outcome.record is not None
    try:
        with open_record(folder / outcome.record) as log:
            cards = next(log.entries("inventory")).read(Inventory).cards
            readings = readings_in(log).values()
    except WitnessError as error:
        if error.code == "no-room":
            raise
        return len(outcome.cards)
    comparison.add(outcome.id, outcome.simulated, (card.uuid for card in cards), readings)
    return len(cards)


def _match(store: sqlite3.Connection, series: bytes, groups: _Groups) -> int:
    """Scores every pair, one block against another. Returns how many readings could be compared."""

    def readings() -> Iterator[tuple[str, Reading]]:
        rows = store.execute("SELECT host, reading FROM readings WHERE series = ?", (series,))
        return ((host, msgspec.msgpack.decode(reading, type=Reading)) for host, reading in rows)

    first = [each for _, each in itertools.islice(readings(), matching.SCALE_CARDS)]
    scale, centre = matching.scale_for(first), np.median([each.traits() for each in first], axis=0)
    if scale is None:
        return 0
    store.execute("DELETE FROM blocks")
    usable = ((host, each.traits()) for host, each in readings() if not matching.obstacle(each, scale))
    compared = 0
    while block := list(itertools.islice(usable, _BLOCK_READINGS)):
        hosts, points = (
            [host for host, _ in block],
            scale.points(np.stack([each for _, each in block]), centre),
        )
        store.execute("INSERT INTO blocks VALUES (?, ?)", (msgspec.msgpack.encode(hosts), points.tobytes()))
        for packed, data in store.execute("SELECT hosts, points FROM blocks"):
            others = msgspec.msgpack.decode(packed, type=list[str])
            earlier: Floats = np.frombuffer(data, points.dtype).reshape(len(others), -1)
            for row, column in matching.same_pairs(points, earlier):
                groups.join(
                    hosts[row], others[column], "One of its cards reads as the same die as one of {}."
                )
        compared += len(block)
    return compared
