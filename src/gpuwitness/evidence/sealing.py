"""Turns a journal's folder into a record. A finished run and a killed one take the same path."""

import fcntl
import hashlib
import os
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.files import read_bounded
from gpuwitness.core.verdict import Finding, Result, Verdict
from gpuwitness.evidence import checkpoint, keys
from gpuwitness.evidence.archive import BLOBS, CHECKPOINT, LOG, inflates_too_far
from gpuwitness.evidence.entries import NO_ENTRY, Altered, Entry, Line, canonical, decode
from gpuwitness.evidence.record import Closing, Opening

SUFFIX = ".journal"


class Sealed(msgspec.Struct, frozen=True):
    entries: int
    complete: bool
    simulated: bool
    kept_journal: bool
    """The journal had damage past its checkpoint, beyond a torn last line, so it was not removed."""


def refuse_to_replace(out: Path) -> None:
    """An empty file, such as mktemp leaves, holds nothing to lose."""
    if out.is_symlink() or (out.exists() and not (out.is_file() and out.stat().st_size == 0)):
        raise WitnessError(
            "record-exists", f"{out} exists already; move it, or name another file with --out."
        )


def lock(log: IO[bytes], folder: Path) -> None:
    """The system lets go of the lock when its holder dies, however that happens."""
    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise WitnessError("journal-in-use", f"{folder} is still being written; let that run end.") from None


def seal_leftover(journal: str | os.PathLike[str], out: Path | None = None) -> Result:
    """Seals what a killed run left. `journal` is the folder, or the record that it was to become."""
    folder = Path(journal)
    if folder.suffix != SUFFIX:
        folder = Path(f"{folder}{SUFFIX}")
    out = out or folder.with_suffix("")
    try:
        if not (folder / CHECKPOINT).is_file():
            raise WitnessError(
                "no-journal", f"There is no journal at {folder}; give a folder named *{SUFFIX}."
            )
        with (folder / LOG).open("r+b") as log:
            lock(log, folder)
            sealed = seal(folder, out, keys.signing_key())
    except OSError as error:
        raise WitnessError(
            "cannot-seal",
            f"Cannot seal {folder} ({error.strerror}: {error.filename}); mend that and try again.",
        ) from None
    run = "a finished run" if sealed.complete else "a run that was cut short"
    message = (
        f"Sealed {sealed.entries} entries of {run}. For its verdict, run `gpuwitness verify` on the record."
    )
    findings = [Finding("sealed", message)]
    if sealed.kept_journal:
        message = f"{folder} is damaged past those entries, so it was kept."
        findings.append(Finding("damaged-journal", message))
    return Result(verdict=Verdict.PASS, simulated=sealed.simulated, findings=tuple(findings), record=str(out))


def seal(folder: Path, out: Path, key: Ed25519PrivateKey) -> Sealed:
    """The caller holds the journal's lock. The folder goes only once the record is safely in place."""
    refuse_to_replace(out)
    if out.resolve().is_relative_to(folder.resolve()):
        raise WitnessError(
            "cannot-seal",
            f"{out} is inside the journal folder, which sealing deletes; name another file with --out.",
        )
    signed, signer = checkpoint.check(read_bounded(folder / CHECKPOINT, limits.CHECKPOINT_BYTES))
    # Otherwise sealing a folder that someone sent would put this user's name to their observations.
    if signer != keys.format_key(key.public_key()):
        raise WitnessError(
            "foreign-journal",
            f"{folder} was begun under another key; seal it with the GPUWITNESS_HOME that ran it.",
        )
    draft = out.with_name(f".{os.getpid()}-{signed.first[:16]}.part")
    try:
        for method in (zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED):
            with draft.open("wb") as packed:
                with zipfile.ZipFile(packed, "w", method) as archive:
                    sealed = _pack(archive, folder, signed, key)
                packed.flush()
                os.fsync(packed.fileno())
            # What deflates so well that a reader would take it for a bomb is packed again, stored.
            if not inflates_too_far(sum(each.file_size for each in archive.filelist), draft.stat().st_size):
                break
        refuse_to_replace(out)  # Packing can take minutes.
        draft.replace(out)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(out.parent)
    if not sealed.kept_journal:
        # An open file on NFS keeps its folder alive, and by now the record is safe.
        shutil.rmtree(folder, ignore_errors=True)
    return sealed


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _pack(archive: zipfile.ZipFile, folder: Path, signed: checkpoint.Head, key: Ed25519PrivateKey) -> Sealed:
    chain = checkpoint.Chain()
    blobs: set[str] = set()
    closing, simulated, matched, whole_bytes = None, False, False, 0
    large = (folder / LOG).stat().st_size > limits.GIB
    with (folder / LOG).open("rb") as log, archive.open(LOG, "w", force_zip64=large) as packed:
        for entry, line in _sound_entries(log, folder):
            # A closing that the checkpoint does not cover could call any run complete.
            if entry.role == "closing" and matched:
                whole_bytes += len(line)
                break
            packed.write(line)
            whole_bytes += len(line)
            chain.add(entry)
            blobs.update(entry.blobs)
            matched = matched or (chain.size == signed.size and chain.head() == signed)
            if entry.role == "opening":
                simulated = entry.read(Opening).simulated
            if entry.role == "closing":
                closing = entry.read(Closing)
                break
        if not matched:
            raise Altered(
                "altered-journal",
                f"{folder} cannot be sealed: its first {signed.size} entries or their blobs were changed.",
            )
        if closing is None:
            line = canonical(Line("closing", "closing", chain.last, (), (), None, Closing(complete=False)))
            packed.write(line + b"\n")
            chain.add(decode(line, chain.size + 1))
        log.seek(whole_bytes)
        rest = log.read(limits.RECORD_ENTRY_BYTES + 1)
    for hash in sorted(blobs):
        archive.writestr(BLOBS + hash, (folder / BLOBS / hash).read_bytes())
    archive.writestr(CHECKPOINT, checkpoint.sign(chain.head(), key))
    damaged = b"\n" in rest or len(rest) > limits.RECORD_ENTRY_BYTES
    return Sealed(chain.size, closing is not None and closing.complete, simulated, damaged)


def _sound_entries(log: IO[bytes], folder: Path) -> Iterator[tuple[Entry, bytes]]:
    """Entries up to the first that a kill tore or a power cut damaged."""
    previous, position = NO_ENTRY, 0
    while (line := log.readline(limits.RECORD_ENTRY_BYTES + 1)).endswith(b"\n"):
        position += 1
        try:
            entry = decode(line[:-1], position)
        except Altered:
            return
        if entry.previous != previous or not all(_blob_is_sound(folder, hash) for hash in entry.blobs):
            return
        previous = entry.hash
        yield entry, line


def _blob_is_sound(folder: Path, hash: str) -> bool:
    try:
        with (folder / BLOBS / hash).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == hash
    except FileNotFoundError:
        return False
