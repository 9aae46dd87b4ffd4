"""Writes a record as a run goes: a folder that survives a kill, sealed into one file at the end."""

import hashlib
import itertools
import os
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.evidence import checkpoint, keys, sealing
from gpuwitness.evidence.archive import BLOBS, CHECKPOINT, LOG, Archive
from gpuwitness.evidence.entries import Altered, Entry, Line, Role, canonical, decode, follow
from gpuwitness.evidence.index import Index
from gpuwitness.evidence.kinds import Kind
from gpuwitness.evidence.record import Closing, Opening


class Journal:
    """A `Log` that grows, from any thread, and can still be read once it is sealed.

    Leaving the `with` seals it: as incomplete after an exception, and not at all if nothing was observed.
    """

    def __init__(self, out: str | os.PathLike[str] | None, kind: Kind, *, simulated: bool) -> None:
        self.kind = kind.name
        self.simulated = simulated
        self.complete = True
        self._kind = kind
        self._key = keys.signing_key()
        self._lock = threading.RLock()
        self._chain = checkpoint.Chain()
        self._index = Index()
        self._room = _Room()
        self._sealed = False
        self.path = _fresh_name(kind.name) if out is None else _reserve(Path(out))
        # A training script may change the working folder.
        self._out = self.path.absolute()
        self._folder = _folder_of(self._out)
        with self._writing():
            (self._folder / BLOBS).mkdir()
            self._log = (self._folder / LOG).open("wb")
            sealing.lock(self._log, self._folder)
        started = datetime.now(UTC).isoformat()
        self._append("opening", kind.name, Opening(simulated, started, _producer()))
        self.checkpoint()

    def observe(
        self, name: str, value: Any, *, parents: Iterable[Entry] = (), blobs: Sequence[bytes] = ()
    ) -> Entry:
        if name not in self._kind.observations:
            raise KeyError(f"a {self.kind} record has no observation named {name!r}")
        return self._append("observation", name, value, parents=parents, blobs=blobs)

    def reduce(self, name: str, parents: Iterable[Entry], params: Any = None) -> Entry:
        """Runs the kind's function, outside the lock, on just what a reader will give it."""
        parents = tuple(parents)
        stored = canonical(params)
        value = self._kind.reductions[name](self, parents, msgspec.json.decode(stored))
        return self._append("reduction", name, value, parents=parents, params=params)

    def claim(self, name: str, parent: Entry, *path: str | int) -> Entry:
        return self._append("claim", name, follow(parent.value, path), parents=[parent], params=path)

    def checkpoint(self) -> str:
        """Signs the log so far and puts it on the disk, where a power cut cannot take it."""
        with self._lock, self._writing():
            self._require_open()
            os.fsync(self._log.fileno())
            sealing.sync_folder(self._folder / BLOBS)
            note = checkpoint.sign(self._chain.head(), self._key)
            self._put(self._folder / CHECKPOINT, note)
            sealing.sync_folder(self._folder)
            return note.decode()

    def seal(self) -> Path:
        with self._lock:
            if not self._sealed:
                self._append("closing", "closing", Closing(complete=True))
                self.checkpoint()
                self._pack()
            return self.path

    @property
    def size(self) -> int:
        return self._index.size

    def entries(self, name: str | None = None) -> Iterator[Entry]:
        return self._index.entries(name, self._index.size)

    def count(self, name: str) -> int:
        return self._index.count(name, self._index.size)

    def entry(self, hash: str) -> Entry:
        return self._index.entry(hash, self._index.size)

    def blob(self, hash: str) -> bytes:
        with self._lock:
            if not self._sealed:
                return (self._folder / BLOBS / hash).read_bytes()
            archive = Archive(self._out)
            try:
                return archive.blob(hash)
            finally:
                archive.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._lock:
            try:
                if error is None:
                    self.seal()
                elif not self._sealed:
                    self._abandon()
                if self._sealed and isinstance(error, KeyboardInterrupt):
                    error.add_note(f"What was done is kept in {self.path}.")
            finally:
                with suppress(OSError):
                    self._log.close()

    def _abandon(self) -> None:
        self.complete = False
        if self._chain.size == 1:
            shutil.rmtree(self._folder, ignore_errors=True)
            return
        # The error that ended the run matters more than this one, and the folder can be sealed later.
        with suppress(WitnessError):
            self._pack()

    def _pack(self) -> None:
        with self._writing():
            sealing.seal(self._folder, self._out, self._key)
            self._sealed = True
            self._log.close()

    def _append(
        self,
        role: Role,
        name: str,
        value: Any,
        *,
        parents: Iterable[Entry] = (),
        blobs: Sequence[bytes] = (),
        params: Any = None,
    ) -> Entry:
        parent_hashes = tuple(parent.hash for parent in parents)
        blob_hashes = tuple(hashlib.sha256(blob).hexdigest() for blob in blobs)
        with self._lock, self._writing():
            self._require_open()
            if any(self._index.position(parent) is None for parent in parent_hashes):
                raise ValueError(f"a parent of {name!r} is in another log")
            try:
                line = canonical(
                    Line(role, name, self._chain.last, parent_hashes, blob_hashes, params, value)
                )
                entry = decode(line, self._chain.size + 1)
            except (ValueError, Altered) as error:
                raise WitnessError(
                    "unrecordable", f"Cannot record '{printable(name)}': {printable(str(error)).rstrip('.')}."
                ) from None
            named = dict(zip(blob_hashes, blobs, strict=True))
            new = {hash: blob for hash, blob in named.items() if not (self._folder / BLOBS / hash).exists()}
            self._room.take(entry, len(line) + 1, [memoryview(blob).nbytes for blob in new.values()])
            # Blobs go first, so that a kill never leaves an entry without them.
            for hash, blob in new.items():
                self._put(self._folder / BLOBS / hash, blob)
            self._log.write(line + b"\n")
            self._log.flush()
            self._chain.add(entry)
            self._index.add(entry, line)
            return entry

    def _put(self, path: Path, data: bytes) -> None:
        draft = self._folder / "draft"
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)

    def _require_open(self) -> None:
        if self._log.closed:
            raise WitnessError(
                "journal-closed", f"The record {self.path} is closed and takes no more entries."
            )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WitnessError(
                "unwritable",
                f"Cannot write the record {self.path} ({error.strerror}); "
                f"mend that, then keep what there is with `gpuwitness seal {_folder_of(self.path)}`.",
            ) from None


class _Room:
    """Holds the writer to the reader's limits, so that no run ends in a record that `verify` refuses."""

    def __init__(self) -> None:
        self._used = (0, 0, 0, 0)

    def take(self, entry: Entry, line_bytes: int, blob_sizes: Sequence[int]) -> None:
        claims, blobs, log_bytes, all_bytes = self._used
        claims += entry.role == "claim"
        blobs += len(blob_sizes)
        log_bytes += line_bytes
        all_bytes += line_bytes + sum(blob_sizes)
        # Room for the closing entry and the checkpoint is held back.
        spare = limits.CHECKPOINT_BYTES
        for what, wanted, most in (
            ("bytes in one entry", line_bytes, limits.RECORD_ENTRY_BYTES),
            ("bytes in one blob", max(blob_sizes, default=0), limits.RECORD_BLOB_BYTES),
            ("entries", entry.position + 1, limits.RECORD_ENTRIES),
            ("claims", claims, limits.RECORD_CLAIMS),
            ("blobs", blobs, limits.RECORD_BLOBS),
            ("bytes of log", log_bytes + spare, limits.RECORD_LOG_BYTES),
            ("bytes", all_bytes + spare, limits.RECORD_BYTES),
        ):
            if wanted > most and entry.role != "closing":
                raise WitnessError(
                    "record-full",
                    f"Cannot record '{printable(entry.name)}': a record holds at most {most} {what}; "
                    "split the run into shorter ones.",
                )
        self._used = (claims, blobs, log_bytes, all_bytes)


def _producer() -> str:
    from importlib import metadata

    try:
        return f"gpuwitness {metadata.version('gpuwitness')}"
    except metadata.PackageNotFoundError:
        return "gpuwitness"


def _folder_of(out: Path) -> Path:
    return Path(f"{out}{sealing.SUFFIX}")


def _reserve(out: Path) -> Path:
    """Making the folder is what claims the name, even against a run that starts at the same instant."""
    folder = _folder_of(out)
    try:
        sealing.refuse_to_replace(out)
        folder.mkdir()
    except FileExistsError:
        raise WitnessError(
            "journal-exists",
            f"Another run is writing {out}, or was killed while it did; "
            f"keep its work with `gpuwitness seal {folder}`, and name another file with --out.",
        ) from None
    except OSError as error:
        raise WitnessError(
            "unwritable", f"Cannot write the record {out} ({error.strerror}); name another place with --out."
        ) from None
    return out


def _fresh_name(kind_name: str) -> Path:
    stem = f"{kind_name}-{datetime.now():%Y%m%d-%H%M%S}"
    attempts = itertools.count(2)
    name = stem
    while True:
        try:
            return _reserve(Path(f"{name}.gwr"))
        except WitnessError as error:
            if error.code == "unwritable":
                raise
        name = f"{stem}-{next(attempts)}"
