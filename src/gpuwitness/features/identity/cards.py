"""What `gpuwitness cards` does to the database. Each result lists the cards that it touched."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import counted
from gpuwitness.core.verdict import Finding, Result, Verdict, verdict_of
from gpuwitness.evidence.record import open_record
from gpuwitness.features.identity import matching, population
from gpuwitness.features.identity.look_up import look_up
from gpuwitness.features.identity.new_file import write_new
from gpuwitness.features.identity.outcomes import readings_in, sight
from gpuwitness.features.identity.reading import Reading
from gpuwitness.features.identity.store import KEPT_READINGS, Enrolled, Store, open_store


class CardsResult(Result, frozen=True, kw_only=True):
    cards: tuple[Enrolled, ...]


def _result(simulated: bool, cards: Iterable[Enrolled], *findings: Finding) -> CardsResult:
    return CardsResult(
        verdict=verdict_of(findings), simulated=simulated, findings=findings, cards=tuple(cards)
    )


def list_cards(simulated: bool) -> CardsResult:
    with open_store(simulated) as store:
        if cards := store.cards():
            return _result(simulated, cards)
    apart = "" if simulated else " For simulated cards, add --simulated."
    message = f"No card is enrolled; `gpuwitness identify` enrols a host's cards.{apart}"
    return _result(simulated, (), Finding("no-cards", message))


def name(card: str, new_name: str, simulated: bool) -> CardsResult:
    with open_store(simulated) as store:
        card_id = store.find(card).id
        store.rename(card_id, new_name)
        return _result(simulated, store.cards(card_id))


def forget(cards: Sequence[str], simulated: bool) -> CardsResult:
    with open_store(simulated) as store:
        found = list(dict.fromkeys(map(store.find, cards)))
        for card in found:
            store.forget(card.id)
    return _result(simulated, found, Finding("forgotten", f"Forgot {counted(len(found), 'card')}."))


def enroll(path: Path, only: int | None, card_name: str | None) -> CardsResult:
    """Where the matcher cannot tell, the user's word is taken: a new card, or the one with that name."""
    with open_record(path) as record:
        simulated, readings = record.simulated, readings_in(record)
    readings = {card: reading for card, reading in readings.items() if only in (None, card)}
    if not readings:
        which = "" if only is None else f" of card {only}"
        raise WitnessError(
            "no-reading", f"{path} has no reading{which}; give a record of `identify` or `check`."
        )
    if card_name is not None and len(readings) > 1:
        raise WitnessError("bad-usage", f"{path} has {len(readings)} cards; say which to name with --card.")
    findings, ids = [], []
    with open_store(simulated) as store:
        identities = sight(readings, look_up(store, readings))
        for card, reading in readings.items():
            if reason := matching.flaw(reading):
                findings.append(Finding("not-enrolled", reason, Verdict.INCONCLUSIVE, card))
                continue
            identity = identities[card]
            card_id = store.owner(reading) or identity.id or _on_trust(store, reading, card_name)
            store.add(card_id, reading)
            if card_name is not None:
                store.rename(card_id, card_name)
            if identity.reason:
                message = (
                    "Its reading does not show which card it is. "
                    f"It is enrolled as card {card_id}, on your word."
                )
                findings.append(Finding("on-trust", message, card=card))
            ids.append(card_id)
        return _result(simulated, [store.find(card_id) for card_id in dict.fromkeys(ids)], *findings)


def _on_trust(store: Store, reading: Reading, card_name: str | None) -> str:
    return (card_name and store.named(card_name)) or reading.id


def export(path: Path, simulated: bool) -> CardsResult:
    with open_store(simulated) as store:
        write_new(path, (each.line() for each in store.labelled()))
        cards = store.cards()
    return _result(simulated, cards, Finding("exported", f"Wrote {counted(len(cards), 'card')} to {path}."))


def import_file(path: Path) -> CardsResult:
    """All of the file or none of it. A card that has a name keeps it."""
    lines = population.read_file(path)
    if (first := next(lines, None)) is None:
        raise WitnessError(
            "bad-cards", f"{path} holds no reading; give a file that `gpuwitness cards export` wrote."
        )
    simulated, findings = first.reading.simulated, []
    names: dict[str, str | None] = {}
    with open_store(simulated) as store:
        for each in itertools.chain([first], lines):
            store.add(each.card, each.reading)
            if (owner := store.owner(each.reading)) != each.card:
                why = (
                    f"card {owner} has it already"
                    if owner
                    else f"a card keeps at most {KEPT_READINGS} readings"
                )
                message = f"Reading {each.reading.id} of card {each.card} was left out: {why}."
                findings.append(Finding("left-out", message))
            names[each.card] = each.name or names.get(each.card)
        for card in store.cards():
            if (wanted := names.get(card.id)) and not card.name:
                try:
                    store.rename(card.id, wanted)
                except WitnessError as error:
                    findings.append(Finding("unnamed", f"Card {card.id} has no name: {error.message}"))
        return _result(simulated, [card for card in store.cards() if card.id in names], *findings)
