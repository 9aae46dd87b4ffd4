"""Where a command leaves its work until it has finished, among the user's own files."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

import msgspec

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.home import home

T = TypeVar("T")


class ResumeFolder:
    """The same `task` finds the same folder. It is cleared once the task has come to a result."""

    keep = False
    """Leaves it even then."""

    def __init__(self, *task: object) -> None:
        self._name = hashlib.sha256(ascii(task).encode()).hexdigest()[:32]

    def __enter__(self) -> Self:
        # The same command may be running already, or several times. Each then takes the next free folder.
        for twin in range(1 << 16):
            self.folder = home().absolute() / "resume" / f"{self._name}-{twin}"
            with self._writing():
                self.folder.mkdir(parents=True, exist_ok=True)
                self._lock = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                os.close(self._lock)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if (error_type is None and not self.keep) or not (self.folder / "notes.json").exists():
            shutil.rmtree(self.folder, ignore_errors=True)
        fcntl.flock(self._lock, fcntl.LOCK_UN)  # A DataLoader's workers may still hold a copy.
        os.close(self._lock)

    def read(self, shape: type[T]) -> T | None:
        try:
            return msgspec.json.decode((self.folder / "notes.json").read_bytes(), type=shape)
        except (OSError, msgspec.DecodeError):
            return None

    def write(self, notes: object) -> None:
        with self._writing():
            (self.folder / "draft").write_bytes(msgspec.json.encode(notes))
            (self.folder / "draft").replace(self.folder / "notes.json")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = (
                f"Cannot write in {self.folder} ({error.strerror}); set GPUWITNESS_HOME to another place."
            )
            raise WitnessError("unwritable", message) from None
