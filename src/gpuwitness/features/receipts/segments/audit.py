"""replay --segments: picks segments, has them redone here or on a cluster, and says what that shows."""

import secrets
from pathlib import Path

import msgspec

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.progress import Progress
from gpuwitness.core.text import counted
from gpuwitness.core.verdict import Finding, Result, Verdict, verdict_of
from gpuwitness.features.receipts.cost import cost_of_share
from gpuwitness.features.receipts.events import Outputs
from gpuwitness.features.receipts.files import sha256_of
from gpuwitness.features.receipts.receipt import Receipt
from gpuwitness.features.receipts.segments import sampling
from gpuwitness.features.receipts.segments.apart import redo_apart
from gpuwitness.features.receipts.segments.orders import Order, Segment, states_of
from gpuwitness.features.receipts.segments.resume_folder import ResumeFolder


class Audit(Result, frozen=True, kw_only=True):
    root: str
    """Of the receipt."""
    seed: str
    total_segments: int
    segments: tuple[Segment, ...]
    """Those that were redone."""
    caught_share: float | None
    """A forgery of more than this share of the steps is caught 95% of the time. None unless all passed."""
    first_difference: int | None
    tensors: tuple[str, ...]


class _Notes(msgspec.Struct):
    seed: str
    passed: list[Segment]


def audit(
    receipt: Receipt,
    order: Order,
    count: int | None,
    seed: str | None,
    jobs: int | None,
    cluster: str | None,
    progress: Progress,
) -> tuple[Audit, Outputs | None]:
    """`order` has no starts yet. With no `count`, every segment is redone.

    It also gives what the script wrote, if it was run to its end. One with no optimizer always is.
    """
    starts = [0, *(saved.step for saved in states_of(receipt))]
    if len(starts) == 1:
        raise WitnessError(
            "no-states", "The receipt has no segments; replay it whole, or record it with --save-every."
        )
    if not Path(order.states).is_dir():
        raise WitnessError("missing-state", f"There is no folder {order.states}; name it with --states.")
    ends = dict(zip(starts, [*starts[1:], receipt.span], strict=True))
    # The seed stands until the receipt passes. Otherwise an author who withheld a state, or made a forged
    # segment `inconclusive`, would be dealt new picks at each try.
    with ResumeFolder("segments", receipt.root, sha256_of(Path(order.script)), seed) as resuming:
        notes = resuming.read(_Notes) or _Notes(secrets.token_hex(16) if seed is None else seed, [])
        resuming.write(notes)
        picked = sampling.pick(receipt.root, notes.seed, starts, count or len(starts))
        drawn = len(picked)
        picked = picked if receipt.trains else sorted({*picked, starts[-1]})
        earlier = {segment.first_step - 1: segment for segment in notes.passed if not segment.outputs}
        segments = [earlier[start] for start in picked if start in earlier]
        left = tuple(sorted({*picked} - {segment.first_step - 1 for segment in segments}))
        steps = sum(ends[start] - start for start in left)
        task = f"Redoing {counted(steps, 'step')}, in {len(left)} of {counted(len(starts), 'segment')}"
        task += "" if order.gpu or jobs or cluster else cost_of_share(receipt, steps / receipt.span)
        task += f"; {len(segments)} passed before an interruption" * bool(segments)

        def done(segment: Segment) -> None:
            segments.append(segment)
            resuming.write(_Notes(notes.seed, [each for each in segments if each.verdict is Verdict.PASS]))
            if jobs or cluster:
                progress(task, len(segments), len(picked))

        progress(task, len(segments), len(picked))
        order = msgspec.structs.replace(order, starts=left)
        if left and (jobs or cluster):
            from gpuwitness.features.receipts.segments.cluster import spread

            spread(order, jobs and min(jobs, len(left)), cluster, done, progress)
        elif left:
            redo_apart(order, done, lambda step: progress(task, step, ends[left[-1]]))
        segments.sort(key=lambda each: each.first_step)
        written = segments[-1].outputs if segments else None
        segments = [msgspec.structs.replace(each, outputs=None) for each in segments]
        result = _conclude(receipt, ends, picked, drawn, notes.seed, seed is not None, segments)
        resuming.keep = result.verdict is not Verdict.PASS and seed is None
        resuming.write(_Notes(notes.seed, []))
    return result, written


def _conclude(
    receipt: Receipt,
    ends: dict[int, int],
    picked: list[int],
    drawn: int,
    seed: str,
    chosen: bool,
    found: list[Segment],
) -> Audit:
    """`drawn` of the `picked` were picked by chance."""
    findings = [
        msgspec.structs.replace(each, message=f"Steps {part.first_step} to {part.last_step}: {each.message}")
        for part in found
        for each in part.findings
        if each.verdict is not Verdict.PASS
    ]
    findings += dict.fromkeys(
        each for part in found for each in part.findings if each.verdict is Verdict.PASS
    )
    starts = list(ends)
    passed = [segment for segment in found if segment.verdict is Verdict.PASS]
    if verdict_of(findings) is Verdict.PASS and (receipt.end is None or len(passed) < len(picked)):
        why = "The receipt's run broke off" if receipt.end is None else "Not every segment was redone"
        findings.append(Finding("broke-off", f"{why}.", Verdict.INCONCLUSIVE))
    share = None
    if verdict_of(findings) is Verdict.PASS:
        lengths = [end - start for start, end in ends.items()]
        share = sampling.unseen_steps(lengths, drawn) / receipt.span
        steps = sum(segment.last_step - segment.first_step + 1 for segment in passed)
        message = f"{len(picked)} of {len(starts)} segments agree to the byte: "
        message += f"{steps} of {receipt.span} steps."
        if any(each.by_calls for each in states_of(receipt)):
            message += " Calls of a model count as steps while there is no optimizer."
        if len(picked) < len(starts):
            results = "final weights" if receipt.trains else "outputs"
            message += (
                f" A forgery of more than {share:.1%} of the steps would be caught at least "
                f"{sampling.CONFIDENCE:.0%} of the time. One forged segment, which is enough to change the "
                f"{results}, would be caught {drawn / len(starts):.1%} of the time."
            )
            message += " That holds only if the run's author could not guess your seed." * chosen
        findings.append(Finding("sampled", message))
    first = next((segment for segment in found if segment.first_difference is not None), None)
    return Audit(
        verdict=verdict_of(findings),
        simulated=receipt.simulated,
        findings=tuple(findings),
        root=receipt.root,
        seed=seed,
        total_segments=len(starts),
        segments=tuple(found),
        caught_share=share,
        first_difference=first.first_difference if first else None,
        tensors=first.tensors if first else (),
    )
