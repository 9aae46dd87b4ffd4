"""Settles listings that may share a card: all their cards are checked at once, as one host's are."""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import msgspec

from gpuwitness import catalog
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Verdict
from gpuwitness.features.check.results import CheckResult
from gpuwitness.features.fleet.jobs import Pulse
from gpuwitness.features.fleet.listings import Listing
from gpuwitness.features.fleet.results import IN_JOINT_CHECK, Joint, Outcome
from gpuwitness.features.fleet.visit import Visitor, hosts_fault, place_of
from gpuwitness.hosts.inventory import Inventory, take_inventory
from gpuwitness.hosts.session import Exchange, Reply, Session

T = TypeVar("T")


class Suspect(msgspec.Struct, frozen=True):
    listing: Listing
    alone: Outcome
    why: str


class Together:
    """Stands in for a session whose cards are those of several, numbered on from one host to the next.

    Every card of each host is asked, or a host could pass the suspected card's work to an idle one.
    """

    def __init__(self, hosts: Sequence[tuple[Session, Inventory]], names: Sequence[str | None]) -> None:
        self._sessions = [session for session, _ in hosts]
        self._inventory = Inventory(tuple(card for _, inventory in hosts for card in inventory.cards))
        self.simulated = self._sessions[0].simulated
        self.clock = self._sessions[0].clock
        self.spans: list[range] = []
        for _, inventory in hosts:
            first = self.spans[-1].stop if self.spans else 0
            self.spans.append(range(first, first + len(inventory.cards)))
        self.target = " with ".join(
            f"{name} at " * bool(name)
            + f"{session.target} (card {span[0]}"
            + f" to {span[-1]}" * (len(span) > 1)
            + ")"
            for name, session, span in zip(names, self._sessions, self.spans, strict=True)
        )

    def close(self) -> None:
        for session in self._sessions:
            session.close()

    def ask(
        self, op: str, args_by_card: Mapping[Any, object], reply_type: type[T], **rest: Any
    ) -> Exchange[T]:
        if op == "inventory":
            return Exchange(0, {None: Reply(cast(T, self._inventory), b"", 0)})

        def ask_one(session: Session, span: range) -> Exchange[T]:
            own = {card - span.start: args for card, args in args_by_card.items() if card in span}
            if op == "links.measure":  # A card has links only to those of its own host.
                own = {card: _within(span, args) for card, args in own.items()}
            return session.ask(op, own, reply_type, **rest)

        with ThreadPoolExecutor(len(self._sessions)) as pool:
            exchanges = list(pool.map(ask_one, self._sessions, self.spans))
        # Every reply is timed from the first request, so no card has had work for longer than it is charged.
        started_ns = min(exchange.started_ns for exchange in exchanges)
        joined = Exchange[T](started_ns, {})
        for span, exchange in zip(self.spans, exchanges, strict=True):
            # Each simulated host has a clock of its own.
            ahead_ns = exchange.started_ns - started_ns if self.simulated else 0
            for card, reply in exchange.replies.items():
                assert card is not None
                joined.replies[span[card]] = msgspec.structs.replace(
                    reply, arrived_ns=reply.arrived_ns - ahead_ns
                )
        return joined


def _within(span: range, order: Any) -> object:
    return {**order, "others": [card - span.start for card in order["others"] if card in span]}


def record_of_group(hosts: Sequence[str]) -> str:
    return f"joint/{hashlib.sha256(' '.join(hosts).encode()).hexdigest()[:16]}.gwr"


def settle(visitor: Visitor, group: Sequence[Suspect], pulse: Pulse) -> list[Outcome]:
    """Each listing answers for its own cards, so one that copies an honest host's marks cannot hurt it."""
    hosts = tuple(each.alone.id for each in group)
    found: dict[str, list[Finding]] = {}
    present: dict[str, tuple[Session, Inventory]] = {}
    joint = Joint(hosts, None, sum(len(each.alone.cards) for each in group), 0.0)
    with contextlib.ExitStack() as undo:
        for each in group:
            try:
                session = undo.enter_context(visitor.connect(each.alone.id, each.listing))
                present[each.alone.id] = session, _same_cards(take_inventory(session), each.alone)
            except WitnessError as error:
                found[each.alone.id] = [hosts_fault(error)]
        if present:
            listings = {each.alone.id: each.listing for each in group}
            together = Together([*present.values()], [listings[host].name for host in present])
            places = [place_of(listings[host], session) for host, (session, _) in present.items()]
            record = record_of_group(hosts)
            try:
                result = visitor.check(cast(Session, together), places, _expected(group), record, pulse)
            except WitnessError as error:
                found |= {host: [hosts_fault(error)] for host in present}
            else:
                joint = msgspec.structs.replace(joint, record=record, cards_proven=_worth(result))
                for host, span in zip(present, together.spans, strict=True):
                    found[host] = [*_own(result, span)]
    return [concluded(each, joint, found[each.alone.id], each.alone.id in present) for each in group]


def concluded(
    suspect: Suspect, joint: Joint, findings: Sequence[Finding], took_part: bool = False
) -> Outcome:
    worth = round(joint.cards_proven)
    amount = "one card's" if worth == 1 else f"{worth} cards'"
    message = (
        f"Checked at once, {len(joint.hosts)} listings proved about {amount} worth of {joint.cards_listed}."
    )
    own = [
        msgspec.structs.replace(each, message=IN_JOINT_CHECK + each.message)
        for each in findings
        if each.verdict is not Verdict.PASS
    ]
    notes = [
        Finding("same-die", suspect.why),
        *[Finding("joint-check", message)] * (joint.record is not None),
    ]
    outcome = suspect.alone.with_findings(*notes, *own, *suspect.alone.findings)
    record = outcome.record
    if outcome.verdict is not suspect.alone.verdict:  # Its own record would verify as better than its line.
        record = joint.record if took_part else None
    return msgspec.structs.replace(outcome, joint=joint, record=record, record_alone=suspect.alone.record)


def _same_cards(inventory: Inventory, alone: Outcome) -> Inventory:
    """Otherwise a listing could pass by owning up to fewer or lesser cards, for this check only."""
    if sorted(printable(card.name) for card in inventory.cards) != sorted(card.name for card in alone.cards):
        raise WitnessError("changed-cards", "It shows other cards than it did when it was checked alone.")
    return inventory


def _expected(group: Sequence[Suspect]) -> catalog.Expectation | None:
    """The models that all were sold as, if they agree. Their counts have been tested already."""
    first, *others = (each.listing.expected for each in group)
    agreed = first is not None and all(each is not None and each.models == first.models for each in others)
    return msgspec.structs.replace(first, count=None) if first and agreed else None


def _worth(result: CheckResult) -> float:
    shares = ((card.proven.tflops or 0) / card.claimed.tflops for card in result.cards if card.claimed.tflops)
    return round(sum(shares), 2)


def _own(result: CheckResult, span: range) -> tuple[Finding, ...]:
    return tuple(
        msgspec.structs.replace(finding, card=finding.card - span.start)
        for finding in result.findings
        if finding.card is not None and finding.card in span
    )
