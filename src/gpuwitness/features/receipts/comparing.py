"""compare: holds two finished receipts to each other."""

import msgspec

from gpuwitness.core.verdict import Finding, Verdict, verdict_of
from gpuwitness.evidence.record import Record
from gpuwitness.evidence.trust import Trust
from gpuwitness.features.receipts.judge import Comparison, Judge
from gpuwitness.features.receipts.receipt import Receipt


def _held(run: Receipt, reference: Receipt, steps: int | None, believed: bool) -> Comparison:
    judge = Judge(reference, steps, believed=believed, own_inputs=True)
    if run.is_old:
        judge.is_old = True
    for event in run.events:
        judge.see(event)
    # Both runs are done, so what would have stopped one early only explains how they compare.
    judge.findings = [Finding(f.code, f.message) if f.verdict is Verdict.ERROR else f for f in judge.findings]
    return judge.result(run.simulated)


def compare_receipts(first: Record, second: Record, trust: Trust, steps: int | None = None) -> Comparison:
    """One trusted signer is enough: the other's receipt is held to a run that the reader believes."""
    one, other = Receipt(first), Receipt(second)
    trusted = [trust.signer(each).trusted for each in (first, second)]
    if one.end and other.end and not one.end.whole and one.end.steps == other.end.steps and any(trusted):
        # The reader, or someone whom they trust, stopped a run just there.
        steps = steps or (None if other.end.whole else one.end.steps)
    result = _held(other, one, steps, trusted[0])
    findings = [*result.findings]
    if result.verdict is Verdict.PASS:  # Each may claim what the other does not.
        back = _held(one, other, steps, trusted[1])
        findings += (
            msgspec.structs.replace(each, message=f"With the two exchanged: {each.message}")
            for each in back.findings
            if each.verdict is not Verdict.PASS
        )
    if other.setup.against == one.root:
        findings.append(Finding("bound", "The second run names the first's root, so it was made after it."))
    if other.setup.origin == one.setup.origin:
        findings.append(Finding("same-origin", f"Both receipts were {one.setup.origin}."))
    result = msgspec.structs.replace(result, verdict=verdict_of(findings), findings=tuple(findings))
    return result if any(trusted) else trust.applied(result, first, second)
