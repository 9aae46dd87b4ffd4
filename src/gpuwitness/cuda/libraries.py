"""Finds NVIDIA's libraries on a rented image, without importing torch."""

from __future__ import annotations

import ctypes
import glob
import os
import site
import sys
from collections.abc import Iterator
from pathlib import Path

from .abi import Prototypes

PATH_VARIABLE = "GPUWITNESS_CUDA_PATH"
CUDA_MAJORS = (13, 12)

# Under site-packages: CUDA 13's wheels, CUDA 12's, and torch builds that bundle their libraries.
_IN_WHEELS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", "nvidia/cublas/lib", "torch/lib")
_IN_PREFIX = ("lib64", "lib", "targets/*/lib")
# A login over ssh activates no environment, so the one that holds torch is often not our own.
_PREFIXES = (
    *("/opt/*conda*", "/opt/*conda*/envs/*", "~/*conda*", "~/*conda*/envs/*"),
    *("/opt/venv", "/opt/*torch*", "/opt/*/.venv", "/opt/*/venv", "/venv/*", "~/.venv", "~/venv"),
)
_SYSTEM_PREFIXES = ("/usr/local/cuda*", "/opt/cuda", "/usr/local", "/usr")
# Containers and WSL mount the driver here, and name it in a variable that an ssh login lacks.
_DRIVER_FOLDERS = ("/usr/local/nvidia/lib64", "/usr/lib64-nvidia", "/usr/lib/wsl/lib")


def chosen_folders() -> tuple[str, ...]:
    """The folders that the user named, if any."""
    return _folders_in(PATH_VARIABLE)


def driver_library(name: str, prototypes: Prototypes, chosen: tuple[str, ...]) -> ctypes.CDLL | None:
    """libcuda or NVML. The loader comes before our guesses: it knows which copy fits the kernel module."""
    paths = [*(f"{folder}/{name}" for folder in chosen), name]
    paths += [f"{folder}/{name}" for folder in _DRIVER_FOLDERS]
    return next(filter(None, (load(path, prototypes) for path in paths)), None)


def toolkit_paths(stem: str, newest_major: int, chosen: tuple[str, ...]) -> Iterator[str]:
    """Each copy of a toolkit library such as `libnvrtc`, best first; last, bare names for the loader."""
    names = [f"{stem}.so.{major}" for major in CUDA_MAJORS if major <= newest_major]
    seen = set()
    for folder in chosen or _toolkit_folders():
        for name in names:
            path = f"{folder}/{name}"
            # Unlike Path.is_file, this does not raise on a folder that we may not enter.
            if os.path.isfile(path) and Path(path).resolve() not in seen:  # noqa: PTH113
                seen.add(Path(path).resolve())
                yield path
    if not chosen:
        yield from names


def remedy(component: str, major: int, chosen: tuple[str, ...]) -> str:
    """What to do about a missing toolkit library, as the end of a sentence."""
    install = f"run `pip install nvidia-{component}{'' if major >= 13 else '-cu12'}` there"
    if chosen:
        return f"add its folder to {PATH_VARIABLE}, which replaces the search, or unset that and {install}"
    return f"{install}, or name the library's folder in {PATH_VARIABLE}"


def load(path: str, prototypes: Prototypes) -> ctypes.CDLL | None:
    """The library with its argument types declared, or None if it does not load."""
    try:
        library = ctypes.CDLL(path)
    except OSError:
        return None
    for name, arguments in prototypes.items():
        if hasattr(library, name):
            getattr(library, name).argtypes = arguments
    return library


def _toolkit_folders() -> Iterator[str]:
    # Our own interpreter's wheels come first. A process holds one library of each name, and a
    # torch imported later breaks on a cuBLASLt that does not match its own cuBLAS.
    packages = [*filter(None, sys.path), *site.getsitepackages(), site.getusersitepackages()]
    yield from (f"{folder}/{inner}" for folder in packages for inner in _IN_WHEELS)
    yield from _folders_in("LD_LIBRARY_PATH")
    named = (sys.prefix, *_folders_in("CONDA_PREFIX"), *_folders_in("CUDA_HOME"))
    for prefix in (*map(glob.escape, named), *_PREFIXES, *_SYSTEM_PREFIXES):
        for inner in (*_IN_PREFIX, *(f"lib/python3*/*-packages/{wheel}" for wheel in _IN_WHEELS)):
            yield from sorted(glob.glob(os.path.expanduser(f"{prefix}/{inner}")), reverse=True)  # noqa: PTH111, PTH207


def _folders_in(variable: str) -> tuple[str, ...]:
    return tuple(filter(None, os.environ.get(variable, "").split(os.pathsep)))
