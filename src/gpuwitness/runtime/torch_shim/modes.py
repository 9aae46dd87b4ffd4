"""Dispatch and function modes, and the private places in torch's Python that a run wraps."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _device, _python_dispatch

_C: Any = torch._C
_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)


DeviceContext: Any = _device.DeviceContext
no_dispatch_modes: Any = _python_dispatch._disable_current_modes
below_autograd: Any = _C._AutoDispatchBelowAutograd
no_function_modes: Any = _C.DisableTorchFunction
adam_module: Any = importlib.import_module("torch.optim.adam")


_Mode: Any = _python_dispatch.TorchDispatchMode


class DispatchMode(_Mode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, so torch need not wrap each call in a guard against that."""
        return False


def outside_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_AUTOCAST)


def without_function_mode(kind: type, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    modes: Any = torch.overrides
    if not isinstance(modes._get_current_function_mode(), kind):
        return function(*args, **kwargs)
    with modes._pop_mode_temporarily():
        return function(*args, **kwargs)


BACKWARD = (torch.autograd, "_engine_run_backward")
PER_WEIGHT_LOOPS = [
    (torch.optim.Adam, "_init_group"),
    (torch.optim.Optimizer, "zero_grad"),
    (torch.nn.utils.clip_grad, "_get_total_norm"),
    (torch.nn.utils.clip_grad, "_clip_grads_with_norm_"),
]
"""torch's own Python, which asks several things of each weight at each step, and names no device."""
CUDA_READY = (torch.cuda, "_initialized")


def load_compiler() -> None:
    importlib.import_module("torch._dynamo")
