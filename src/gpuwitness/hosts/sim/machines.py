"""`sim:NAME@MACHINE`: a simulated host with dies of its own, which it shares with that machine's listings."""

import hashlib
import random
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from gpuwitness.hosts.sim.card import Host
from gpuwitness.workloads.simulation import Answer, Card, Feature

_AT_WORK: weakref.WeakSet["Listed"] = weakref.WeakSet()
_STARTS, _ENDS = ("gemm.prepare", "memory.prepare"), ("gemm.release", "memory.scan")


class Listed(Host):
    """Listings of one machine that are at work in one process take equal turns on its cards."""

    def __init__(
        self,
        machine: str,
        cards: list[Card],
        features: Mapping[str, Feature],
        delay_s: Callable[[random.Random], float],
    ) -> None:
        self.machine = machine
        first = int.from_bytes(hashlib.sha256(ascii(machine).encode()).digest()[:7])
        dies = [first + (place if card.die is None else card.die) for place, card in enumerate(cards)]
        own = [msgspec.structs.replace(card, die=die) for card, die in zip(cards, dies, strict=True)]
        super().__init__(own, features, delay_s)

    def handle(self, card: int, op: str, args: dict[str, Any], body: bytes) -> Answer | bytes:
        if op in _STARTS:
            _AT_WORK.add(self)
        elif op in _ENDS:
            _AT_WORK.discard(self)
        answer = super().handle(card, op, args, body)
        if isinstance(answer, bytes) or not op.endswith(".commit"):
            return answer
        turns = 1 + sum(other is not self and other.machine == self.machine for other in _AT_WORK)
        value, body = answer
        return value | {key: value[key] * turns for key in ("elapsed_s", "modelled_s") if key in value}, body
