"""A check's verdict from its log and a policy: the same function live and in `verify`."""

from collections.abc import Iterator

import msgspec

from gpuwitness.arithmetic import designs
from gpuwitness.core import limits
from gpuwitness.core.policy import Policy
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Verdict, verdict_of, worst_first
from gpuwitness.evidence.kinds import Log, only
from gpuwitness.features.check import margins, particulars, plausible, stall
from gpuwitness.features.check.admissions import Admissions
from gpuwitness.features.check.answers import Answers, gather
from gpuwitness.features.check.capacity import USUAL_HIDDEN_SHARE
from gpuwitness.features.check.choice import judge_choice
from gpuwitness.features.check.plan import GLIMPSE_HIDDEN
from gpuwitness.features.check.rates import Rate
from gpuwitness.features.check.results import CardResult, CheckResult, Figures, OwnRates
from gpuwitness.features.check.subjects import GLIMPSE, Request, Subject, subjects
from gpuwitness.features.identity.outcomes import LookUp, decide_identities
from gpuwitness.hosts.asking import Unanswered
from gpuwitness.hosts.inventory import Inventory
from gpuwitness.workloads.memory.spec import Memory1
from gpuwitness.workloads.sampled import Checked
from gpuwitness.workloads.size import Size, size_for

_RATES = {
    "gemm": ("slow-products", "TFLOP/s"),
    "fp8": ("slow-fp8", "TFLOP/s in fp8"),
    "memory": ("slow-memory", "GB/s"),
}


def decide(log: Log, policy: Policy, private: LookUp | None = None) -> CheckResult:
    request = only(log, "request").read(Request)
    cards = subjects(request, only(log, "inventory").read(Inventory))
    answers, retried = gather(log, cards, policy)
    size = size_for(log.simulated)
    refusals = [entry.read(Unanswered) for entry in log.entries("refusal")]
    # A reading has an error rate, so it only ever adds notes. The rounds prove whether cards are one.
    identities, notes = decide_identities(log, duplicate=Verdict.PASS, private=private)
    admitted, stall_s = Admissions(log, request, cards), stall.longest_s(log)
    findings: list[Finding] = []
    results = []
    for card in filter(request.tests, cards):
        own = [*card.findings, *(each.finding for each in refusals if each.card == card.index)]
        own += _judge(card, answers[card.index], policy, size, excused=len(own) > len(card.findings))
        own = [*stall.excused(own, stall_s), *admitted.findings(card, policy)]
        findings += worst_first(own)
        result = _result(card, answers[card.index], verdict_of(own), policy)
        results.append(particulars.added(result, card, admitted, identities.get(card.index), policy))
    findings[:0] = _judge_host(request, len(cards), results, findings)
    findings += _notes(answers, retried)
    return CheckResult(
        verdict=verdict_of(findings),
        simulated=log.simulated,
        findings=(*findings, *notes),
        target=printable(request.target, limits.PAGE_TEXT_CHARS),
        cards=tuple(results),
        sold=particulars.sold(request),
    )


def _judge(
    card: Subject, answers: dict[str, Answers], policy: Policy, size: Size, excused: bool
) -> list[Finding]:
    found: list[Finding] = []
    for name in card.rounds:
        answer = answers.get(name)
        if answer and answer.checked and answer.checked.outcome != "right":
            found.append(_wrong(card, name, answer, answer.checked))
        elif answer and answer.doubt:
            found.append(answer.doubt)
        elif answer and answer.rate and _is_claimed_design(card, name, answer):
            found += _slow(card, name, answer, answer.rate, policy)
        elif not excused:
            found.append(Finding("unproven", f"Its {name} round was not proven.", Verdict.INCONCLUSIVE))
    if glimpse := answers.get(GLIMPSE):
        if glimpse.checked and glimpse.checked.outcome != "right":
            found.append(_wrong(card, "memory", glimpse, glimpse.checked))
        found += filter(None, [glimpse.doubt])
    if memory := answers.get("memory"):
        found += _judge_capacity(card, memory, policy, size, glimpse is not None)
        found += _judge_faults(memory, excused)
    return [msgspec.structs.replace(finding, card=card.index) for finding in found]


def _is_claimed_design(card: Subject, name: str, answer: Answers) -> bool:
    """False where the record was made under another catalog, or by a signer who chose an easier design."""
    return answer.workload.follows(card.claimed(name))


def _wrong(card: Subject, name: str, answer: Answers, checked: Checked) -> Finding:
    if checked.outcome == "uncommitted":
        message = f"The samples shown in the {name} round are not what it answered in time: a fault or a lie."
        return Finding("bad-proof", message, Verdict.FAIL)
    count = f"{checked.wrong} of the {checked.opened} samples of the {name} round"
    if checked.outcome == "wrong":
        message = f"{count} are wrong, the first being number {checked.first_wrong}: a fault or a lie."
        return Finding("wrong-answer", message, Verdict.FAIL)
    # A near miss accuses only where a real card has shown one of the two designs to be as we describe it.
    claimed = card.profile in designs.MEASURED and card.model and _is_claimed_design(card, name, answer)
    verdict = Verdict.FAIL if claimed or checked.matches in designs.MEASURED else Verdict.INCONCLUSIVE
    said = f"{card.profile.title()}'s" if card.profile else "the exact"
    if card.own_designs:
        verdict, said = Verdict.INCONCLUSIVE, "the given profile's"
    if checked.matches:
        message = f"In the {name} round the arithmetic is {printable(checked.matches).title()}'s, not {said}."
    else:
        message = f"{count} are close to {said} bits, but differ."
    if verdict is Verdict.INCONCLUSIVE:
        return Finding("near-miss", f"{message} No real card has confirmed our model of this one.", verdict)
    return Finding("wrong-arithmetic", message, verdict)


def _slow(card: Subject, name: str, answer: Answers, rate: Rate, policy: Policy) -> Iterator[Finding]:
    needed = card.needed_rate(name, policy)
    code, unit = _RATES[name]
    if answer.peers_rate:
        message = (
            f"Its own rate is {rate.alone:,.0f} {unit}, {rate.alone / answer.peers_rate:.0%} of the "
            f"{answer.peers_rate:,.0f} that the host's other such cards give."
        )
        yield Finding("slow-card", message, Verdict.DEGRADED)
    if rate.proven >= needed or (name != "memory" and card.profile is None):
        return
    need = margins.need(needed, card.claimed_rate(name))
    message = f"It proved {rate.proven:,.0f} {unit}, and needs {need}."
    if rate.proven < 0.9 * rate.alone:
        message += f" Alone it would prove {rate.alone:,.0f}, but a card that ended sooner could have helped."
    yield Finding(code, message, margins.of_slow(card.model, rate.proven, card.claimed_rate(name), policy))
    if answer.reported_s < 0.75 * answer.elapsed_s:
        message = (
            f"The host says that its {name} round took {answer.reported_s:.1f} s; "
            f"the answer came after {answer.elapsed_s:.1f} s."
        )
        yield Finding("reported-time", message)


def _memory_gib(card: Subject, answer: Answers, policy: Policy) -> float:
    return answer.memory_gib if answer.rate and card.holds_memory_at(answer.rate.proven, policy) else 0.0


def _judge_capacity(
    card: Subject, answer: Answers, policy: Policy, size: Size, glimpsed: bool
) -> Iterator[Finding]:
    if not (card.model and answer.rate):
        return
    # What the bound takes off follows from the model and the rate, so it is the table that must be large.
    needed_gib = margins.needed_gib(card.model, card.memory_mib, policy) / float(1 - USUAL_HIDDEN_SHARE)
    table_gib = answer.workload.table_bytes(size) / limits.GIB
    if table_gib < needed_gib:
        need = margins.need(needed_gib, card.memory_mib / 1024)
        message = f"It had room for only {table_gib:.1f} GiB of test data, and needs room for {need}."
        yield Finding("short-memory", message, margins.of_short(card.model))
    elif answer.tied is False:
        message = "It did not keep in step with the other cards, so they may have had one memory in turn."
        yield Finding("short-memory", message, Verdict.DEGRADED)
    elif not card.holds_memory_at(answer.rate.proven, policy):
        message = "Reads so slow could come from elsewhere, so they prove none of its memory."
        verdict = margins.of_slow(card.model, answer.rate.proven, card.claimed_rate("memory"), policy)
        yield Finding("short-memory", message, verdict)
    elif needed_gib and answer.memory_gib <= table_gib * (1 - GLIMPSE_HIDDEN) * glimpsed:
        where = "on the card at the same instant as the other hosts'" if glimpsed else "on the card"
        yield Finding("unproven", f"Its test data was not shown to be {where}.", Verdict.INCONCLUSIVE)
    elif answer.memory_gib < needed_gib * float(1 - USUAL_HIDDEN_SHARE):
        message = (
            f"Only {answer.memory_gib:.1f} of its {table_gib:.1f} GiB of test data are proven, since its "
            "link could have brought the rest in time. No such card can prove much more in this check."
        )
        yield Finding("memory-bound", message)


def _judge_faults(answer: Answers, excused: bool) -> Iterator[Finding]:
    if answer.faults is None:
        if not excused:
            yield Finding("unproven", "Its memory was not read back.", Verdict.INCONCLUSIVE)
    elif answer.faults.confirmed:
        first = answer.faults.confirmed[0]
        message = (
            f"Its memory gave {first.bits} wrong bit{'s' * (first.bits > 1)} at byte {first.first_byte:,} "
            "of the test data, as the CPU confirms: a fault or a lie."
        )
        yield Finding("memory-fault", message, Verdict.FAIL)
    elif answer.faults.reported:
        message = "The host reports bad memory, but the pages that it sent are right."
        yield Finding("unconfirmed-fault", message, Verdict.INCONCLUSIVE)


def _result(card: Subject, answers: dict[str, Answers], verdict: Verdict, policy: Policy) -> CardResult:
    believed = {name: each for name, each in answers.items() if not each.doubt}

    rates = {
        name: each.rate
        for name, each in believed.items()
        if each.rate and _is_claimed_design(card, name, each)
    }

    def proven(name: str) -> float:
        return rates[name].proven if name in rates else 0.0

    def own(name: str) -> float | None:
        return rates[name].alone if name in rates else None

    products = [(name, believed.get(name)) for name in card.rounds if name != "memory"]
    checks = [
        each.checked if each and _is_claimed_design(card, name, each) else None for name, each in products
    ]
    rival = next((printable(each.matches) for each in checks if each and each.matches), None)
    all_right = all(each and each.outcome == "right" for each in checks)
    return CardResult(
        index=card.index,
        name=printable(card.card.name),
        model=card.model.name if card.model else None,
        verdict=verdict,
        claimed=Figures(
            tflops=card.claimed_rate("gemm"),
            fp8_tflops=card.claimed_rate("fp8"),
            memory_gib=round(card.memory_mib / 1024, 3),
            bandwidth_gbs=card.claimed_rate("memory"),
            arithmetic=card.profile,
        ),
        proven=Figures(
            tflops=proven("gemm") if card.profile else 0.0,
            integer_tops=None if card.profile else proven("gemm"),
            fp8_tflops=proven("fp8") if "fp8" in card.rounds else None,
            memory_gib=_memory_gib(card, believed["memory"], policy) if "memory" in believed else 0.0,
            bandwidth_gbs=proven("memory"),
            arithmetic=card.profile if all_right else rival,
        ),
        own=OwnRates(
            tflops=own("gemm") if card.profile else None, fp8_tflops=own("fp8"), bandwidth_gbs=own("memory")
        ),
    )


def _judge_host(
    request: Request, shown: int, cards: list[CardResult], findings: list[Finding]
) -> list[Finding]:
    found = [*judge_choice(request, len(cards), shown), *request.miscounted(shown, len(cards))]
    if len(cards) > 1 and any(finding.code == "slow-products" for finding in findings):
        worth = round(
            sum((card.proven.tflops or 0) / (card.claimed.tflops or float("inf")) for card in cards)
        )
        amount = "one card's" if worth == 1 else f"{worth} cards'"
        found.append(Finding("cards-worth", f"Of {len(cards)} cards, about {amount} worth is proven."))
    return found


def _notes(answers: dict[int, dict[str, Answers]], retried: list[str]) -> Iterator[Finding]:
    for name in retried:
        yield Finding("second-try", f"The {name} round fell short and was run again. The better try counts.")
    if any(isinstance(each.workload, Memory1) for own in answers.values() for each in own.values()):
        yield plausible.OLD_MEMORY_ROUND
