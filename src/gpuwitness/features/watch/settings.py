"""What a watch was asked to do, read from quantities as people type them."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Literal

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.duration import seconds_in
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.workloads import lottery
from gpuwitness.workloads.sampled import Sampled
from gpuwitness.workloads.versions import NEWEST

_Level = Annotated[float, msgspec.Meta(ge=1e-9, le=0.05)]
_BYTES = {"mb": 10**6, "gb": 10**9, "m": limits.MIB, "mib": limits.MIB, "g": limits.GIB, "gib": limits.GIB}
# A search looks at its winners about every 0.1 s, and two looks must fit in a quarter of the slowdown.
_LOOKS_S = 0.2
_SHARES = {"": 1, "%": 0.01}
_QUANTITY = re.compile(r"((?:\d+(?:\.\d*)?|\.\d+)(?:e-?\d{1,2})?)\s*([a-z%]*)")


def _quantity(units: Mapping[str, float], text: str) -> float | None:
    found = _QUANTITY.fullmatch(text)
    return float(found[1]) * units[found[2]] if found and found[2] in units else None


def _word(text: str) -> str:
    return "-".join(text.replace("_", " ").split())


def _either(names: Iterable[str]) -> str:
    return " or ".join(", ".join(names).rsplit(", ", 1))


_size, _share = functools.partial(_quantity, _BYTES), functools.partial(_quantity, _SHARES)
# Each setting's flag, its reader and what it takes.
_FORMS: dict[str, tuple[str, Callable[[str], object], str]] = {
    "probe": ("--probe", _word, _either(NEWEST)),
    "rounds": ("--rounds", _word, "a count from 1"),
    "span_s": ("--for", seconds_in, "a time of up to a year, such as 7d or 1h30m"),
    "round_s": ("--round", seconds_in, f"a time from 10ms to {limits.WATCH_ROUND_S}s"),
    "pause_s": ("--pause", seconds_in, "a time of up to a day, such as 120s"),
    "memory_bytes": ("--memory", _size, "a size from 1GiB, with its unit"),
    "slowdown": ("--slowdown", _share, "a share from 5% to 400%"),
    "lottery": ("--lottery", _word, "fixed-sample or fixed-time"),
    "difficulty": ("--difficulty", _word, f"from 1 to {limits.LOTTERY_DIFFICULTY} bits"),
    "false_alarm": ("--false-alarm", _share, "a share above 0 and up to 5%"),
    "miss": ("--miss", _share, "a share above 0 and up to 5%"),
}


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    probe: Annotated[str, msgspec.Meta(pattern=rf"\A({'|'.join(NEWEST)})\Z")]
    """The name of a sampled workload."""
    rounds: Annotated[int, msgspec.Meta(ge=1, le=limits.RECORD_ENTRIES)] | None = None
    span_s: Annotated[float, msgspec.Meta(gt=0, le=limits.WATCH_S)] | None = None
    round_s: Annotated[float, msgspec.Meta(ge=0.01, le=limits.WATCH_ROUND_S)] | None
    """With none, a round's length follows from its table's size."""
    pause_s: Annotated[float, msgspec.Meta(ge=0, le=86400)]
    memory_bytes: Annotated[float, msgspec.Meta(ge=1e9, le=limits.CARD_MIB * limits.MIB)] | None = None
    slowdown: Annotated[float, msgspec.Meta(ge=0.05, le=4)]
    lottery: Literal["fixed-sample", "fixed-time"] | None = None
    difficulty: Annotated[int, msgspec.Meta(ge=1, le=limits.LOTTERY_DIFFICULTY)] | None = None
    false_alarm: _Level = 0.01
    miss: _Level = 0.01

    @property
    def workload(self) -> type[Sampled]:
        return NEWEST[self.probe]

    @property
    def least_lottery_s(self) -> float:
        return 4 * _LOOKS_S / self.slowdown if self.lottery else 0

    def difficulty_for(self, workload: Sampled) -> int:
        """As given, or else such that a lottery takes about as long as this round."""
        fitting = round(math.log2(workload.tree_leaves / self.winners))
        return self.difficulty or min(max(1, fitting), limits.LOTTERY_DIFFICULTY)

    @property
    def winners(self) -> int:
        """A quarter of the slowdown is left for the card's drift, and a quarter for the link."""
        ratio = (1 + 0.75 * self.slowdown) / (1 + 0.25 * self.slowdown)
        return lottery.winners_needed(ratio, self.false_alarm, self.miss)


def read_settings(**typed: str | float | None) -> Settings:
    given = {name: _read(name, value) for name, value in typed.items() if value is not None}
    workload = NEWEST.get(str(given.get("probe")))
    residency, beside = workload and workload.has_table, "memory_bytes" in given
    searchable = [name for name, each in NEWEST.items() if each.has_lottery]
    usual = {
        "round_s": None if residency else 60,
        "pause_s": 120 if residency else 0,
        # Taking turns with one's own job doubles a round's time, so there only worse than that is late.
        "slowdown": 3 if beside else 0.2,
        "span_s": None if "rounds" in given else 3600,
    }
    try:
        settings = msgspec.convert(usual | given, Settings)
    except msgspec.ValidationError as error:
        raise _refusal(name := str(error).rpartition("$.")[2].strip("`"), typed[name]) from None
    for wrong, message in (
        (beside and not residency, "--memory needs --probe memory."),
        (
            settings.lottery and settings.probe not in searchable,
            f"--lottery needs --probe {_either(searchable)}.",
        ),
        (settings.difficulty and not settings.lottery, "--difficulty needs --lottery."),
        (
            settings.lottery and 2 * settings.winners > limits.LOTTERY_WINNERS,
            "A round would need too many winners; raise --slowdown, --false-alarm or --miss.",
        ),
    ):
        if wrong:
            raise WitnessError("bad-usage", message)
    return settings


def _read(name: str, value: str | float) -> object:
    if not isinstance(value, str):
        return value
    if (read := _FORMS[name][1](value.strip().lower()[: limits.TEXT_CHARS])) is None:
        raise _refusal(name, value)
    return read


def _refusal(name: str, value: object) -> WitnessError:
    flag, _, form = _FORMS[name]
    return WitnessError("bad-usage", f"{flag} takes {form}, not '{printable(str(value), 40)}'.")
