"""Which line of a script an operator comes from, and which lines made the settings that govern it."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.backends import cuda, cudnn

from gpuwitness.runtime import torch_shim

_C: Any = torch._C
_PACKAGE = Path(__file__).parents[2]
_RECURRENT = {kind.forward.__code__ for kind in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU)}
_CUDNN: Any = cudnn
_HOLDERS = {
    "torch.backends": torch.backends,
    "torch.backends.cuda.matmul": cuda.matmul,
    "torch.backends.cudnn": cudnn,
    "torch.backends.cudnn.conv": _CUDNN.conv,
    "torch.backends.cudnn.rnn": _CUDNN.rnn,
}
# What each setting governs, among the switches that bear on precision.
_GOVERNS = {
    "torch.backends.fp32_precision": ("matmul", "conv", "rnn"),
    "torch.backends.cuda.matmul.allow_tf32": ("matmul",),
    "torch.backends.cuda.matmul.fp32_precision": ("matmul",),
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction": ("bf16 sums",),
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction": ("fp16 sums",),
    "torch.backends.cuda.matmul.allow_fp16_accumulation": ("fp16 accumulation",),
    "torch.backends.cudnn.allow_tf32": ("conv", "rnn"),
    "torch.backends.cudnn.fp32_precision": ("matmul", "conv", "rnn"),
    "torch.backends.cudnn.conv.fp32_precision": ("conv",),
    "torch.backends.cudnn.rnn.fp32_precision": ("rnn",),
}
_SWITCHES: dict[str, tuple[str, Callable[[], bool]]] = {
    "matmul": ("cuda.matmul.allow_tf32", lambda: torch_shim.allows_tf32("matmul")),
    "conv": ("cudnn.allow_tf32", lambda: torch_shim.allows_tf32("conv")),
    "rnn": ("cudnn.allow_tf32", lambda: torch_shim.allows_tf32("rnn")),
    **{
        switch: (f"cuda.matmul.{name}", functools.partial(getattr, cuda.matmul, name))
        for switch, name in (
            ("bf16 sums", "allow_bf16_reduced_precision_reduction"),
            ("fp16 sums", "allow_fp16_reduced_precision_reduction"),
            ("fp16 accumulation", "allow_fp16_accumulation"),
        )
    },
}


class Cause(NamedTuple):
    setting: str
    set_at: str | None = None


class Origin(NamedTuple):
    line: str
    autocast: Cause | None
    recurrent: bool
    """Part of a layer that a card runs whole, in cuDNN."""


class Origins:
    def __init__(self, script: Path) -> None:
        self._script = script
        self._names = functools.cache(self._name)
        self._said: dict[str, Cause] = {}
        self._autocasts: list[Cause | None] = [None]
        self._forward: dict[int, Origin] = {}
        self._numbered: int = _C._autograd._get_sequence_nr()

    def _name(self, file: str) -> str | None:
        """None unless the file is the script's own."""
        path, folder = Path(file), self._script.parent
        if not path.is_relative_to(folder) or path.is_relative_to(_PACKAGE):
            return None
        own = path.relative_to(folder)
        return None if {"site-packages", "dist-packages"} & set(own.parts) else own.as_posix()

    def here(self) -> Origin:
        frame: Any = sys._getframe()
        recurrent = False
        while frame and not self._names(frame.f_code.co_filename):
            recurrent |= frame.f_code in _RECURRENT
            frame = frame.f_back
        line = f"{self._names(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else self._script.name
        return Origin(line, self._autocasts[-1], recurrent)

    def of_operator(self) -> Origin:
        """Autograd numbers a node just before its operator runs, which ties the backward pass to a line."""
        node = _C._current_autograd_node()
        if node and not torch.is_grad_enabled() and (origin := self._forward.get(node._sequence_nr())):
            return origin
        origin = self.here()
        numbered, self._numbered = self._numbered, _C._autograd._get_sequence_nr()
        self._forward.update(dict.fromkeys(range(numbered, self._numbered), origin))
        return origin

    def switch(self, name: str) -> tuple[bool, Cause]:
        attribute, read = _SWITCHES[name]
        return read(), self._said.get(name, Cause(f"torch.backends.{attribute} = {read()}"))

    def _assign(self, stock: Callable[..., None], holder: object, name: str, value: object) -> None:
        setting = next((f"{path}.{name}" for path, each in _HOLDERS.items() if each is holder), "")
        before = {switch: _SWITCHES[switch][1]() for switch in _GOVERNS.get(setting, ())}
        stock(holder, name, value)
        for switch, was in before.items():
            # A general setting yields to a particular one, so it is the cause only of what it changed.
            if len(before) < 3 or _SWITCHES[switch][1]() != was:
                self._said[switch] = Cause(f"{setting} = {value!r}", self.here().line)

    def _set_precision(self, stock: Callable[[str], None], precision: str) -> None:
        stock(precision)
        self._said["matmul"] = Cause(f"torch.set_float32_matmul_precision({precision!r})", self.here().line)

    def _enter(self, stock: Callable[..., Any], autocast: Any) -> Any:
        entered = stock(autocast)
        cause = Cause(f"torch.autocast to {autocast.fast_dtype}", self.here().line)
        on_device = cause if torch.is_autocast_enabled(torch_shim.NAME) else None
        self._autocasts.append(on_device if autocast.device == torch_shim.NAME else self._autocasts[-1])
        return entered

    def _exit(self, stock: Callable[..., Any], *args: Any) -> Any:
        self._autocasts.pop()
        return stock(*args)

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind in {type(holder) for holder in _HOLDERS.values()}:
                stack.enter_context(wrapped(kind, "__setattr__", self._assign))
            stack.enter_context(wrapped(torch, "set_float32_matmul_precision", self._set_precision))
            stack.enter_context(wrapped(torch.autocast, "__enter__", self._enter))
            stack.enter_context(wrapped(torch.autocast, "__exit__", self._exit))
            yield


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """The wrapper takes the stock function first. Whoever imported it meanwhile has stock after."""
    stock = getattr(owner, name)
    calls: list[Callable[..., Any]] = [stock, functools.partial(wrapper, stock)]
    try:
        with mock.patch.object(owner, name, lambda *args, **kwargs: calls[-1](*args, **kwargs)):
            yield
    finally:
        calls.pop()
