"""What a kind of record means, and the view of a log from which that meaning is drawn."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from gpuwitness.core import limits
from gpuwitness.core.policy import Policy
from gpuwitness.core.verdict import Label, Result
from gpuwitness.evidence.entries import Altered, Entry


class Log(Protocol):
    """A live journal or an opened record, so that one function decides in both."""

    @property
    def kind(self) -> str:
        """The kind's name."""

    @property
    def simulated(self) -> bool: ...

    @property
    def complete(self) -> bool:
        """False if the run was cut short."""

    @property
    def size(self) -> int:
        """Its entries so far."""

    def entries(self, name: str | None = None) -> Iterator[Entry]:
        """In order. A name selects observations and reductions only: anyone can name a claim anything."""

    def count(self, name: str) -> int:
        """Of the entries that this name selects."""

    def entry(self, hash: str) -> Entry: ...

    def blob(self, hash: str) -> bytes: ...


def only(log: Log, name: str) -> Entry:
    entries = list(log.entries(name))
    if len(entries) != 1:
        raise Altered(f"The record has {len(entries)} entries named {name}, where a {log.kind} has one.")
    return entries[0]


Reduction = Callable[[Log, Sequence[Entry], Any], Any]
"""A pure function of its parents, their blobs and its parameters, which arrive as plain JSON values.

Its result must come out the same to the bit on every machine, so it may not rest on libm or the catalog.
"""


def bounded(name: str, reduction: Reduction, most: int) -> dict[str, Reduction]:
    """A row of a kind's reductions. A record has at most `most` of them."""

    def reduce(log: Log, parents: Sequence[Entry], params: Any) -> Any:
        if len(parents) > limits.REDUCTION_PARENTS or log.count(name) >= most:
            raise Altered(f"The record has more {name} entries than a {log.kind} makes.")
        return reduction(log, parents, params)

    return {name: reduce}


@dataclass(frozen=True)
class Work:
    """What a kind's records may ask of a reader, in core-seconds as `costs` estimates them."""

    costs: Mapping[str, Callable[[Log, Entry, Any], float]] = field(default_factory=dict)
    """Of each reduction that outweighs its reading, given its first parent and its parameters."""
    base_s: float = limits.WORK_S
    s_a_mib: float = limits.WORK_S_A_MIB


@dataclass(frozen=True)
class Kind:
    name: str
    observations: Mapping[str, Label]
    reductions: Mapping[str, Reduction]
    decide: Callable[[Log, Policy], Result]
    work: Work = field(default_factory=Work)

    def __post_init__(self) -> None:
        if shared := self.observations.keys() & self.reductions.keys():
            raise ValueError(f"{sorted(shared)} cannot name both an observation and a reduction")

    def label(self, entry: Entry, earlier: Mapping[str, Label], trusted: bool) -> Label:
        """An observation's is the kind's to give. Any other entry takes its weakest parent's."""
        if entry.role == "observation":
            label = self.observations[entry.name]
            return Label.REPORTED if label is Label.WITNESSED and not trusted else label
        parents = (earlier.get(parent, Label.REPORTED) for parent in entry.parents)
        return min(parents, key=list(Label).index, default=Label.RECOMPUTED)
