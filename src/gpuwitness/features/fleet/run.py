"""Checks every host, then again those that a busy verifier may have wronged, then those that may be one."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gpuwitness.core import limits
from gpuwitness.core.progress import Progress
from gpuwitness.core.text import counted, printable
from gpuwitness.core.verdict import Finding, Verdict, verdict_of, worst
from gpuwitness.evidence import keys
from gpuwitness.features.check.stall import BUSY
from gpuwitness.features.fleet.folder import RESULTS, Folder
from gpuwitness.features.fleet.jobs import in_processes
from gpuwitness.features.fleet.joint import Suspect, concluded, record_of_group, settle
from gpuwitness.features.fleet.listings import Listing
from gpuwitness.features.fleet.results import FleetResult, Joint, Outcome
from gpuwitness.features.fleet.suspects import find_suspects
from gpuwitness.features.fleet.visit import Visitor, record_of

_CRASHED = Finding(
    "crashed", "The verifier's process for this check died; that shows nothing of the host.", Verdict.ERROR
)
_OUR_FAULT = {BUSY, _CRASHED.code}


class Run:
    def __init__(
        self, folder: Folder, visitor: Visitor, hosts: Mapping[str, Listing], jobs: int, progress: Progress
    ) -> None:
        self._folder, self._visitor, self._hosts = folder, visitor, hosts
        self._jobs, self._progress = jobs, progress

    def complete(self, notes: Sequence[Finding]) -> FleetResult:
        keys.signing_key()
        folder, findings = self._folder, [*notes]
        if done := [folder.alone(host).finished for host in self._hosts if host in folder]:
            hosts = counted(len(done), "host")
            message = f"{hosts} had been checked already, from {min(done):%Y-%m-%d %H:%M} UTC on."
            findings.append(Finding("resumed", message))
        if gone := [host for host in folder if host not in self._hosts]:
            message = (
                f"Listings since removed or changed: {len(gone):,}, such as {gone[0]}. "
                f"They are not counted, but {RESULTS} still has their old lines."
            )
            findings.append(Finding("unlisted-hosts", printable(message)))
        self._check(
            f"Checking hosts into {folder.path}", [h for h in self._hosts if h not in folder], self._jobs
        )
        wronged = [host for host in self._hosts if _is_our_fault(folder.alone(host))]
        self._check("Checking again under a lighter load", wronged, max(1, self._jobs // 4))
        findings += self._settle()
        counts = Counter(outcome.verdict for outcome in self.outcomes())
        faulty = (outcome for outcome in self.outcomes() if outcome.verdict is not Verdict.PASS)
        named = heapq.nsmallest(limits.NAMED_HOSTS, faulty, key=lambda outcome: outcome.urgency)
        return FleetResult(
            verdict=worst([*counts, verdict_of(findings)]),
            simulated=any(outcome.simulated for outcome in self.outcomes()),
            findings=tuple(findings),
            folder=str(folder.path),
            hosts={verdict: counts[verdict] for verdict in Verdict},
            worst=tuple(outcome.standing for outcome in named),
        )

    def outcomes(self) -> Iterator[Outcome]:
        """In the order of the hosts file."""
        return map(self._folder.latest, self._hosts)

    def _check(self, task: str, hosts: Sequence[str], jobs: int) -> None:
        def started() -> Iterator[str]:
            for host in hosts:
                self._progress(task, done, len(hosts))
                self._folder.make_room(record_of(host))
                yield host

        done, visitor = 0, self._visitor
        results = in_processes(
            lambda host, pulse: [visitor.visit(host, self._hosts[host], pulse)], started(), jobs
        )
        for done, (host, outcomes) in enumerate(results, 1):
            self._folder.add(outcomes or [visitor.blank(host, self._hosts[host]).with_findings(_CRASHED)])
            self._progress(task, done, len(hosts))

    def _settle(self) -> list[Finding]:
        self._progress("Comparing the dies", 0, 1)
        groups, findings = find_suspects(self._folder.path, map(self._folder.alone, self._hosts))
        due = [part for group in groups for part in self._parts(group) if not self._is_settled(part)]

        def started() -> Iterator[list[Suspect]]:
            for done, part in enumerate(due):
                self._progress("Checking listings that may be one card, at once", done, len(due))
                self._folder.make_room(record_of_group([*part]))
                yield [
                    Suspect(self._hosts[host], self._folder.alone(host), why) for host, why in part.items()
                ]

        # Each holds two sessions or more, and its verdict is the last word, so the load is kept light.
        results = in_processes(
            lambda group, pulse: settle(self._visitor, group, pulse), started(), max(1, self._jobs // 4)
        )
        for group, outcomes in results:
            joint = Joint(tuple(each.alone.id for each in group), None, 0, 0.0)
            self._folder.add(outcomes or [concluded(each, joint, [_CRASHED]) for each in group])
        if groups:
            findings.append(self._summary(groups))
        return findings

    def _parts(self, group: Mapping[str, str]) -> Iterator[dict[str, str]]:
        """The whole group if one record can hold it: pair by pair, one card could favour each in turn."""
        part: dict[str, str] = {}
        cards = 0
        for host, why in group.items():
            own = len(self._folder.alone(host).cards)
            if cards + own > limits.HOST_CARDS:
                yield part
                part, cards = {}, 0
            part[host], cards = why, cards + own
        yield part

    def _is_settled(self, part: Mapping[str, str]) -> bool:
        outcomes = map(self._folder.latest, part)
        return all(
            each.joint and {*each.joint.hosts} == {*part} and not _is_our_fault(each) for each in outcomes
        )

    def _summary(self, groups: Sequence[Mapping[str, str]]) -> Finding:
        joints = {joint for group in groups for host in group if (joint := self._folder.latest(host).joint)}
        listed, proven = sum(each.cards_listed for each in joints), sum(each.cards_proven for each in joints)
        message = (
            f"{sum(map(len, groups)):,} listings seem to share a die with another. Checked at once, "
            f"their {listed:,} cards proved {proven:,.1f} cards' worth."
        )
        if len(joints) > len(groups):
            message += f" Groups of over {limits.HOST_CARDS} cards were checked in parts, which settles less."
        return Finding(
            "same-die", message, Verdict.INCONCLUSIVE if len(joints) > len(groups) else Verdict.PASS
        )


def _is_our_fault(outcome: Outcome) -> bool:
    """A wrong answer stands whatever the load, and another try must not take its place."""
    return outcome.verdict != Verdict.FAIL and any(each.code in _OUR_FAULT for each in outcome.findings)
