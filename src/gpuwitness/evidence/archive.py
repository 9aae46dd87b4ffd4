"""The zip around a record, read as hostile input."""

import hashlib
import io
import os
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.evidence.entries import Altered

LOG = "log.jsonl"
CHECKPOINT = "checkpoint"
BLOBS = "blobs/"

_BLOB_NAME = re.compile(BLOBS + "[0-9a-f]{64}")
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)


def inflates_too_far(inflated_bytes: int, file_bytes: int) -> bool:
    return inflated_bytes > limits.RECORD_INFLATION_SLACK_BYTES + limits.RECORD_INFLATION * file_bytes


def too_large(what: str) -> WitnessError:
    return WitnessError("too-large", f"The file is too large to be a record: {what}.")


def too_much_work(what: str) -> WitnessError:
    return WitnessError(
        "too-much-work",
        f"The record {what}, so it was not verified. If you trust its signer, give `verify` their --key.",
    )


class _BoundedFile(io.BufferedReader):
    """zipfile takes in the whole directory with one read, before anything in it can be counted."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > limits.RECORD_DIRECTORY_BYTES:
            raise too_large(f"its list of members is over {limits.RECORD_DIRECTORY_BYTES} bytes")
        return super().read(size)


class Archive:
    def __init__(self, path: Path) -> None:
        self._file = _open_file(path)
        try:
            self._zip = self._open_zip(path)
            self.blob_hashes = self._check_members()
        except BaseException:
            self._file.close()
            raise

    def close(self) -> None:
        self._zip.close()
        self._file.close()

    def _open_zip(self, path: Path) -> zipfile.ZipFile:
        try:
            archive = zipfile.ZipFile(self._file)
        except _ZIP_ERRORS:
            raise WitnessError(
                "not-a-record", f"{path} is not a gpuwitness record, or is cut short; give a whole .gwr file."
            ) from None
        if not {LOG, CHECKPOINT} & set(archive.namelist()):
            raise WitnessError(
                "not-a-record", f"{path} is a zip but not a gpuwitness record; give a .gwr file."
            )
        return archive

    def _check_members(self) -> set[str]:
        members = self._zip.infolist()
        self.inflated_bytes = inflated_bytes = sum(member.file_size for member in members)
        self.file_bytes = file_bytes = os.fstat(self._file.fileno()).st_size
        if inflated_bytes > limits.RECORD_BYTES or inflates_too_far(inflated_bytes, file_bytes):
            raise too_large(f"its {file_bytes} bytes would unpack to {inflated_bytes}")
        # Zip tools list the folder itself when a record is unpacked and packed again.
        most_bytes = {LOG: limits.RECORD_LOG_BYTES, CHECKPOINT: limits.CHECKPOINT_BYTES, BLOBS: 0}
        names: set[str] = set()
        for member in members:
            name = member.orig_filename
            if name != member.filename or not (name in most_bytes or _BLOB_NAME.fullmatch(name)):
                raise Altered(
                    "extra-member", f"The record has a member that nobody signed: {printable(name)}."
                )
            if name in names:
                raise Altered("extra-member", f"The record has two members named {name}.")
            if member.file_size > (most := most_bytes.get(name, limits.RECORD_BLOB_BYTES)):
                raise too_large(f"{name} is over {most} bytes")
            # zipfile cannot bound what its other methods unpack.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise WitnessError(
                    "not-a-record",
                    f"{name} uses a compression other than deflate; pack the record again with zip.",
                )
            names.add(name)
        for name in (LOG, CHECKPOINT):
            if name not in names:
                raise Altered("missing-member", f"The record has lost its {name}.")
        hashes = {name.removeprefix(BLOBS) for name in names - most_bytes.keys()}
        if len(hashes) > limits.RECORD_BLOBS:
            raise too_large(f"it has over {limits.RECORD_BLOBS} blobs")
        return hashes

    @contextmanager
    def _member(self, name: str) -> Iterator[IO[bytes]]:
        try:
            with self._zip.open(name) as member:
                yield member
        except _ZIP_ERRORS as error:
            raise Altered(
                "damaged-member", f"The record's {name} is damaged: {printable(str(error))}."
            ) from None

    def _chunks(self, name: str) -> Iterator[bytes]:
        # A member may understate its size, and only a read with a size stops inflating at it.
        with self._member(name) as member:
            while chunk := member.read(limits.MIB):
                yield chunk

    def checkpoint(self) -> bytes:
        return b"".join(self._chunks(CHECKPOINT))

    def lines(self) -> Iterator[bytes]:
        """Each with its line feed, unless it is torn or over the limit."""
        with self._member(LOG) as member:
            while line := member.readline(limits.RECORD_ENTRY_BYTES + 1):
                yield line

    def blob(self, hash: str) -> bytes:
        if hash not in self.blob_hashes:
            raise Altered("missing-blob", f"The record has lost {BLOBS}{printable(hash)}.")
        data = b"".join(self._chunks(BLOBS + hash))
        if hashlib.sha256(data).hexdigest() != hash:
            raise Altered("altered-blob", f"The record's {BLOBS}{hash} was changed: it has another hash.")
        return data


def _open_file(path: Path) -> _BoundedFile:
    try:
        if stat.S_ISREG(path.stat().st_mode):
            return _BoundedFile(io.FileIO(path))
        problem = "it is not a plain file"
    except OSError as error:
        problem = str(error.strerror)
    for folder in (path, Path(f"{path}.journal")):
        if os.path.isfile(folder / LOG) and folder.suffix == ".journal":  # noqa: PTH113 (never raises)
            raise WitnessError(
                "unsealed", f"The run has not been sealed; run `gpuwitness seal {folder}` first."
            )
    raise WitnessError("unreadable", f"Cannot read the record {path} ({problem}); give a .gwr file.")
