"""`identify`: the run, its record and its verdict."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from os import PathLike

import msgspec

from gpuwitness.core.policy import Policy
from gpuwitness.core.progress import Progress, silent
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Label, Result, Verdict, verdict_of
from gpuwitness.evidence.journal import Journal
from gpuwitness.evidence.kinds import Kind, Log
from gpuwitness.features.identity.look_up import visit
from gpuwitness.features.identity.outcomes import OBSERVATIONS, Identity, LookUp, cards_at, decide_identities
from gpuwitness.hosts.inventory import Inventory, take_inventory
from gpuwitness.hosts.session import connect

_UNREAD = Identity(outcome="cannot-tell", reason="The run ended before it was read.")


class Host(msgspec.Struct, frozen=True):
    target: str
    inventory: Inventory


class IdentifiedCard(msgspec.Struct, frozen=True):
    index: int
    name: str
    """As the host reports it."""
    identity: Identity


class IdentifyResult(Result, frozen=True, kw_only=True):
    target: str
    cards: tuple[IdentifiedCard, ...]


def identify(
    target: str = "local",
    *,
    out: str | PathLike[str] | None = None,
    python: str | None = None,
    simulate: str | None = None,
    progress: Progress = silent,
) -> IdentifyResult:
    """Reads every card's die, says which it has seen before, enrols the new ones, and writes a record."""
    progress("Reaching the host", 0, 2)
    with (
        connect(target, python=python, simulate=simulate) as session,
        Journal(out, IDENTIFY, simulated=session.simulated) as journal,
    ):
        inventory = take_inventory(session)
        journal.observe("host", Host(session.target, inventory))
        progress("Reading the dies", 1, 2)
        result = decide(journal, Policy(), visit(session, journal, inventory))
    return msgspec.structs.replace(result, record=str(journal.path))


def decide(log: Log, policy: Policy, private: LookUp | None = None) -> IdentifyResult:
    (entry,) = log.entries("host")
    host = entry.read(Host)
    identities, findings = decide_identities(log, Verdict.DEGRADED, private)
    cards = tuple(
        IdentifiedCard(index, printable(card.name), identities.get(index, _UNREAD))
        for index, card in enumerate(host.inventory.cards)
    )
    findings += [*untold({card.index: card.identity for card in cards}), *_caveats(cards)]
    return IdentifyResult(
        verdict=verdict_of(findings),
        simulated=log.simulated,
        findings=tuple(findings),
        target=printable(host.target),
        cards=cards,
    )


def untold(identities: Mapping[int, Identity]) -> Iterator[Finding]:
    """One finding for each reason."""
    by_reason = defaultdict(list)
    for card, identity in identities.items():
        if identity.reason:
            by_reason[identity.reason].append(card)
    for reason, cards in by_reason.items():
        if len(cards) == 1:
            yield Finding("cannot-tell", reason, Verdict.INCONCLUSIVE, cards[0])
        else:
            yield Finding("cannot-tell", f"Each of {cards_at(cards)}: {reason}", Verdict.INCONCLUSIVE)


def _caveats(cards: tuple[IdentifiedCard, ...]) -> Iterator[Finding]:
    if shared := [card.index for card in cards if card.identity.shared_floor_plan]:
        yield Finding(
            "shared-floor-plan",
            f"Other chips have the same units switched off as {cards_at(shared)}. Such cards "
            "more often get 'cannot tell', and a hot one may read as new.",
        )
    bounds = [card.identity.false_match_bound for card in cards if card.identity.id]
    if not bounds:
        return
    if None in bounds:
        message = "Too few cards of this model have been read to know how often a match is wrong."
    else:
        message = (
            "Among gpuwitness's reference cards, under "
            f"{max(filter(None, bounds), default=0):.0%} would be mistaken for "
            "another (95% confidence). With more cards enrolled, that share may be higher."
        )
    yield Finding("error-rate", message)
    yield Finding("not-authentication", "This is not authentication: a host can replay a reading.")


IDENTIFY = Kind("identify", {"host": Label.REPORTED, **OBSERVATIONS}, {}, decide)
