"""Finds, names and hashes what training changes: the models, and their optimizers' own tensors."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.optim import Optimizer

# As safetensors names them.
_TYPE_NAMES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL"},
}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def bytes_of(x: Tensor) -> memoryview:
    """Of a contiguous tensor on the host, for as long as it lives."""
    return memoryview((ctypes.c_char * x.nbytes).from_address(x.data_ptr()))


def form_of(x: Tensor) -> tuple[str, torch.Size]:
    """What a digest says of a tensor, beside its bytes."""
    return _TYPE_NAMES.get(x.dtype, str(x.dtype)), x.shape


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}


class State:
    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._models: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []

    def note_module(self, module: nn.Module, *_: Any) -> None:
        self._modules[id(module)] = module

    @contextmanager
    def noting_modules(self) -> Iterator[None]:
        stock: Any = nn.Module.__setstate__

        def restore(module: nn.Module, state: Any) -> None:
            stock(module, state)
            self.note_module(module)

        with (
            modules.register_module_module_registration_hook(self.note_module),
            modules.register_module_parameter_registration_hook(self.note_module),
            # A module that is copied or unpickled registers nothing.
            mock.patch.object(nn.Module, "__setstate__", restore),
        ):
            yield

    def note_optimizer(self, optimizer: Optimizer) -> None:
        """Its models are the outermost modules that hold any of its weights."""
        if optimizer in self._optimizers:
            return
        self._optimizers.append(optimizer)
        trained = {id(x) for group in optimizer.param_groups for x in group["params"]}
        owners = [each for each in self._modules.values() if trained & set(map(id, each.parameters()))]
        inner = {id(child) for each in owners for child in each.children()}
        self._models += [each for each in owners if id(each) not in inner and each not in self._models]

    def tensors(self) -> dict[str, Tensor]:
        named: dict[int, tuple[str, Tensor]] = {}
        for number, model in enumerate(self._models):
            for name, x in _tensors_of(model).items():
                named.setdefault(id(x), (f"model {number + 1}: " * (number > 0) + name, x))
        kept = {}
        for number, optimizer in enumerate(self._optimizers):
            for x in (x for group in optimizer.param_groups for x in group["params"]):
                name = named.setdefault(id(x), (f"weight {len(named)}", x))[0]
                for key, value in sorted(optimizer.state.get(x, {}).items()):
                    if isinstance(value, Tensor):
                        kept[f"optimizer {number + 1}: " * (number > 0) + f"{name}/{key}"] = value
        return dict(named.values()) | kept

    def weights(self) -> list[dict[tuple[str, ...], Tensor]]:
        """Of each model. A tied weight has several names."""
        return list(map(_weights_of, self._models))


def _weights_of(model: nn.Module) -> dict[tuple[str, ...], Tensor]:
    tied: dict[int, tuple[Tensor, list[str]]] = {}
    for name, x in _tensors_of(model).items():
        tied.setdefault(id(x), (x, []))[1].append(name)
    return {tuple(names): x for x, names in tied.values()}
