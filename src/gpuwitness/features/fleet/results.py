"""What a fleet run says of each host, and of them all."""

from datetime import UTC, datetime

import msgspec

from gpuwitness.core.verdict import Finding, Result, Verdict, verdict_of, worst_first
from gpuwitness.features.check.results import CardResult

IN_JOINT_CHECK = "In the joint check: "


class Joint(msgspec.Struct, frozen=True):
    """A check of several listings at once, because they may share a card."""

    hosts: tuple[str, ...]
    record: str | None
    cards_listed: int
    cards_proven: float
    """Their proven 16-bit rates, each as a share of its model's, summed."""


class Standing(msgspec.Struct, frozen=True):
    """A host's outcome in brief."""

    name: str | None
    target: str
    verdict: Verdict
    reason: str | None
    """Its worst finding, unless it passed."""
    record: str | None
    """The one that shows the reason."""
    id: str


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    """One line of results.jsonl. A later line with the same `id` takes its place."""

    id: str
    name: str | None
    target: str
    expect: str | None
    verdict: Verdict = Verdict.PASS
    simulated: bool
    findings: tuple[Finding, ...] = ()
    cards: tuple[CardResult, ...] = ()
    record: str | None = None
    """The one that the verdict rests on, relative to the run's folder."""
    record_alone: str | None = None
    """After a joint check: that of its first check, which the figures in `cards` are from."""
    joint: Joint | None = None
    finished: datetime = msgspec.field(default_factory=lambda: datetime.now(UTC))
    stall_s: float = 0.0
    """The longest that the verifier was held up while it talked to this host."""

    @property
    def standing(self) -> Standing:
        reason, record = None, self.record
        if self.verdict is not Verdict.PASS and self.findings:
            finding = worst_first(self.findings)[0]
            if self.joint and finding.message.startswith(IN_JOINT_CHECK):
                # A finding that names no card is of a host that took no part.
                record = None if finding.card is None else self.joint.record
            reason = f"Card {finding.card}: " * (finding.card is not None and len(self.cards) > 1)
            reason += finding.message
            if self.joint:
                reason += "".join(f" {each.message}" for each in self.findings if each.code == "same-die")
        return Standing(self.name, self.target, self.verdict, reason, record, self.id)

    @property
    def urgency(self) -> tuple[int, bool]:
        """The worst sorts first."""
        return list(Verdict).index(self.verdict), self.joint is None

    def with_findings(self, *findings: Finding) -> "Outcome":
        """In place of the old ones, with the verdicts that follow."""
        cards = tuple(
            msgspec.structs.replace(card, verdict=verdict_of(f for f in findings if f.card == card.index))
            for card in self.cards
        )
        return msgspec.structs.replace(self, findings=findings, verdict=verdict_of(findings), cards=cards)


class FleetResult(Result, frozen=True, kw_only=True):
    folder: str
    hosts: dict[Verdict, int]
    """How many have each verdict."""
    worst: tuple[Standing, ...] = ()
    """The worst few of those that did not pass."""
