"""Notes the files that a script reads, and the libraries that it and its own modules import."""

import ast
import hashlib
import importlib
import os
import site
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any
from unittest import mock

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.home import home
from gpuwitness.features.receipts.receipt import File, Library

_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr", "/lib", "/run")
# Libraries read these unasked. They are the user's own, so two honest runs differ in them.
_PERSONAL = (".netrc", ".config", ".aws", ".ssh", ".gitconfig", ".cache/matplotlib")
# An audit hook cannot be removed, so there is one, and it tells whoever is listed here.
_listeners: list[Callable[..., None]] = []


def _hear(event: str, args: Any) -> None:
    if event == "open" and _listeners:
        _listeners[-1](*args)
    elif event == "import" and _listeners and args[1]:  # A compiled module, which Python does not open.
        _listeners[-1](args[1], None, os.O_RDONLY)


sys.addaudithook(_hear)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def script_sha256(path: Path) -> str:
    try:
        sha256 = sha256_of(path)
    except OSError as error:
        raise WitnessError("missing-file", f"Cannot read the script {path}: {error.strerror}.") from None
    # Python would run a zip archive at a script's end, in place of the text that its auditor has read.
    if path.suffix == ".ipynb" or zipfile.is_zipfile(path):
        raise WitnessError("bad-usage", f"{path.name} is a notebook or an archive; give a Python script.")
    return sha256


@contextmanager
def _seeing_safetensors() -> Iterator[None]:
    """It reads and writes in Rust, unseen by the audit hook."""
    modules = [importlib.import_module(name) for name in ("safetensors", "safetensors.torch")]
    stock = modules[0].safe_open

    def safe_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
        with suppress(OSError):
            Path(filename).open("rb").close()
        return stock(filename, *args, **kwargs)

    with (
        mock.patch.object(modules[0], "safe_open", safe_open),
        mock.patch.object(modules[1], "safe_open", safe_open),
    ):
        yield


def _personal() -> list[str]:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    token = os.environ.get("HF_TOKEN_PATH", os.environ.get("HF_HOME", f"{cache}/huggingface") + "/token")
    places = [token, f"{token}/../stored_tokens", *(f"~/{name}" for name in _PERSONAL)]
    return [os.path.normpath(os.path.expanduser(place)) for place in places]  # noqa: PTH111  # It never raises.


def _imported_by(source: bytes) -> set[str]:
    names = set()
    with suppress(SyntaxError, ValueError):  # Running it will say so better.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


class Inputs:
    def __init__(self, script: Path, emit: Callable[[File | Library], None]) -> None:
        self._script, self._emit, self._process = script, emit, os.getpid()
        self._seen = {script}
        self._libraries: set[str] = set()
        self._count = 0
        self._busy = False
        self._started = time.time()
        installed: list[str | Path] = [
            *_SYSTEM,
            sys.prefix,
            sys.base_prefix,
            *sys.path,
            site.getusersitepackages(),
            home(),
            *_personal(),
            *filter(None, [sys.pycache_prefix]),
        ]
        # The deepest folder that holds a file says whether it is the script's own.
        foreign = [Path(place) for place in [*installed, Path(__file__).parents[2]]]
        self._owners = {form: False for place in foreign for form in (place.absolute(), place.resolve())}
        self._owners |= {script.parent: True, Path.cwd(): True}

    @contextmanager
    def watched(self) -> Iterator[None]:
        self._note_libraries({"torch"} | _imported_by(self._script.read_bytes()))
        _listeners.append(self._opened)
        try:
            with _seeing_safetensors(), self._compiling_afresh():
                yield
        finally:
            _listeners.remove(self._opened)

    @contextmanager
    def _compiling_afresh(self) -> Iterator[None]:
        """What runs is the source that is hashed. A `__pycache__` beside it can hold any code at all."""
        stock = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> Any:
            if not self._is_own(Path(loader.path).absolute()):
                return stock(loader, name)
            return loader.source_to_code(loader.get_data(loader.path), loader.path)

        with mock.patch.object(SourceFileLoader, "get_code", get_code):
            yield

    def _opened(self, name: Any, _: Any, flags: int) -> None:
        if self._busy or isinstance(name, int) or os.getpid() != self._process:
            return
        self._busy = True
        try:
            path = Path(os.path.abspath(os.fsdecode(name)))  # noqa: PTH100  # A link keeps its own name.
            if flags & os.O_ACCMODE == os.O_WRONLY or flags & (os.O_TRUNC | os.O_EXCL | os.O_APPEND):
                self._seen.add(path)  # What a run writes is no input to it.
            elif path not in self._seen and self._is_own(path) and self._was_there(path):
                self._seen.add(path)
                self._note(path)
        finally:
            self._busy = False

    def _is_own(self, path: Path) -> bool:
        return next((self._owners[place] for place in (path, *path.parents) if place in self._owners), True)

    def _was_there(self, path: Path) -> bool:
        """`torch.save` writes unseen by the audit hook. An archive can set any mtime, but no ctime."""
        with suppress(OSError, ValueError):
            status = path.stat()
            return path.is_file() and min(status.st_mtime, status.st_ctime) < self._started
        return False

    def _note(self, path: Path) -> None:
        self._count += 1
        if self._count <= limits.RECEIPT_FILES:
            beside = path.is_relative_to(self._script.parent)
            name = path.relative_to(self._script.parent).as_posix() if beside else path.name
            self._emit(File(os.fsencode(name).decode(errors="replace"), sha256_of(path), beside))
        if path.suffix == ".py":
            self._note_libraries(_imported_by(path.read_bytes()))

    def _note_libraries(self, names: set[str]) -> None:
        for name in sorted(names - self._libraries):
            self._libraries.add(name)
            with suppress(metadata.PackageNotFoundError):
                self._emit(Library(name, metadata.version(name)))
