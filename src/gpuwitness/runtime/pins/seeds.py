"""Gives each generator that is made with no seed one that is the same in every run."""

import collections
import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import numpy as np
import torch

_seed = random.Random.seed
_PASSED_OVER = (__name__, "random", "numpy.random")


def _asker() -> str:
    """The module that wants a seed."""
    frame: FrameType | None = sys._getframe()
    while frame:
        name = str(frame.f_globals.get("__name__"))
        if name not in _PASSED_OVER and name.rpartition(".")[0] not in _PASSED_OVER:
            return "__main__" if name == "__mp_main__" else name
        frame = frame.f_back
    return ""


class Seeds:
    """A seed follows from the process, the module that asks, and how often that module has asked.

    So a library that makes a generator as it is imported moves no other, whenever it was imported.
    """

    def __init__(self) -> None:
        self._asked: collections.Counter[str] = collections.Counter()
        self._lineage: tuple[int, ...] = ()
        self._children = 0

    def take(self, bits: int, asker: str | None = None) -> int:
        asker = _asker() if asker is None else asker
        self._asked[asker] += 1
        text = f"{list(self._lineage)} {asker} {self._asked[asker]}"
        return int.from_bytes(hashlib.shake_256(text.encode()).digest(-(-bits // 8))) % (1 << bits)

    def next_child(self) -> tuple[int, ...]:
        self._children += 1
        return (*self._lineage, self._children)

    def become(self, lineage: tuple[int, ...]) -> None:
        self._asked.clear()
        self._lineage, self._children = lineage, 0
        random.seed(self.take(128, "random"))  # A fork has seeded it from the system.

    @contextmanager
    def supplied(self) -> Iterator[None]:
        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            # The standard library wants names that no other process has, as for temporary files.
            if a is None and _asker().partition(".")[0] not in sys.stdlib_module_names - {"__main__"}:
                a = self.take(128)
            _seed(generator, a, version)

        def seed_torch() -> int:
            return torch.manual_seed(self.take(63)).initial_seed()

        shared = vars(random)["_inst"]
        with (
            mock.patch.object(random.Random, "seed", seed),
            mock.patch.object(random, "seed", lambda a=None, version=2: seed(shared, a, version)),
            mock.patch.object(np.random.bit_generator, "randbits", self.take),
            mock.patch.object(torch, "seed", seed_torch),
            mock.patch.object(torch.random, "seed", seed_torch),
        ):
            yield
