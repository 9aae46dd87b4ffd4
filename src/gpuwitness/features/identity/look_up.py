"""Reads a host's cards, looks them up, enrols the new ones, and records all that the outcome rests on."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from gpuwitness.core.errors import WitnessError
from gpuwitness.evidence.journal import Journal
from gpuwitness.features.identity import matching
from gpuwitness.features.identity.outcomes import Known, LookUp, Named, Taken, Untold, sight
from gpuwitness.features.identity.reading import Floats, Reading, take_readings
from gpuwitness.features.identity.store import Store, open_store
from gpuwitness.hosts.inventory import Inventory
from gpuwitness.hosts.session import Session


def visit(
    session: Session,
    journal: Journal,
    inventory: Inventory,
    cards: Iterable[int] | None = None,
    listings: Sequence[str] | None = None,
) -> LookUp:
    """Closes the session. Trouble with a card or with the database is recorded as a reason, never raised.

    A fleet gives `listings`, whose last cards bound the search. Several are those of a joint check.
    Returns the look-up with the names, places and unrelated cards that the record is not given.
    """
    answers = take_readings(session, inventory, cards)
    session.close()
    readings, untold = {}, []
    for card, answer in answers.items():
        if isinstance(answer, Reading):
            readings[card] = answer
            journal.observe("reading", Taken(card, replace(answer, body=b"")), blobs=[answer.body])
        else:
            untold.append(Untold(card, f"It could not be read: {answer.message}"))
            journal.observe("untold", untold[-1])
    if not readings:
        return LookUp(untold=untold)
    try:
        with open_store(session.simulated) as store:
            known = look_up(store, readings, listings)
            told = _enrol(store, session.target, readings, known)
            before = []
            if place := _place(session.target, listings):
                before = store.last_visit(place)
                everyone = len(told) == len(inventory.cards)
                # Where not all are searched, a card that is noted nowhere would be enrolled anew each time.
                if everyone or not all(each.searched_all for each in known.values()):
                    store.set_visit(place, set(told.values()), keep=not everyone)
    except WitnessError as error:
        for card in readings:
            journal.observe("untold", Untold(card, "The verifier's card database could not be used."))
        return LookUp(untold=[*untold, *(Untold(card, error.message) for card in readings)])
    for card, each in known.items():
        journal.observe("known", _publishable(each, readings[card]))
    # A card that was not asked for a reading may be the one that seems to have gone.
    if len(answers) < len(inventory.cards):
        return LookUp([*known.values()], untold)
    journal.observe("last-visit", [Named(id=each.id) for each in before])
    return LookUp([*known.values()], untold, before)


def _publishable(known: Known, reading: Reading) -> Known:
    """Only the cards that bear on the outcome, and not what they are called or where they were rented."""
    if not (known.scale and known.nearest):
        return known
    scores = known.scale.fused(reading.traits()[None], np.stack([each.array() for each in known.nearest]))[0]
    near = (each for each, score in zip(known.nearest, scores, strict=True) if score > matching.NEW)
    return replace(known, nearest=tuple(replace(each, name=None, last_target=None) for each in near))


def look_up(
    store: Store, readings: Mapping[int, Reading], listings: Sequence[str] | None = None
) -> dict[int, Known]:
    known = {card: Known(card=card, scale=None, nearest=()) for card in readings}
    for alike in matching.by_series(readings):
        first = next(iter(alike.values()))
        ids, enrolled, whole = store.traits(first.series, listings)
        if scale := matching.scale_for(list(alike.values()), list(enrolled)):
            bound = _false_match_bound(matching.reference_traits(first.series, first.simulated), scale)
            other_probe = store.has_other_probe(first.series)
            scores = scale.fused(np.stack([reading.traits() for reading in alike.values()]), enrolled)
            for card, row in zip(alike, scores, strict=True):
                nearest = tuple(store.candidate(ids[at]) for at in np.argsort(-row)[:2])
                known[card] = Known(
                    card=card,
                    scale=scale,
                    nearest=nearest,
                    false_match_bound=bound,
                    searched_all=whole,
                    other_probe=other_probe,
                )
    return known


def _false_match_bound(reference: Sequence[Floats], scale: matching.Scale) -> float | None:
    """Enrolled cards say nothing of errors, since the matcher itself called them different."""
    count = len(reference)
    if count < matching.FEWEST_CARDS or len(set(matching.first_alike(np.stack(reference), scale))) < count:
        return None
    return round(1 - float(0.05 ** (1 / count)), 3)


def _enrol(
    store: Store, target: str, readings: Mapping[int, Reading], known: Mapping[int, Known]
) -> dict[int, str]:
    """Returns the id of each card that could be told."""
    identities = sight(readings, known)
    told = {card: each.id for card, each in identities.items() if each.id}
    for card, card_id in told.items():
        if identities[card].same_as is None:
            store.add(card_id, readings[card], target)
    return told


def _place(target: str, listings: Sequence[str] | None) -> str | None:
    """Under what the visit is remembered. An exec: label has no arguments, so it may be many hosts'."""
    if listings is None:
        return None if target.startswith("exec:") else target
    return listings[0] if len(listings) == 1 else None
