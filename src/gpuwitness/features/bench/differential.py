"""One measurement on two cards. Bits must agree where the design does; a rate is a trait of the part."""

from collections.abc import Iterator, Sequence

from gpuwitness.core.text import counted
from gpuwitness.core.verdict import Finding, Verdict
from gpuwitness.features.bench import exact, plan
from gpuwitness.features.bench.gather import Trace
from gpuwitness.features.bench.results import Difference

Judged = tuple[Difference, Verdict]


def between_cards(firsts: Sequence[Trace], seconds: Sequence[Trace]) -> Iterator[Judged]:
    by_name = {plan.name_of(each.output.workload): each for each in firsts}
    for second in seconds:
        if first := by_name.get(plan.name_of(second.output.workload)):
            yield _difference(first, second)


def on_a_cpu(first: Trace, rebuilt: exact.Rebuilt | None) -> Judged:
    workload = first.output.workload
    band = workload.band(rebuilt.different[0]) if rebuilt and rebuilt.different else None
    difference = Difference(
        name=plan.name_of(workload),
        card=None,
        bits="different" if band else "same" if rebuilt else "not comparable",
        share=rebuilt.share if rebuilt else 0.0,
        rows=(band[0], band[-1]) if band else None,
        stabilities=(first.figures.stability, None),
        residuals=(first.figures.residual, None),
        rates=(first.figures.rate, None),
        unit=plan.unit_of(workload)[0],
    )
    return difference, _verdict(difference, first.figures.bits_known)


def findings(judged: Sequence[Judged], pair: str) -> Iterator[Finding]:
    """`pair` names the two, as the subject of a sentence."""
    for difference, verdict in judged:
        if difference.bits == "different":
            where = ", first in rows {} to {}".format(*difference.rows) if difference.rows else ""
            why = (
                "so one is wrong" if verdict is Verdict.FAIL else "which another order of adding may explain"
            )
            yield Finding("outputs-differ", f"{pair} differ in the {difference.name}{where}, {why}.", verdict)
    same = sum(difference.bits == "same" for difference, _ in judged)
    apart = sum(difference.bits == "not comparable" for difference, _ in judged)
    if apart == len(judged):
        message = f"{pair} have no output that can be compared."
        yield Finding("nothing-to-compare", message, Verdict.INCONCLUSIVE)
    elif same:
        rest = (
            f" {counted(apart, 'output')} cannot be compared bit for bit: the inputs or the cards' "
            "arithmetic differ, or the order of adding is not fixed."
        )
        partly = sum(difference.bits == "same" and difference.share < 1 for difference, _ in judged)
        part = f", {partly} of them compared only in part" * bool(partly)
        message = f"{pair} agree to the bit in {counted(same, 'output')}{part}." + rest * bool(apart)
        yield Finding("outputs-agree", message)


def _difference(first: Trace, second: Trace) -> Judged:
    workload = second.output.workload
    alike = (first.output.workload, first.output.design) == (workload, second.output.design)
    comparable = alike and workload.is_exact
    index = exact.first_differing_band(first.bands, second.bands) if comparable else None
    difference = Difference(
        name=plan.name_of(workload),
        card=second.output.card,
        bits="not comparable" if not comparable else "same" if first.bands == second.bands else "different",
        share=float(comparable),
        rows=None if index is None else (workload.band(index)[0], workload.band(index)[-1]),
        stabilities=(first.figures.stability, second.figures.stability),
        residuals=(first.figures.residual, second.figures.residual),
        rates=(first.figures.rate, second.figures.rate),
        unit=plan.unit_of(workload)[0],
    )
    return difference, _verdict(difference, first.figures.bits_known and second.figures.bits_known)


def _verdict(difference: Difference, bits_known: bool) -> Verdict:
    if difference.bits != "different":
        return Verdict.PASS
    return Verdict.FAIL if bits_known else Verdict.INCONCLUSIVE
