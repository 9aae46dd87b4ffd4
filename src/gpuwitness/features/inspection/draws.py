"""Follows each card's generator through a script's random draws."""

import collections
from typing import Any

import torch
from torch import Tensor

from gpuwitness.features.inspection.philox import THREADS, Launch
from gpuwitness.features.inspection.result import Draw
from gpuwitness.runtime import torch_shim

_REAL = {"rand", "randn", "uniform", "normal", "exponential", "cauchy", "log_normal", "geometric"}
# Whole numbers of a range this wide take 64 bits each: random_from_to_kernel in DistributionTemplates.h.
_WIDE_RANGE = 1 << 28


def is_draw(op: torch_shim.Op, given: dict[str, Any]) -> bool:
    if torch_shim.names(op)[0] == "attention":
        return bool(given["keep"] < 1)
    return torch.Tag.nondeterministic_seeded in op.tags


def launch_of(name: str, given: dict[str, Any], out: Tensor) -> Launch | None:
    """None for a kernel that is not modelled."""
    name, count = name.removesuffix("_like").removesuffix("_"), out.numel()
    if name in _REAL or (name == "bernoulli" and isinstance(given.get("p"), float)):
        return Launch(count, 2 if out.dtype is torch.float64 else 4)
    if name in ("randint", "random") and isinstance(high := given.get("high", given.get("to")), int):
        return Launch(count, 2 if high - given.get("low", given.get("from", 0)) >= _WIDE_RANGE else 4)
    if name == "multinomial" and (given["num_samples"] == 1 or not given.get("replacement")):
        return launch_of("exponential", {}, given["self"])
    if name == "native_dropout":  # Dropout.cu: a thread takes up to 16 bytes, if such runs fill the tensor.
        return Launch(count, 4, min(16 // out.itemsize, count & -count))
    return None


class _Site:
    """The calls of one operator from one line."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.marks: set[tuple[tuple[int, int], ...]] = set()
        """For each call, every card's layout and offset. Cards draw alike where both are equal."""

    def row(self, name: str, line: str) -> Draw:
        groups = collections.defaultdict(list)
        for card, marks in zip(THREADS, zip(*self.marks, strict=True), strict=False):
            groups[marks].append(card)
        shifted = len(groups) > len({tuple(layout for layout, _ in marks) for marks in groups})
        alike = tuple(map(tuple, groups.values())) or None
        return Draw(name, line, alike, shifted, len(self.sizes), max(self.sizes))


class Draws:
    def __init__(self) -> None:
        # By a generator's state, which makes seeding again, and going back to a saved state, come out right.
        self._offsets: dict[int, tuple[int, ...]] = {}
        self._sites: dict[tuple[str, str, bool], _Site] = {}

    @staticmethod
    def state(given: dict[str, Any]) -> int:
        return hash((given.get("generator") or torch_shim.generator).get_state().numpy().tobytes())

    def note(self, name: str, line: str, given: dict[str, Any], out: Tensor, state_before: int) -> None:
        if not out.numel():
            return
        # An operator that receipts lack has not moved the generator.
        torch.rand((), generator=given.get("generator") or torch_shim.generator, device="cpu")
        offsets = self._offsets.get(state_before, (0,) * len(THREADS))
        launch = launch_of(name, given, out)
        site = self._sites.setdefault((name, line, launch is None), _Site())
        site.sizes.append(out.numel())
        if launch:
            layouts = [launch.layout(threads) for threads in THREADS.values()]
            site.marks.add(tuple(zip(layouts, offsets, strict=True)))
            offsets = tuple(at + launch.advance(n) for at, n in zip(offsets, THREADS.values(), strict=True))
        self._offsets[self.state(given)] = offsets

    def rows(self) -> tuple[Draw, ...]:
        return tuple(site.row(name, line) for (name, line, _), site in self._sites.items())
