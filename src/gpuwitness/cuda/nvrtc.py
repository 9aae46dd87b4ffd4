"""Compiles the worker's CUDA sources with whichever NVRTC on the host suits the card."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Iterator, Mapping
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from ..core.refusal import Refusal
from . import abi, libraries

# Contraction would round differently from the CPU's build of the same headers.
_OPTIONS = ("--std=c++17", "--fmad=false")
_LOG_CHARACTERS = 2000

_lock = threading.Lock()


class Compiler:
    """One copy of NVRTC. An architecture is a number, as in `sm_90`."""

    def __init__(self, library: ctypes.CDLL, path: str) -> None:
        self._library = library
        self._path = Path(path)
        self._images: dict[object, bytes] = {}
        self._locks: dict[object, threading.Lock] = {}
        count = c_int()
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        architectures = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", architectures)
        self.architectures: list[int] = sorted(architectures)

    def compile(self, file_name: str, sources: Mapping[str, str], architecture: int) -> bytes:
        """A cubin, or PTX for the driver to finish where the card is newer than this compiler."""
        if architecture in self.architectures:
            target, form = f"sm_{architecture}", "CUBIN"
        else:
            target, form = f"compute_{max(a for a in self.architectures if a < architecture)}", "PTX"
        key = (file_name, target, frozenset(sources.items()))
        # Card threads all want the same file at the same moment: the first compiles, and the rest wait.
        # NVRTC lets different programs compile at once.
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._images:
                self._images[key] = self._compile(file_name, sources, target, form)
            return self._images[key]

    def _compile(self, file_name: str, sources: Mapping[str, str], target: str, form: str) -> bytes:
        self._load_builtins()
        names = [name for name in sources if name != file_name]
        options = [f"--gpu-architecture={target}", *_OPTIONS]
        program = c_void_p()
        self._call(
            "nvrtcCreateProgram",
            byref(program),
            sources[file_name].encode(),
            file_name.encode(),
            len(names),
            _strings([sources[name] for name in names]),
            _strings(names),
        )
        try:
            status = self._library.nvrtcCompileProgram(program, len(options), _strings(options))
            if status:
                log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise Refusal(
                    "cuda-error",
                    f"{self._path} could not compile {file_name} for {target} (status {status}): "
                    + log[:_LOG_CHARACTERS].strip(),
                )
            return self._output(program, form)
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _load_builtins(self) -> None:
        # NVRTC opens its builtins by bare name, which in some wheels finds them only if already loaded.
        if self._path.is_absolute():
            for path in self._path.parent.glob("libnvrtc-builtins.so.*.*"):
                libraries.load(str(path), {})

    def _output(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{what}Size", program, byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, output)
        return output.raw

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status:
            raise Refusal("cuda-error", f"{name} in {self._path} failed with status {status}.")


def compilers(newest_major: int, chosen: tuple[str, ...] = ()) -> Iterator[Compiler]:
    """Each NVRTC on the host, loaded only as it is reached."""
    for path in libraries.toolkit_paths("libnvrtc", newest_major, chosen):
        with _lock:
            compiler = _open(path)
        if compiler:
            yield compiler


@functools.cache
def compiler_for(architecture: int, newest_major: int, chosen: tuple[str, ...]) -> Compiler:
    """The first NVRTC that knows the card, or else the first whose PTX the card can run."""
    others = []
    for compiler in compilers(newest_major, chosen):
        if architecture in compiler.architectures:
            return compiler
        others.append(compiler)
    for compiler in others:
        if compiler.architectures[0] < architecture:
            return compiler
    if others:
        oldest = min(compiler.architectures[0] for compiler in others)
        remedy = libraries.remedy("cuda-nvrtc", 12, chosen)
        raise Refusal(
            "no-nvrtc",
            f"The card (sm_{architecture}) is too old for the host's NVRTC (sm_{oldest} and later): "
            f"{remedy}.",
        )
    remedy = libraries.remedy("cuda-nvrtc", newest_major if architecture >= 75 else 12, chosen)
    raise Refusal("no-nvrtc", f"The host has no NVRTC that suits its CUDA {newest_major} driver: {remedy}.")


@functools.cache
def _open(path: str) -> Compiler | None:
    library = libraries.load(path, abi.NVRTC)
    return Compiler(library, path) if library else None


def _strings(texts: list[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))
