"""Makes the virtual device answer to `cuda` as a card with stock kernels would."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.device import disguise
from gpuwitness.runtime.operators.stock.card import Card, Philox
from gpuwitness.runtime.stock.autocast import casting
from gpuwitness.runtime.stock.settings import use_repeatable_settings


class _GeneratorType(type):
    stock = torch.Generator

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return cls.stock() if str(device) == "cpu" else Philox()

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.stock)


@contextmanager
def disguised_as(card: Card) -> Iterator[None]:
    own = [(torch.optim.Adam, "__init__"), (torch.optim.SGD, "__init__"), (torch_shim.adam_module, "adam")]
    kept = [(*each, getattr(*each)) for each in [*own, *((math, name) for name in disguise._LIBM)]]
    use_repeatable_settings()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch_shim, "generator", card.generator))
        stack.enter_context(disguise.disguised(card.profile))
        stack.enter_context(casting())
        generators = (torch.cuda, "default_generators", (card.generator,))
        for change in [*kept, generators, (torch, "Generator", _GeneratorType("Generator", (), {}))]:
            stack.enter_context(mock.patch.object(*change))
        yield
