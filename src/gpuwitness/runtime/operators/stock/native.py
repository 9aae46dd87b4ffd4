"""Calls the kernels in native/stock."""

import ctypes
import functools
import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gpuwitness.arithmetic import _arithmetic

Argument = Tensor | int | float | Sequence[int] | Sequence[float] | Sequence[Tensor] | torch.dtype | None

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}
"""`Type` in native/stock/library.h."""
_idle = False


@functools.cache
def _library(path: str) -> ctypes.CDLL:
    found = importlib.util.find_spec(f"{__package__}._{path}")
    return ctypes.CDLL((found and found.origin) or f"_{path}.so")


def _passed(x: Argument) -> Any:
    if isinstance(x, Tensor):
        return ctypes.c_void_p(x.data_ptr())
    if isinstance(x, int):
        return ctypes.c_int64(x)
    if isinstance(x, float):
        return ctypes.c_double(x)
    if isinstance(x, torch.dtype):
        return ctypes.c_int64(TYPES[x])
    if x is None:
        return None
    kind: Any = ctypes.c_double if any(isinstance(each, float) for each in x) else ctypes.c_int64
    return (kind * len(x))(*(each.data_ptr() if isinstance(each, Tensor) else each for each in x))


def call(kernel: str, *arguments: Argument) -> None:
    """A tensor goes as its address, an int or a dtype as `Int`, a float as a double, a list as an array."""
    if not _idle:
        library = _library(_arithmetic.vectors())
        library.use_threads(ctypes.c_int64(torch.get_num_threads()))
        getattr(library, kernel)(*map(_passed, arguments))


def is_idle() -> bool:
    return _idle


@contextmanager
def idle() -> Iterator[None]:
    """Kernels do nothing, as in the steps that an audit skips. Shapes and generators come out the same."""
    global _idle
    before, _idle = _idle, True
    try:
        yield
    finally:
        _idle = before
