"""Lets a rank call its one real card by any rank's number, as it may the virtual device."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.ranks.variables import this_place

_FIRST = torch.device("cuda", 0)


def _first(device: Any) -> Any:
    is_card = type(device) is int or (
        isinstance(device, str | torch.device) and str(device).startswith("cuda")
    )
    return _FIRST if is_card else device


class _Renaming(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and "device" in kwargs and call is not torch.device:
            kwargs["device"] = _first(kwargs["device"])
        if len(args) > 1 and (call is Tensor.to or call is Tensor.cuda):
            args = args[0], _first(args[1]), *args[2:]
        return call(*args, **kwargs or {})


def _counting(stock: Callable[[], int], ranks: int) -> Callable[[], int]:
    """torch's own Python must have the truth."""
    return lambda: stock() if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.") else ranks


def _index(stock: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    return min(stock(*args, **kwargs), 0)


def _default_device(stock: Callable[..., None]) -> Callable[..., None]:
    """It is given to a call only after `_Renaming` has seen that call."""
    return lambda context, device: stock(context, _first(device))


def _restored(storage: Any, location: str) -> Any:
    return storage.to(device=_FIRST) if location.startswith("cuda") else None


@contextmanager
def as_any_ranks_card() -> Iterator[None]:
    with ExitStack() as stack:
        if place := this_place():
            changes: list[tuple[Any, str, Any]] = [
                *(
                    (each, "device_count", _counting(each.device_count, place.ranks))
                    for each in (torch.cuda, torch.accelerator)
                ),
                *((*each, functools.partial(_index, getattr(*each))) for each in torch_shim.DEVICE_INDICES),
                (torch_shim.DeviceContext, "__init__", _default_device(torch_shim.DeviceContext.__init__)),
                torch_shim.restoring_first(_restored),
            ]
            for change in changes:
                stack.enter_context(mock.patch.object(*change))
            if place.rank:
                stack.enter_context(_Renaming())
        yield
