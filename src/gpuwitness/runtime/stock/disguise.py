"""Makes the virtual device answer to `cuda` as a card with stock kernels would."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.device.disguise import disguised, properties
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
    use_repeatable_settings()
    changes = [
        (torch.cuda, "default_generators", (card.generator,)),
        (torch, "Generator", _GeneratorType("Generator", (), {})),
    ]
    with (
        mock.patch.object(torch_shim, "generator", card.generator),
        disguised(properties(card.profile, card.sms), changes),
        casting(card.torch),
    ):
        yield
