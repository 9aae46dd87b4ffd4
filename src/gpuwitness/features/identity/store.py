"""The user's cards, in SQLite. Simulated ones have a file of their own."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

import msgspec
import numpy as np

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.home import home
from gpuwitness.core.text import printable
from gpuwitness.features.identity.outcomes import Candidate, Named
from gpuwitness.features.identity.population import Labelled, label
from gpuwitness.features.identity.reading import Floats, Reading, Series
from gpuwitness.workloads.die.layout import READING_VERSION

_VERSION = 1
# A card's traits are the mean of its first readings, so that later ones cannot walk it towards another card.
KEPT_READINGS = 8
_TABLES = (
    """cards (id TEXT PRIMARY KEY, name TEXT, folded_name TEXT UNIQUE, model TEXT, sms INTEGER, probe INTEGER,
              last_seen TEXT, last_target TEXT, traits BLOB)""",
    "readings (id TEXT UNIQUE, card TEXT REFERENCES cards ON DELETE CASCADE, "
    "reading BLOB, UNIQUE (card, id))",
    "visits (target TEXT, card TEXT REFERENCES cards ON DELETE CASCADE, PRIMARY KEY (target, card))",
)


class Enrolled(Named, frozen=True, kw_only=True):
    model: str
    probe: int
    readings: int
    last_seen: str
    last_target: str | None


@contextmanager
def open_store(simulated: bool) -> Iterator["Store"]:
    """One transaction: all of the block's changes are kept, or none. Another writer waits for it."""
    path = home() / ("simulated-cards.sqlite" if simulated else "cards.sqlite")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, limits.DATABASE_WAIT_S, isolation_level=None)) as database:
            # Ten cards' traits to a page: reading them is most of a match's time.
            database.execute("PRAGMA page_size = 32768")
            database.execute("PRAGMA foreign_keys = ON")
            database.execute("BEGIN IMMEDIATE")
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version > _VERSION:
                raise WitnessError("bad-database", f"A newer gpuwitness wrote {path}; upgrade this one.")
            if not version:
                for table in _TABLES:
                    database.execute(f"CREATE TABLE {table}")
                database.execute(f"PRAGMA user_version = {_VERSION}")
            database.execute("CREATE INDEX IF NOT EXISTS by_series ON cards (model, sms, probe)")
            yield Store(database, simulated)
            database.execute("COMMIT")
    except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
        raise WitnessError(
            "bad-database",
            f"Cannot use the cards in {path} ({printable(str(error))}); "
            "mend or move it, or set GPUWITNESS_HOME.",
        ) from None


class Store:
    def __init__(self, database: sqlite3.Connection, simulated: bool) -> None:
        self._run = database.execute
        self._simulated = simulated

    def cards(self, only: str | None = None) -> list[Enrolled]:
        rows = self._run(
            "SELECT id, name, model, probe, (SELECT count(*) FROM readings WHERE card = cards.id), "
            "last_seen, last_target FROM cards WHERE id = coalesce(?, id) ORDER BY rowid",
            (only,),
        )
        return [Enrolled(**dict(zip(Enrolled.__struct_fields__, row, strict=True))) for row in rows]

    def named(self, name: str) -> str | None:
        row = self._run("SELECT id FROM cards WHERE ? IN (id, folded_name)", (_folded(name),)).fetchone()
        return str(row[0]) if row else None

    def find(self, wanted: str) -> Enrolled:
        if card := self.named(wanted):
            return self.cards(card)[0]
        raise WitnessError(
            "unknown-card", f"No card has the id or name '{printable(wanted)}'; see `gpuwitness cards list`."
        )

    def traits(self, series: Series, listings: Sequence[str] | None = None) -> tuple[list[str], Floats, bool]:
        """The ids of a series' cards, a row for each, and whether that is all of them.

        Given `listings`, it is only the first enrolled and those last seen there, however many there are.
        """
        where = "(model, sms, probe) = (?, ?, ?)"
        query = f"SELECT id, traits FROM cards WHERE {where} ORDER BY rowid LIMIT ?"
        if listings is None:
            return *_stacked(self._run(query, (*series, -1)), series), True
        found = dict(self._run(query, (*series, limits.FLEET_LOOKUP_CARDS + 1)).fetchall())
        if not (whole := len(found) <= limits.FLEET_LOOKUP_CARDS):
            found.popitem()
            # CROSS JOIN fixes the order, or SQLite might walk the whole series.
            query = (
                f"SELECT id, traits FROM visits CROSS JOIN cards ON card = id WHERE target = ? AND {where}"
            )
            for listing in listings:
                found.update(self._run(query, (listing, *series)).fetchall())
        return *_stacked(found.items(), series), whole

    def has_other_probe(self, series: Series) -> bool:
        """As two ranges, since `!=` would walk the whole series."""
        query = "SELECT 1 FROM cards WHERE model = ? AND sms = ? AND probe {} ? LIMIT 1"
        return any(self._run(query.format(side), series).fetchone() for side in "<>")

    def candidate(self, card: str) -> Candidate:
        row = self._run("SELECT id, name, traits, last_seen, last_target FROM cards WHERE id = ?", (card,))
        return Candidate(**dict(zip(Candidate.__struct_fields__, row.fetchone(), strict=True)))

    def owner(self, reading: Reading) -> str | None:
        row = self._run("SELECT card FROM readings WHERE id = ?", (reading.id,)).fetchone()
        return str(row[0]) if row else None

    def add(self, card: str, reading: Reading, target: str | None = None) -> None:
        """Enrols the card if it is new."""
        if reading.simulated != self._simulated:
            raise WitnessError("bad-cards", "Simulated and real readings cannot be kept together.")
        if self.owner(reading) not in (None, card):
            return
        run = self._run
        run(
            "INSERT OR IGNORE INTO cards VALUES (?, NULL, NULL, ?, ?, ?, '', NULL, x'')",
            (card, *reading.series),
        )
        if run("SELECT model, sms, probe FROM cards WHERE id = ?", (card,)).fetchone() != reading.series:
            raise WitnessError(
                "bad-cards",
                f"Card {card} is of another model or probe version than this reading; "
                "forget that card first, or use another name.",
            )
        run(
            "UPDATE cards SET last_seen = ?, last_target = coalesce(?, last_target) "
            "WHERE id = ? AND last_seen <= ?",
            (reading.taken, target, card, reading.taken),
        )
        rows = run("SELECT reading FROM readings WHERE card = ?", (card,)).fetchall()
        if len(rows) >= KEPT_READINGS or self.owner(reading):
            return
        run("INSERT INTO readings VALUES (?, ?, ?)", (reading.id, card, msgspec.msgpack.encode(reading)))
        if reading.probe == READING_VERSION:
            traits = np.mean(
                [each.traits() for each in (reading, *(_decoded(row[0]) for row in rows))], axis=0
            )
            run("UPDATE cards SET traits = ? WHERE id = ?", (traits.astype("<f4").tobytes(), card))

    def rename(self, card: str, name: str) -> None:
        name = " ".join(name.split())
        if not 0 < len(name) <= limits.CARD_NAME_CHARS or not name.isprintable():
            raise WitnessError("bad-name", f"A name has 1 to {limits.CARD_NAME_CHARS} printable characters.")
        if (holder := self.named(name)) not in (None, card):
            raise WitnessError("bad-name", f"'{name}' already means card {holder}; choose another name.")
        self._run("UPDATE cards SET name = ?, folded_name = ? WHERE id = ?", (name, _folded(name), card))

    def forget(self, card: str) -> None:
        self._run("DELETE FROM cards WHERE id = ?", (card,))

    def labelled(self) -> Iterator[Labelled]:
        query = (
            "SELECT card, name, reading FROM readings JOIN cards ON card = cards.id ORDER BY readings.rowid"
        )
        return (label(_decoded(reading), card, name) for card, name, reading in self._run(query))

    def last_visit(self, target: str) -> list[Named]:
        """A card of another probe cannot be found again, so its absence is no swap."""
        query = "SELECT id, name FROM visits JOIN cards ON card = id WHERE target = ? AND probe = ?"
        return [Named(id=card, name=name) for card, name in self._run(query, (target, READING_VERSION))]

    def set_visit(self, target: str, cards: set[str], keep: bool = False) -> None:
        """With `keep`, the cards that were there stay beside these, as far as a host has room."""
        kept = "SELECT rowid FROM visits WHERE target = :target ORDER BY rowid DESC LIMIT :most"
        self._run(
            f"DELETE FROM visits WHERE target = :target AND rowid NOT IN ({kept})",
            {"target": target, "most": limits.HOST_CARDS * keep},
        )
        for card in cards:
            self._run("INSERT OR IGNORE INTO visits SELECT ?, id FROM cards WHERE id = ?", (target, card))


def _stacked(cards: Iterable[tuple[str, object]], series: Series) -> tuple[list[str], Floats]:
    ids, rows = [], bytearray()
    for card, row in cards:
        if not isinstance(row, bytes) or len(row) != 4 * series.width:
            raise sqlite3.DataError(f"card {card} is damaged")
        ids.append(card)
        rows += row
    return ids, np.frombuffer(rows, "<f4").reshape(len(ids), series.width)


def _folded(name: str) -> str:
    return " ".join(printable(name).casefold().split())


def _decoded(stored: bytes) -> Reading:
    return msgspec.msgpack.decode(stored, type=Reading)
