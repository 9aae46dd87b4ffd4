"""Opens a record and checks that it is, to the byte, what its signer signed."""

import copy
import math
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Self

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.progress import Progress, silent
from gpuwitness.evidence import checkpoint
from gpuwitness.evidence.archive import BLOBS, Archive, too_large, too_much_work
from gpuwitness.evidence.entries import Altered, Entry, decode, is_canonical
from gpuwitness.evidence.index import Index


class Opening(msgspec.Struct, frozen=True):
    simulated: bool
    started: str
    """By the signer's clock, in RFC 3339."""
    producer: str


class Closing(msgspec.Struct, frozen=True):
    complete: bool


class _Ration:
    """The bytes that may still be read. Any number of entries can name one large entry or blob."""

    left = math.inf

    def take(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise too_much_work(f"has its own contents read over {limits.RECORD_READINGS} times")


class Record:
    """A `Log` whose hashes and signature hold. Only `verify` shows that its reductions and claims do."""

    def __init__(self, path: Path, progress: Progress = silent) -> None:
        self.path = path
        self._archive = Archive(path)
        self.file_bytes = self._archive.file_bytes
        self._ration = _Ration()
        self._index = Index(self._ration.take)
        try:
            head, self.signer = checkpoint.check(self._archive.checkpoint())
            self.size = head.size
            self._read_log(head)
            self._check_blobs(self._check_structure(progress), progress)
            opening = self.entry(head.first)
            self.kind = opening.name
            self.opening = opening.read(Opening)
            self.simulated = self.opening.simulated
            self.complete = self.entry(head.last).read(Closing).complete
        except BaseException:
            self.close()
            raise

    def entries(self, name: str | None = None) -> Iterator[Entry]:
        return self._index.entries(name, self.size)

    def count(self, name: str) -> int:
        return self._index.count(name, self.size)

    def entry(self, hash: str) -> Entry:
        return self._index.entry(hash, self.size)

    def blob(self, hash: str) -> bytes:
        data = self._archive.blob(hash)
        self._ration.take(len(data))
        return data

    def limit_reading(self, extra_bytes: float = 0) -> None:
        """From now on, to a multiple of the record's own size."""
        own_bytes = limits.RECORD_READINGS * self._archive.inflated_bytes
        self._ration.left = own_bytes + limits.RECORD_READING_SLACK_BYTES + extra_bytes

    def before(self, entry: Entry) -> Self:
        """The log as it stood while `entry` was being made."""
        earlier = copy.copy(self)
        earlier.size, earlier.complete = entry.position - 1, True
        return earlier

    def close(self) -> None:
        self._archive.close()
        self._index.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_log(self, signed: checkpoint.Head) -> None:
        if signed.size > limits.RECORD_ENTRIES:
            raise too_large(f"it has over {limits.RECORD_ENTRIES} entries")
        chain = checkpoint.Chain()
        # Hashes lead back from the signed last entry, so the last break in the chain is the one to name.
        last_break: int | None = None
        for position, line in enumerate(self._archive.lines(), 1):
            if chain.last == signed.last or position > 2 * signed.size:
                raise Altered("altered-entry", f"The entry at line {position} of log.jsonl was never signed.")
            if not line.endswith(b"\n"):
                problem = "is too long" if len(line) > limits.RECORD_ENTRY_BYTES else "is cut short"
                raise Altered("bad-entry", f"The entry at line {position} of log.jsonl {problem}.")
            entry = decode(line[:-1], position)
            if entry.previous != chain.last:
                last_break = chain.size
            chain.add(entry)
            self._index.add(entry, line[:-1])
        _compare(chain.head(), signed, last_break)

    def _check_structure(self, progress: Progress) -> set[str]:
        """Returns the blobs that the entries name."""
        named: set[str] = set()
        for entry in self.entries():
            progress("Checking the log", entry.position, self.size)
            if problem := self._misshapen(entry):
                raise Altered("bad-entry", f"The entry at {entry.place} {problem}.")
            for hash in entry.blobs:
                if hash not in self._archive.blob_hashes:
                    raise Altered(
                        "missing-blob", f"The record has lost {BLOBS}{hash}, named at {entry.place}."
                    )
            named.update(entry.blobs)
        return named

    def _misshapen(self, entry: Entry) -> str | None:
        if not is_canonical(entry):
            return "is not in canonical form"
        if (entry.role == "opening") != (entry.position == 1):
            return "is out of place: a log has one opening, at its start"
        if (entry.role == "closing") != (entry.position == self.size):
            return "is out of place: a log has one closing, at its end"
        if entry.blobs and entry.role != "observation":
            return "has blobs, which only an observation may"
        if entry.params is not None and entry.role not in ("reduction", "claim"):
            return "has parameters, which only a computed entry or a claim may"
        # An entry cannot hold the hash of a later one, so a parent that exists came first.
        if any(self._index.position(parent) is None for parent in entry.parents):
            return "names a parent that is not in the log"
        return None

    def _check_blobs(self, named: set[str], progress: Progress) -> None:
        if extra := self._archive.blob_hashes - named:
            raise Altered("extra-member", f"The record has a member that nobody signed: {BLOBS}{min(extra)}.")
        for done, hash in enumerate(sorted(named)):
            progress("Checking the record's data", done, len(named))
            self._archive.blob(hash)


def _compare(found: checkpoint.Head, signed: checkpoint.Head, last_break: int | None) -> None:
    if found.last != signed.last:
        if found.size < signed.size:
            raise Altered(
                "truncated-log",
                f"log.jsonl stops after line {found.size}, but {signed.size} lines were signed.",
            )
        last_break = found.size
    if last_break is not None:
        if found.size < signed.size:
            problem = f"An entry is missing before line {last_break + 1} of log.jsonl."
        else:
            problem = f"The entry at line {max(last_break, 1)} of log.jsonl is not the one that was signed."
        raise Altered("altered-entry", problem)
    if found != signed:
        raise Altered("bad-checkpoint", "The checkpoint's origin, size or root is not that of log.jsonl.")


def open_record(path: str | PathLike[str], progress: Progress = silent) -> Record:
    """Raises `Altered` if a hash or the signature fails, and `WitnessError` if the file is no record."""
    return Record(Path(path), progress)
