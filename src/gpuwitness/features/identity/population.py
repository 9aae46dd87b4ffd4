"""Readings labelled by card: the file that `cards export` writes, and the population that ships."""

import functools
import itertools
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.features.identity.reading import Reading
from gpuwitness.hosts.inventory import Text
from gpuwitness.worker.die import PROBE

CardId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{12}\Z")]
SHIPPED = Path(__file__).with_name("population.jsonl")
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
        return tuple(read_file(SHIPPED))
    noise = np.random.default_rng(0)
    return tuple(
        label(modelled_reading(die, noise), f"{number:012x}")
        for number, die in enumerate(_MODELLED_DIES)
        for _ in range(3)
    )


def modelled_reading(die: int, noise: np.random.Generator) -> Reading:
    """What a simulated H100 with this die would give, without a host."""
    # The simulator brings SciPy, which a check of a real host does without.
    from gpuwitness.hosts.sim.card import Card
    from gpuwitness.hosts.sim.dies import modelled_body

    card = Card()
    body = modelled_body(die, card.sm_count, noise)
    return Reading(
        model=card.name, sms=card.sm_count, probe=PROBE, paused=0, simulated=True, taken="", body=body
    )
