"""A simulated card under watch: its argon2 and vdf rounds, its lotteries, and what befalls it."""

import itertools
import random
import secrets
import struct
from typing import Any

from gpuwitness.hosts.sim import workloads
from gpuwitness.hosts.sim.card import Answer, Card, Feature
from gpuwitness.worker import puzzles
from gpuwitness.workloads import lottery
from gpuwitness.workloads.argon2 import spec as argon2
from gpuwitness.workloads.gemm import spec as gemm
from gpuwitness.workloads.size import SMALL
from gpuwitness.workloads.vdf import spec as vdf

# Modelled, not measured.
_HASHES_A_S = 1.5e6
_SQUARINGS_A_S = 1.1e9
CHANGE_ROUND = 10
"""When a tenant or an eviction begins, counting the rounds that set the pace."""


class Argon2(workloads.Timed):
    def prepare(self, memory_kib: int, batch: int) -> Answer:
        self.memory_kib = memory_kib
        return {"modelled_s": 2}, b""

    def commit(self, nonce: str, hashes: int) -> Answer:
        workload = argon2.Argon2(nonce=nonce, memory_kib=self.memory_kib, hashes=hashes)
        self._tree = workloads.Tree(list(workload.leaves(range(hashes))))
        return self.times(workload.work(SMALL) / _HASHES_A_S), self._tree.root

    def open(self, leaves: list[int]) -> Answer:
        return {"modelled_s": 0.05}, b"".join(map(self._tree.open, leaves))


class Vdf(workloads.Timed):
    def prepare(self) -> Answer:
        return {"modelled_s": 8}, b""

    def commit(self, nonce: str, chains: int, steps: int) -> Answer:
        drawn = (vdf.Vdf(nonce=nonce, delay=delay, chains=chains) for delay in range(steps, 0, -1))
        self._workload = next(each for each in drawn if each.steps == steps)
        self._tree = workloads.Tree(self.ends(self._workload))
        return self.times(self._workload.work(SMALL) / _SQUARINGS_A_S), self._tree.root

    def ends(self, workload: vdf.Vdf) -> list[bytes]:
        return list(workload.leaves(range(workload.chains)))

    def open(self, leaves: list[int], prime: str, coefficients: list[str]) -> Answer:
        bases, steps = self._workload.bases(leaves), self._workload.steps
        proof = puzzles.prove(bases, [*map(int, coefficients)], steps, int(prime))
        return {"modelled_s": 0.4}, b"".join(map(self._tree.open, leaves)) + proof


_PROBES: dict[str, Feature] = {
    "argon2": Argon2,
    "gemm": workloads.Gemm,
    "memory": workloads.Memory,
    "vdf": Vdf,
}


class Watch:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.probe: Any = None

    def prepare(self, probe: str, order: dict[str, Any]) -> Any:
        self.probe = {**_PROBES, **self.card.features}[probe](self.card)
        return self.probe.prepare(**order)

    def round(self, number: int, step: str, order: dict[str, Any]) -> Any:
        if step == "control":
            answer = dict.fromkeys(("elapsed_s", "modelled_s"), order["wait_s"]), bytes(order["reply_bytes"])
        elif step == "search":
            answer = self.search(self.slowed(number, 1.0), **order)
        elif isinstance(answer := self.probe.commit(**order), bytes):
            return answer
        else:
            answer = {key: self.slowed(number, work_s) for key, work_s in answer[0].items()}, answer[1]
        return answer[0] | {"modelled_s": answer[0]["modelled_s"] + self.link_s(number)}, answer[1]

    def open(self, **order: Any) -> Any:
        return self.probe.open(**order)

    def release(self) -> Any:
        return self.probe.release()

    def slowed(self, number: int, work_s: float) -> float:
        return work_s

    def link_s(self, number: int) -> float:
        return 0.0

    def search(
        self, stretch: float, difficulty: int, winners: int, window_s: float | None, **order: Any
    ) -> Answer:
        workload: argon2.Argon2 | gemm.Gemm
        if isinstance(self.probe, Argon2):
            workload, rate = argon2.Argon2(memory_kib=self.probe.memory_kib, **order), _HASHES_A_S
        else:
            workload, rate = self.probe.workload(**order), self.card.tflops * 1e12
        leaf_s = stretch * workload.work(SMALL) / workload.tree_leaves / rate / self.card.speed
        tried = (
            workload.tree_leaves if window_s is None else min(workload.tree_leaves, int(window_s / leaf_s))
        )
        winning = (each for each in range(tried) if lottery.wins(next(workload.leaves([each])), difficulty))
        found = list(itertools.islice(winning, winners))
        elapsed_s = leaf_s * (found[-1] + 1 if len(found) == winners else tried)
        return dict.fromkeys(("elapsed_s", "modelled_s"), elapsed_s), struct.pack(f"<{len(found)}Q", *found)


class TenantArrives(Watch):
    def slowed(self, number: int, work_s: float) -> float:
        """Two processes take turns on a card."""
        return work_s * (2 if number >= CHANGE_ROUND else 1)


class EvictsBetweenRounds(Watch):
    def slowed(self, number: int, work_s: float) -> float:
        """It lends out 30 GB, and fetches that part of the table back at 41 GB/s when asked."""
        return work_s + 30 / 41 * (number >= CHANGE_ROUND and isinstance(self.probe, workloads.Memory))


class BurstyLink(Watch):
    """One stretch of five rounds in a hundred is congested, and holds each reply for up to 8 s."""

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self._seed = secrets.randbits(64)

    def link_s(self, number: int) -> float:
        congested = random.Random(self._seed + number // 5).random() < 0.01
        return random.uniform(0, 8) if congested else 0.0


def heavy_tailed_s(chance: random.Random) -> float:
    return 0.028 + 0.002 * chance.paretovariate(1.5)
