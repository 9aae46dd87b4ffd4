"""A benchmark's verdict from its log and a policy: the same function live and in `verify`."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from gpuwitness.core.policy import Policy
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Label, Verdict, verdict_of, worst_first
from gpuwitness.evidence import trust
from gpuwitness.evidence.entries import Altered
from gpuwitness.evidence.kinds import Log, only
from gpuwitness.features.bench import differential, exact, figures, freivalds, judge, plan, plausible
from gpuwitness.features.bench.gather import Evidence, earlier_traces, gather
from gpuwitness.features.bench.observations import Output, Request
from gpuwitness.features.bench.results import BenchCard, BenchResult, Measurement, Sample, Soak, Step
from gpuwitness.hosts.asking import Unanswered
from gpuwitness.hosts.inventory import Card, Inventory
from gpuwitness.workloads.bench.spec import Atomics, Attention, Copy, Product

CPU = "cpu"
_FAMILIES: dict[type, Any] = {
    Product: "product",
    Attention: "attention",
    Atomics: "atomics",
    Copy: "bandwidth",
}


def decide(log: Log, policy: Policy) -> BenchResult:
    request = only(log, "request").read(Request)
    earlier, cards, rebuilt = earlier_traces(log), [], []
    findings: list[Finding] = []
    beside_source: list[Finding] = []
    if request.target == CPU:
        done = {entry.parents[0]: entry.read(exact.Rebuilt) for entry in log.entries("rebuilt/1")}
        rebuilt = [differential.on_a_cpu(trace, done.get(hash)) for hash, trace in earlier.items()]
        beside_source += differential.findings(rebuilt, "The earlier record and the CPU")
        due = (entry for entry in log.entries("earlier") if entry.read(Output).workload.is_exact)
        if not all(entry.hash in done and entry.hash in earlier for entry in due):
            findings.append(Finding("unproven", "Not every output was rebuilt.", Verdict.INCONCLUSIVE))
    else:
        evidence = gather(log)
        refusals = [entry.read(Unanswered) for entry in log.entries("refusal")]
        inventory = only(log, "inventory").read(Inventory)
        traces = []
        for index, card in enumerate(inventory.cards):
            own = [each for each in evidence if each.output.card == index]
            one = _Card(log, index, card, policy, [each for each in refusals if each.card == index])
            cards.append(one.soak(request, own) if request.soak_s else one.table(request, own))
            findings += one.findings
            traces.append([each.trace for each in own if each.summary])
            if request.source_sha256:
                judged = list(differential.between_cards([*earlier.values()], traces[index]))
                beside_source += differential.findings(judged, f"The earlier record and card {index}")
                rebuilt += judged
            if index and traces[0] and traces[index]:
                judged = list(differential.between_cards(traces[0], traces[index]))
                findings += differential.findings(judged, f"Cards 0 and {index}")
    findings += plausible.unplanned(log, request)
    recorded = None
    if request.unknown_signer:
        # The other side of the comparison is a stranger's word. What a card here got wrong stands.
        recorded = verdict_of([*findings, *beside_source])
        reason = trust.unknown_signer([printable(request.unknown_signer)], recorded)
        beside_source = [reason, *map(trust.withheld, beside_source)]
    findings += beside_source
    return BenchResult(
        verdict=verdict_of(findings),
        recorded_verdict=recorded,
        simulated=log.simulated,
        findings=worst_first(findings),
        target=printable(request.target),
        code_sha256=request.code_sha256,
        cards=tuple(cards),
        rebuilt=tuple(difference for difference, _ in rebuilt),
    )


class _Card:
    def __init__(self, log: Log, index: int, card: Card, policy: Policy, refusals: list[Unanswered]) -> None:
        self._log, self._index, self._card, self._cap = log, index, card, policy.residual
        self._excused = bool(refusals)
        self._found = [each.finding for each in refusals]

    @property
    def findings(self) -> list[Finding]:
        return [replace(finding, card=self._index) for finding in dict.fromkeys(self._found)]

    def table(self, request: Request, evidence: list[Evidence]) -> BenchCard:
        by_workload = {each.output.workload: each for each in evidence}
        if len(by_workload) < len(evidence):
            raise Altered(f"The record measures one thing twice on card {self._index}.")
        due = [each for each in request.workloads if plan.can_run(self._card, each)]
        if not due:
            self._found += self._unproven("benchmark")
        for workload in due:
            if workload not in by_workload:
                self._found += self._unproven(plan.name_of(workload))
        measured = {workload: self._measurement(each) for workload, each in by_workload.items()}
        for workload, (measurement, found) in measured.items():
            repair = plan.repair_of(workload)
            if repair and repair in measured and [each.code for each in found] == ["too-coarse"]:
                measurement, found = self._repaired(measurement, measured[repair][0], found)
                measured[workload] = measurement, found
            self._found += found
        return self._result(measurements=tuple(measurement for measurement, _ in measured.values()))

    def soak(self, request: Request, evidence: list[Evidence]) -> BenchCard:
        samples: list[Sample] = []
        start_s, checks, differences = 0.0, 0, 0
        for each in evidence:
            self._found += self._of_bits("soak", each, differed=bool(each.spell and each.spell.differences))
            if each.spell is None or not each.shown or not each.differences:
                self._found += self._unproven("soak")
                continue
            last_s, last_checks = 0.0, 0
            for reading in each.spell.samples:
                calls, took_s = reading.checks - last_checks, reading.time_s - last_s
                sample = Sample(
                    time_s=start_s + reading.time_s,
                    checks=checks + reading.checks,
                    differences=differences + reading.differences,
                    tflops=figures.rate(self._log, each.output.workload, calls, took_s) if took_s else 0.0,
                    sm_clock_mhz=reading.sm_clock_mhz,
                    temperature_c=reading.temperature_c,
                    power_w=reading.power_w,
                )
                samples.append(sample)
                last_s, last_checks = reading.time_s, reading.checks
            mean = figures.rate(self._log, each.output.workload, last_checks, last_s)
            self._found += plausible.impossible_rate("soak", self._card, each.output.workload, mean)
            start_s, checks, differences = sample.time_s, sample.checks, sample.differences
        # Spells' times are added in floating point.
        if start_s < 0.999 * request.soak_s:
            self._found += self._unproven("soak")
        checked = exact.together(map(_all_bits, evidence))
        soak = Soak(
            duration_s=start_s,
            checks=checks,
            errors=checked.wrong,
            recomputed=checked.recomputed,
            faults=checked.faults,
            samples=tuple(samples),
        )
        return self._result(soak=soak)

    def _measurement(self, evidence: Evidence) -> tuple[Measurement, list[Finding]]:
        workload, summary = evidence.output.workload, evidence.summary
        name, checked = plan.name_of(workload), _all_bits(evidence)
        found = list(self._of_bits(name, evidence, differed=bool(summary and summary.stability == "bounded")))
        far = 0 if self._bits_are_known(evidence) else exact.near_share(workload.core_format)
        found += judge.of_residuals(name, evidence.residuals, self._cap, far)
        needs_guards = freivalds.sketch_bytes(workload) or not workload.is_exact
        if not summary or not evidence.shown or (needs_guards and not evidence.residuals):
            found += self._unproven(name, always=True)
        if summary:
            found += plausible.impossible_rate(name, self._card, workload, summary.rate)
        label = Label.RECOMPUTED if isinstance(workload, Atomics) else Label.REPORTED
        guards, digest = judge.guards(evidence.residuals, self._cap, label), exact.digest(evidence.bands)
        measurement = Measurement(
            name=name,
            family=_FAMILIES[type(workload)],
            format=getattr(workload, "format", workload.core_format),
            size=workload.side,
            verdict=verdict_of(found),
            rate=summary.rate if summary else None,
            unit=plan.unit_of(workload)[0],
            spread=summary.spread if summary else None,
            digest=digest,
            stability=summary.stability if summary else None,
            divergence=summary.divergence if summary else None,
            recomputed=checked.recomputed,
            wrong=checked.wrong,
            guards=guards,
            faults=checked.faults,
            transcript=judge.transcript(digest, checked, guards, judge.outcome(found)),
        )
        return measurement, found

    def _repaired(
        self, coarse: Measurement, repair: Measurement, found: list[Finding]
    ) -> tuple[Measurement, list[Finding]]:
        steps = (
            *coarse.transcript,
            Step("repair", "the same numbers, summed in float32"),
            *repair.transcript[1:],
        )
        if repair.verdict is Verdict.PASS:
            message = (
                f"The {coarse.name} has a rounding error of {coarse.guards[0].residual:.1e}, which is normal "
                "for this "
                "card but more than the policy allows. "
                f"Redone in bf16 ('repaired'), it has {repair.guards[0].residual:.1e}."
            )
            found = [Finding("repaired", message)]
        return replace(coarse, transcript=steps, verdict=verdict_of(found)), found

    def _of_bits(self, name: str, evidence: Evidence, differed: bool) -> Iterator[Finding]:
        workload, checked = evidence.output.workload, _all_bits(evidence)
        yield from judge.of_bits(name, checked, self._bits_are_known(evidence))
        if not evidence.all_checked:
            yield from self._unproven(name, always=True)
        if workload.is_exact and differed and not any(each.wrong for each in evidence.differences):
            message = f"The host says that runs of the {name} differ, but has shown no wrong element."
            yield Finding("not-repeatable", message, Verdict.INCONCLUSIVE)
        if not plan.can_run(self._card, workload) or evidence.output.design != plan.design_for(
            self._card, workload
        ):
            message = f"The {name} was checked against another card's arithmetic, not this one's."
            yield Finding("other-design", message, Verdict.INCONCLUSIVE)

    def _bits_are_known(self, evidence: Evidence) -> bool:
        """A near miss accuses only a card that has shown, in this very output, that it adds as we say.

        A published design may be wrong in a rare case, so there the card must also disagree with itself.
        """
        if evidence.output.design is None:
            return True
        beyond_doubt = evidence.measured or any(each.wrong for each in evidence.differences)
        confirmed = evidence.one_chain and judge.confirms_the_design(exact.together(evidence.shown))
        return beyond_doubt and confirmed

    def _unproven(self, name: str, always: bool = False) -> list[Finding]:
        finding = Finding("unproven", f"The {name} was not done and checked in full.", Verdict.INCONCLUSIVE)
        return [finding] if always or not self._excused else []

    def _result(self, **parts: Any) -> BenchCard:
        name, profile = printable(self._card.name), plan.profile_of(self._card)
        return BenchCard(
            index=self._index, name=name, profile=profile, verdict=verdict_of(self._found), **parts
        )


def _all_bits(evidence: Evidence) -> exact.Checked:
    """A fault in the committed output may be seen by several witnesses, and counts once."""
    checked = exact.together((*evidence.shown, *evidence.differences))
    faults = tuple(dict.fromkeys(checked.faults))
    return replace(checked, wrong=checked.wrong - len(checked.faults) + len(faults), faults=faults)
