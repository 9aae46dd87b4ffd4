"""What a probe's record holds, and its verdict: the same function live and in `verify`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from gpuwitness.arithmetic.profile_file import Call, FormatName, OrderedCall, Parameters, Profile, matching
from gpuwitness.core.policy import Policy
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Label, Result, Verdict, verdict_of
from gpuwitness.evidence.entries import Altered, Entry, Hash
from gpuwitness.evidence.kinds import Kind, Log, Work, only
from gpuwitness.features.probe import wire
from gpuwitness.features.probe.black_box import Declined, Floats, Job
from gpuwitness.features.probe.orders import most_products
from gpuwitness.features.probe.recover import CALLS, Calls, Outcome, recover
from gpuwitness.hosts.inventory import Inventory
from gpuwitness.workloads.costs import SLOW_PRODUCT_S

COLUMNS_EXPLAINED = (
    "Block: the products that are added in one step.\n"
    "Fraction bits: those that each term keeps, below the block's largest exponent.\n"
    "Kept bits: the significant bits of the block's sum.\n"
    "Floor: the least exponent to which terms are aligned."
)


class Request(msgspec.Struct, frozen=True, kw_only=True):
    target: str
    seed: Hash
    calls: Calls


class ProbeResult(Result, frozen=True, kw_only=True):
    target: str
    card: str
    """As the host reports it."""
    outcomes: tuple[Outcome, ...]
    matches: tuple[str, ...]
    """The built-in profiles that agree with all that was recovered."""
    profile: Profile | None
    profile_file: str | None = None


def redo(log: Log, parents: Sequence[Entry], params: Any) -> list[Outcome]:
    """Recovers again, from the host's recorded answers. The questions follow from the seed and from them."""
    if any(log.entries("recovery/1")):
        raise Altered("The record works out the card's arithmetic more than once, which `probe` never does.")
    if [entry.name for entry in parents] != ["request", *["answers"] * (len(parents) - 1)]:
        raise Altered("The record's profile is not worked out from a request and then its answers.")
    request, unread = parents[0].read(Request), list(parents[1:])

    def box(jobs: Sequence[Job]) -> list[Floats | Declined]:
        if not unread:
            raise Altered("The record lacks some of the card's answers that its profile needs.")
        entry = unread.pop(0)
        return wire.outputs(jobs, entry.read(wire.Answers), log.blob(entry.blobs[0]))

    return recover(box, bytes.fromhex(request.seed), request.calls)


def _redo_s(log: Log, request: Entry, params: Any) -> float:
    """The design is not known beforehand, so it counts as a slow one."""
    return SLOW_PRODUCT_S * sum(map(most_products, request.read(Request).calls))


def decide(log: Log, policy: Policy) -> ProbeResult:
    request = only(log, "request").read(Request)
    card = only(log, "inventory").read(Inventory).cards[0]
    outcomes = tuple(
        msgspec.structs.replace(each, reason=each.reason and printable(each.reason))
        for each in only(log, "recovery/1").read(list[Outcome])
    )
    formats = {each.call.format: each.parameters for each in outcomes if each.parameters}
    profile = Profile(
        gpuwitness_profile=1,
        card=printable(card.name),
        capability=card.capability,
        simulated=log.simulated,
        formats=formats,
        orders=tuple(OrderedCall(each.call, each.order) for each in outcomes if each.order),
    )
    findings = tuple(_judge(outcomes, formats))
    if request.calls != CALLS:  # Given a small shape, a library may pick an older design's instruction.
        message = "These are not the calls that `probe` makes, so the profile may not be the card's own."
        findings += (Finding("unplanned", message, Verdict.INCONCLUSIVE),)
    verdict = verdict_of(findings)
    return ProbeResult(
        verdict=verdict,
        simulated=log.simulated,
        findings=findings,
        target=printable(request.target),
        card=profile.card,
        outcomes=outcomes,
        matches=matching(formats) if formats else (),
        profile=profile if formats else None,
    )


def title(call: Call) -> str:
    if call.engine == "chain":
        return call.format
    if call.engine == "convolution":
        return f"{call.format} 3x3 convolution, {call.k // 9} channels"
    return f"{call.format} {'linear' if call.engine == 'linear' else 'product'} {call.m}x{call.n}x{call.k}"


def _judge(outcomes: Sequence[Outcome], formats: Mapping[FormatName, Parameters]) -> Iterator[Finding]:
    for each in outcomes:
        is_design, name = each.call.engine == "chain", title(each.call)
        if not is_design and each.call.format not in formats:
            continue
        if each.status == "unanswered":
            verdict = Verdict.ERROR if is_design else Verdict.INCONCLUSIVE
            yield Finding("unanswered", f"{name} went unanswered: {each.reason}", verdict)
        elif each.status == "not-offered":
            yield Finding("not-offered", f"{name} is not offered: {each.reason}")
        elif each.status == "not-recovered" and is_design:
            yield Finding(
                "not-recovered",
                f"The arithmetic of {name} was not recovered: {each.reason}.",
                Verdict.INCONCLUSIVE,
            )
        elif each.status == "not-recovered":
            yield Finding(
                "order-not-recovered", f"The order of adding in {name} was not recovered: {each.reason}."
            )
    if not formats:
        yield Finding(
            "no-profile",
            "The card's arithmetic was not recovered for any format, so there is no profile.",
            Verdict.INCONCLUSIVE,
        )


PROBE = Kind(
    name="probe",
    # Any CPU could have given these answers: they show how the host added, and not that a card did.
    observations={"request": Label.REPORTED, "inventory": Label.REPORTED, "answers": Label.REPORTED},
    reductions={"recovery/1": redo},
    decide=decide,
    work=Work({"recovery/1": _redo_s}),
)
