"""Readings labelled by card: the file that `cards export` writes, and the population that ships."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.features.identity.reading import Floats, Reading
from gpuwitness.hosts.inventory import Text
from gpuwitness.workloads.die.layout import READING_VERSION

CardId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{12}\Z")]
SHIPPED = Path(__file__).with_name("population.msgpack")
_SHARED_PLANS = Path(__file__).with_name("shared_plans.json")
# Far from the numbers that simulated hosts give their dies.
_MODELLED_DIES = range(1 << 62, (1 << 62) + 12)


class Labelled(msgspec.Struct, frozen=True, kw_only=True):
    """One line of the file."""

    format: Literal["gpuwitness-reading/1"]
    card: CardId
    name: Text | None = None
    reading: Reading

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


class _Reduced(Reading, frozen=True, kw_only=True):
    """A reading as it ships, at a sixth of the size: its body is only its `halves`."""

    whole_id: CardId

    @property
    def id(self) -> str:
        return self.whole_id

    def halves(self) -> Floats:
        return np.frombuffer(self.body, "<f4").reshape(2, -1)


class _SharedPlan(msgspec.Struct, frozen=True):
    model: str
    cycles: tuple[float, ...]
    """The `floor_plan` readout, by SM."""


def label(reading: Reading, card: str, name: str | None = None) -> Labelled:
    return Labelled(format="gpuwitness-reading/1", card=card, name=name, reading=reading)


def read_file(path: str | PathLike[str]) -> Iterator[Labelled]:
    number = 0
    try:
        with Path(path).open("rb") as file:
            for number in itertools.count(1):
                line = file.readline(limits.READING_LINE_BYTES + 1)
                if not line:
                    return
                if len(line) > limits.READING_LINE_BYTES or number > limits.READINGS:
                    raise ValueError("it is too long")
                if text := line.decode("utf-8-sig").strip():
                    labelled = msgspec.json.decode(text, type=Labelled)
                    if not labelled.reading.is_whole:
                        raise ValueError("its reading has the wrong length")
                    yield labelled
    except OSError as error:
        raise WitnessError("unreadable", f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise WitnessError(
            "bad-cards",
            f"Line {number} of {path} is not a reading ({printable(str(error))}); "
            "give a UTF-8 file as `gpuwitness cards export` writes it.",
        ) from None


@functools.cache
def reference(simulated: bool) -> tuple[Labelled, ...]:
    """Cards that are known to differ: the shipped ones, or modelled ones for simulated hosts."""
    if not simulated:
        shipped = msgspec.msgpack.decode(SHIPPED.read_bytes(), type=list[tuple[CardId, _Reduced]])
        return tuple(label(reading, card) for card, reading in shipped)
    noise = np.random.default_rng(0)
    return tuple(
        label(modelled_reading(die, noise), f"{number:012x}")
        for number, die in enumerate(_MODELLED_DIES)
        for _ in range(3)
    )


def to_ship(labelled: Iterable[Labelled]) -> bytes:
    """The contents of `SHIPPED`."""

    def reduced(reading: Reading) -> _Reduced:
        fields = msgspec.structs.asdict(reading)
        fields["body"] = reading.halves().astype("<f4").tobytes()
        return _Reduced(**fields, whole_id=reading.id)

    return msgspec.msgpack.encode([(each.card, reduced(each.reading)) for each in labelled])


def shared_plans(like: Reading) -> tuple[bytes, ...]:
    """The floor plans that more than one card of this model had, among 33 H200s and 17 H100s."""
    return tuple(
        np.array(plan.cycles, "<f4").tobytes()
        for plan in _shared_plans()
        if (plan.model, len(plan.cycles)) == (like.model, like.sms) and not like.simulated
    )


@functools.cache
def _shared_plans() -> list[_SharedPlan]:
    return msgspec.json.decode(_SHARED_PLANS.read_bytes(), type=list[_SharedPlan])


def modelled_reading(die: int, noise: np.random.Generator) -> Reading:
    """What a simulated H100 with this die would give, without a host."""
    # The simulator brings SciPy, which a check of a real host does without.
    from gpuwitness.workloads.die.simulated import modelled_body
    from gpuwitness.workloads.simulation import Card

    card = Card()
    body = modelled_body(die, card.sm_count, noise)
    return Reading(
        model=card.name,
        sms=card.sm_count,
        probe=READING_VERSION,
        paused=0,
        simulated=True,
        taken="",
        body=body,
    )
