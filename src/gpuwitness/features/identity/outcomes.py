"""Same card, new card or cannot tell, from readings and what was known: the same live and in `verify`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np

from gpuwitness.core import limits
from gpuwitness.core.text import counted, printable
from gpuwitness.core.verdict import Finding, Label, Verdict
from gpuwitness.evidence.entries import Altered, Entry
from gpuwitness.evidence.kinds import Log
from gpuwitness.features.identity.matching import NEW, SAME, Scale, obstacle
from gpuwitness.features.identity.reading import READOUTS, Floats, Reading
from gpuwitness.hosts.asking import CardIndex

Outcome = Literal["same-card", "new-card", "cannot-tell"]

# A host can replay a reading, and a signer can invent a database.
OBSERVATIONS = dict.fromkeys(("reading", "known", "untold", "last-visit"), Label.REPORTED)
_OTHER_PROBE = (
    "It may be one of the cards that were enrolled under another version of the probe, with which it cannot "
    "be compared. Forget those, which `gpuwitness cards list` marks, or add this one with "
    "`gpuwitness cards enroll RECORD`."
)


class Named(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    name: str | None = None

    def __str__(self) -> str:
        return printable(f"'{self.name}' ({self.id})" if self.name else self.id)


class Candidate(Named, frozen=True, kw_only=True):
    traits: bytes
    last_seen: str | None = None
    last_target: str | None = None

    def array(self) -> Floats:
        return np.frombuffer(self.traits, "<f4")


class Known(msgspec.Struct, frozen=True, kw_only=True):
    """All of the population that one reading's outcome depends on."""

    card: CardIndex
    scale: Scale | None
    nearest: Annotated[tuple[Candidate, ...], msgspec.Meta(max_length=2)]
    false_match_bound: float | None = None
    searched_all: bool = True
    other_probe: bool = False
    """Cards of its model are enrolled under another version of the probe."""


class Taken(msgspec.Struct, frozen=True):
    """Its blob is the reading's body."""

    card: CardIndex
    reading: Reading


class Untold(msgspec.Struct, frozen=True):
    card: CardIndex
    reason: Annotated[str, msgspec.Meta(pattern=r"\w")]


class LookUp(msgspec.Struct, frozen=True):
    """What the database said of a host's readings. A record holds it without what is private."""

    known: Sequence[Known] = ()
    untold: Sequence[Untold] = ()
    before: Sequence[Named] = ()
    """The cards that the target had at the last visit."""


class Identity(msgspec.Struct, frozen=True, kw_only=True):
    outcome: Outcome
    reason: str | None = None
    """Why it cannot be told."""
    id: str | None = None
    name: str | None = None
    last_seen: str | None = None
    last_target: str | None = None
    same_as: int | None = None
    """An earlier card of this host that is the same die."""
    score: float | None = None
    """Against the nearest card: 1 for equal readings, and less as they part."""
    readouts: dict[str, float] | None = None
    population: int = 0
    """The cards of its model that are known to differ."""
    false_match_bound: float | None = None
    """With 95% confidence, from the shipped population. None where that supports no bound."""
    searched_all: bool = True
    """False in a large fleet, where a new card may have been enrolled under another listing."""
    shared_floor_plan: bool = False
    """Other cards are known to have it, so the outcome rests on its clocks alone."""

    @property
    def summary(self) -> str:
        if self.id is None:
            return "cannot tell"
        card = Named(id=self.id, name=self.name)
        if self.same_as is not None:
            return f"same card as card {self.same_as}, {card}"
        if self.outcome == "new-card":
            return f"new {'card' if self.searched_all else 'to this listing'}, enrolled as {card}"
        where = f" at {self.last_target}" if self.last_target else ""
        return printable(f"same card as {card}, last seen {self.last_seen}{where}")


def outcome_of(best: float, second: float) -> Outcome:
    if best <= NEW:
        return "new-card"
    return "same-card" if best >= SAME > second else "cannot-tell"


def sight(readings: Mapping[int, Reading], known: Mapping[int, Known]) -> dict[int, Identity]:
    """Each card is held against those enrolled, and against the unmatched cards before it on its host."""
    identities: dict[int, Identity] = {}
    first_with_id: dict[str, int] = {}
    arrivals: list[tuple[Reading, Candidate]] = []
    for card, reading in sorted(readings.items()):
        beside = [candidate for other, candidate in arrivals if other.series == reading.series]
        identity = _match(reading, known[card], [*known[card].nearest, *beside])
        if identity.outcome == "new-card":
            arrivals.append(
                (reading, Candidate(id=reading.id, traits=reading.traits().astype("<f4").tobytes()))
            )
        if identity.id and (first := first_with_id.setdefault(identity.id, card)) != card:
            identity = msgspec.structs.replace(identity, same_as=first)
        if identity.outcome == "new-card" and known[card].other_probe:
            identity = Identity(outcome="cannot-tell", reason=_OTHER_PROBE)
        identities[card] = identity
    return identities


def _match(reading: Reading, known: Known, candidates: list[Candidate]) -> Identity:
    scale = known.scale
    if (reason := obstacle(reading, scale)) or scale is None:
        return Identity(outcome="cannot-tell", reason=reason)
    traits = reading.traits()[None]
    new = Identity(
        outcome="new-card",
        id=reading.id,
        population=scale.cards,
        false_match_bound=known.false_match_bound,
        searched_all=known.searched_all,
        shared_floor_plan=bool(scale.shares_a_plan(traits).item()),
    )
    if not candidates:
        return new
    scores = scale.scores(traits, np.stack([each.array() for each in candidates]))[:, 0]
    fused = scores.mean(0)
    best, *others = np.argsort(-fused)
    nearest, outcome = candidates[best], outcome_of(fused[best], fused[others[0]] if others else 0)
    named = zip(READOUTS, scores[:, best], strict=True)
    readouts = {name: round(float(score), 3) for name, score in named}
    scored = msgspec.structs.replace(
        new, outcome=outcome, score=round(float(fused[best]), 3), readouts=readouts
    )
    if outcome == "new-card":
        return scored
    if outcome == "same-card":
        seen = {field: getattr(nearest, field) for field in ("id", "name", "last_seen", "last_target")}
        return msgspec.structs.replace(scored, **seen)
    if fused[best] >= SAME:
        reason = f"It reads as both {nearest} and {candidates[others[0]]}. If those are one card, forget one."
    else:
        reason = f"It is too like {nearest} to be new, and not enough to be the same. Read it again."
    return msgspec.structs.replace(scored, id=None, reason=reason)


def readings_in(log: Log) -> dict[int, Reading]:
    readings = {}
    for entry in _entries(log, "reading"):
        taken = entry.read(Taken)
        body = log.blob(entry.blobs[0]) if entry.blobs else b""
        reading = msgspec.structs.replace(taken.reading, body=body, simulated=log.simulated)
        if not reading.is_whole or len(body) > limits.READING_BYTES:
            raise Altered(f"The reading at {entry.place} has the wrong length.")
        readings[taken.card] = reading
    return readings


def _look_up_in(log: Log) -> LookUp:
    return LookUp(
        [entry.read(Known) for entry in _entries(log, "known")],
        [entry.read(Untold) for entry in _entries(log, "untold")],
        [each for entry in _entries(log, "last-visit") for each in entry.read(list[Named])],
    )


def decide_identities(
    log: Log, duplicate: Verdict, private: LookUp | None = None
) -> tuple[dict[int, Identity], list[Finding]]:
    """The findings are of swaps, which are notes, and of cards that read as one, which get `duplicate`.

    A live run gives its `private` look-up, which adds names and places and changes no outcome.
    """
    look_up = private or _look_up_in(log)
    known = {each.card: each for each in look_up.known}
    identities = sight({card: each for card, each in readings_in(log).items() if card in known}, known)
    for untold in look_up.untold:
        identities[untold.card] = Identity(outcome="cannot-tell", reason=printable(untold.reason))
    return identities, [*_duplicates(identities, duplicate), *_swaps(identities, look_up.before)]


def _entries(log: Log, name: str) -> Iterator[Entry]:
    for count, entry in enumerate(log.entries(name)):
        if count == limits.HOST_CARDS:
            raise Altered(f"The record has more entries named {name} than a host has cards.")
        yield entry


def _duplicates(identities: Mapping[int, Identity], verdict: Verdict) -> Iterator[Finding]:
    repeats = defaultdict(list)
    for card, identity in identities.items():
        if identity.same_as is not None:
            repeats[identity.same_as].append(card)
    for first, rest in repeats.items():
        message = f"Cards {listed([first, *rest])} read as one die."
        if verdict is not Verdict.PASS and identities[first].shared_floor_plan:
            # Only the clocks part such cards, and two honest ones have come near.
            message += (
                " Chips with the same units switched off can read alike; `gpuwitness check` settles it."
            )
            yield Finding("one-die", message, Verdict.INCONCLUSIVE)
        else:
            yield Finding("one-die", message, verdict)


def _swaps(identities: Mapping[int, Identity], before: Sequence[Named]) -> Iterator[Finding]:
    """A swap needs a card that came and one that went. A card that cannot be told may be one that stayed."""
    present, earlier = {each.id for each in identities.values()}, {each.id for each in before}
    gone = [each for each in before if each.id not in present]
    came = [card for card, each in identities.items() if each.id and each.id not in earlier]
    untold = sum(each.id is None for each in identities.values())
    if came and len(gone) > untold:
        message = (
            f"The last reading of this target found {listed(gone)}, now gone; "
            f"it did not find what is now {cards_at(came)}."
        )
        if any(identities[card].shared_floor_plan for card in came):
            message += (
                " Heat can make a card read as new where, as here, "
                "other chips have the same units switched off."
            )
        yield Finding("swapped", message)
    elif identities and before and len(before) != (now := len(present - {None}) + untold):
        message = f"The last reading of this target found {counted(len(before), 'card')}, not {now}."
        if len(before) < now:
            yield Finding("more-cards", message)
        else:
            yield Finding("fewer-cards", message + (f" Gone: {listed(gone)}." if not untold else ""))


def cards_at(indices: list[int]) -> str:
    return f"card{'s' * (len(indices) > 1)} {listed(indices)}"


def listed(things: list[int] | list[Named]) -> str:
    *most, last = map(str, things)
    return f"{', '.join(most)} and {last}" if most else last
