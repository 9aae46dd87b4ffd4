"""A reading of one die, and the traits by which readings are compared."""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpuwitness.core import limits
from gpuwitness.hosts.inventory import Inventory, Text
from gpuwitness.hosts.session import Refused, Session
from gpuwitness.workloads.die.layout import (
    BLOCKS,
    FRACTION,
    KEPT_ADDRESSES,
    LATENCY_BINS,
    MARKS,
    READING_VERSION,
)
from gpuwitness.workloads.die.spec import body_bytes, part_counts

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
_Sms = Annotated[int, msgspec.Meta(ge=1, le=limits.CARD_SMS)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]

READOUTS = ("numbers_only", "per_sm", "floor_plan", "lost_cycles")
# On six H100s, means of 8 blocks part cards as well as single blocks do, and means of 16 less well.
_BLOCKS_A_TRAIT = 8
_BLOCK_TRAITS = BLOCKS // _BLOCKS_A_TRAIT
# Root mean square. Hopper has patterns of 98 and 16 cycles, and then none over 3.
_PATTERN_CYCLES = 6
# From 33 us on, by when most clocks have locked again.
_SCORED_MARKS = slice(3, None)
# A Hopper's usual drift is under 0.08, and a reading takes a second.
_STEADY, _TRIES = 0.1, 2


class Series(NamedTuple):
    """Only readings of one series can be compared."""

    model: str
    sms: int
    probe: int

    @property
    def width(self) -> int:
        return _BLOCK_TRAITS + (len(READOUTS) - 1) * self.sms


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    model: Text
    """As the host reports it."""
    sms: _Sms
    probe: Annotated[int, msgspec.Meta(ge=1, le=1000)]
    """The version of the reading."""
    paused: _Share
    """The share of time that the card gave to other processes."""
    simulated: bool
    taken: Text
    driver: Text | None = None
    body: bytes = b""

    @property
    def series(self) -> Series:
        return Series(self.model, self.sms, self.probe)

    @property
    def id(self) -> str:
        """A card takes the id of its first reading."""
        return hashlib.sha256(self.body).hexdigest()[:12]

    @property
    def is_whole(self) -> bool:
        """Another version's bytes are kept, but cannot be judged."""
        return self.probe != READING_VERSION or len(self.body) == body_bytes(self.sms)

    def halves(self) -> Floats:
        """The traits from the first and from the second half of the launches: one readout after another."""
        means = np.frombuffer(self.body, "<u2").astype(np.float64) / FRACTION
        by_block, by_sm, _, bins, trips, _, lost = np.split(means, np.cumsum(part_counts(self.sms)))
        # The slowest bin takes any interruption, and the fastest is dropped to balance it.
        cycles = bins.reshape(self.sms, LATENCY_BINS)[:, 1:-1].mean(1)
        cycles = _less_allocation(cycles - cycles.mean(), trips.reshape(self.sms, KEPT_ADDRESSES))
        readouts = [
            by_block.reshape(2, -1, _BLOCKS_A_TRAIT).mean(2),
            by_sm.reshape(2, -1),
            np.stack([cycles] * 2),
            lost.reshape(2, MARKS, self.sms)[:, _SCORED_MARKS].mean(1),
        ]
        return np.hstack([each - each.mean(1, keepdims=True) for each in readouts]).astype(np.float32)

    def drift(self) -> float:
        """How far the SMs' levelled lost cycles moved between the halves, as a root mean square."""
        first, second = levelled(self.halves())[-1]
        return float(np.std(first - second))

    def traits(self) -> Floats:
        traits: Floats = self.halves().mean(0)
        return traits


def _less_allocation(cycles: Doubles, trips: Doubles) -> Doubles:
    """An allocation leans to some L2 slices, and so favours the SMs near them.

    The trips to single addresses show in which patterns SMs gain and lose together, and those are taken out.
    """
    trips = trips - trips.mean(1, keepdims=True)
    patterns, sizes, _ = np.linalg.svd(trips - trips.mean(0), full_matrices=False)
    strong = patterns[:, sizes > _PATTERN_CYCLES * trips.size**0.5]
    return np.asarray(cycles - strong @ (strong.T @ cycles))


def split(traits: Floats) -> list[Floats]:
    """The columns of each readout."""
    by_block, by_sm = np.split(traits, [_BLOCK_TRAITS], axis=-1)
    return [by_block, *np.split(by_sm, len(READOUTS) - 1, axis=-1)]


def levelled(traits: Floats) -> list[Floats]:
    """The same, with the tickets by SM and the lost cycles each brought to a spread of 1.

    A die's fast and slow SMs stay so, but the gaps between them all widen and narrow by a third and more.
    """
    by_block, by_sm, cycles, lost = split(traits)
    return [by_block, _level(by_sm), cycles, _level(lost)]


def _level(by_sm: Floats) -> Floats:
    return np.asarray(by_sm / np.maximum(by_sm.std(-1, keepdims=True), 1 / FRACTION))


class _Answer(msgspec.Struct, frozen=True):
    sms: _Sms
    paused: _Share


def take_readings(
    session: Session, inventory: Inventory, cards: Iterable[int] | None = None
) -> dict[int, Reading | Refused]:
    """Reads these cards, or all. Nothing that a host does makes this raise.

    They are read in turn, because two listings of one die would disturb each other.
    """
    everyone: dict[int, object] = {
        card: {} for card in (range(len(inventory.cards)) if cards is None else cards)
    }
    ready = session.ask("die.prepare", everyone, object, timeout_s=limits.ANSWER_S).replies
    return {
        card: refusal if isinstance(refusal := ready[card], Refused) else _steady(session, inventory, card)
        for card in everyone
    }


def _steady(session: Session, inventory: Inventory, card: int) -> Reading | Refused:
    """A card that has just woken may shift in mid-reading. A busy one would be no better next time."""
    for _ in range(_TRIES):
        reading = _take(session, inventory, card)
        if isinstance(reading, Refused) or reading.paused or reading.drift() <= _STEADY:
            break
    return reading


def _take(session: Session, inventory: Inventory, card: int) -> Reading | Refused:
    reply = session.ask(
        "die.read", {card: {}}, _Answer, timeout_s=limits.READING_S, max_body_bytes=limits.READING_BYTES
    ).replies[card]
    if isinstance(reply, Refused):
        return reply
    reading = Reading(
        model=inventory.cards[card].name,
        sms=reply.value.sms,
        probe=READING_VERSION,
        paused=reply.value.paused,
        simulated=session.simulated,
        taken=now(),
        driver=inventory.cards[card].driver_version,
        body=reply.body,
    )
    if not reading.is_whole:
        return Refused("bad-reading", "The host sent a reading of the wrong length.", reply.arrived_ns)
    return reading


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
