"""Reads a receipt, and says what it comes to alone."""

import base64
import hashlib
import itertools
import shlex
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.policy import Policy
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Label, Result, Verdict, verdict_of
from gpuwitness.evidence.checkpoint import Chain
from gpuwitness.evidence.entries import Altered
from gpuwitness.evidence.kinds import Kind, Log
from gpuwitness.evidence.record import open_record
from gpuwitness.features.receipts.arguments import split
from gpuwitness.features.receipts.events import (
    EVENTS,
    MARK_BYTES,
    End,
    Event,
    File,
    Names,
    Outputs,
    Reads,
    Saved,
    Setup,
    Step,
)
from gpuwitness.runtime.digests import DIGEST_BYTES
from gpuwitness.runtime.stock.notes import SIGNATURE_BYTES, Kernels, Stock


def _next_hashed(step: int) -> int:
    """Each of the first thousand, then ninety to each power of ten, so that a receipt stays small."""
    gap: int = 1 if step < 1000 else 10 ** (len(str(step)) - 2)
    return (step // gap + 1) * gap


def is_hashed(step: int) -> bool:
    """Whether a receipt must hold this step's root. It also holds that of a step at which it was stopped."""
    return _next_hashed(step - 1) == step


class Receipt:
    def __init__(self, log: Log) -> None:
        if log.kind != RECEIPT.name:
            raise WitnessError(
                "not-a-receipt", f"This is a record of the kind {printable(log.kind)}, not a receipt."
            )
        chain = Chain()
        self.events: list[Event] = []
        for entry in log.entries():
            chain.add(entry)
            if entry.role == "observation" and entry.name in EVENTS:
                self.events.append(entry.read(EVENTS[entry.name]))
        if not self.events or not isinstance(self.events[0], Setup):
            raise Altered("bad-entry", "The receipt does not begin with its setup.")
        self.arguments = self.events[0].arguments
        """To be run, and never shown: a receipt of 0.1.0 may have secrets in them."""
        if sum(map(len, self.arguments)) + len(self.arguments) > limits.RECEIPT_ARGUMENT_CHARS:
            raise WitnessError("too-large", "The receipt's arguments are too long for any command.")
        self.setup = self.events[0] = msgspec.structs.replace(
            self.events[0], arguments=split(self.arguments)[0]
        )
        self.root = base64.b64decode(chain.head().root).hex()
        self.simulated = log.simulated
        self.steps: dict[int, Step] = {step.number: step for step in self.each(Step)}
        self.end: End | None = next(self.each(End), None)
        self.outputs: Outputs | None = next(self.each(Outputs), None)
        self.last_step = self.end.steps if self.end else max(self.steps, default=0)
        self.reads: list[Reads] = [*self.each(Reads)]
        """By rank."""
        if fault := next(self._faults(), None):
            raise Altered("bad-entry", f"The receipt {fault}, so no run wrote it as it stands.")

    def _faults(self) -> Iterator[str]:
        """Whatever would let its signer show one thing to one reader, and another to the next."""
        run = [event for event in self.events[1:] if not isinstance(event, Finding)]
        if any(isinstance(event, Setup) for event in run):
            yield "has two setups"
        if sum(isinstance(event, Outputs) for event in run) > 1:
            yield "has two lists of outputs"
        if self.end and run[-1] is not self.end:
            yield "goes on after its end"
        numbers = [0, *(step.number for step in self.each(Step))]
        for before, number in itertools.pairwise([*numbers, self.last_step + 1]):
            if number <= before:
                yield f"has step {before} out of its place"
            if _next_hashed(before) < number:
                yield f"lacks step {_next_hashed(before)}"
        saved = [0, *(each.step for each in self.each(Saved))]
        if any(before >= step for before, step in itertools.pairwise(saved)):
            yield "has its saved states out of order"
        by_calls = [each.by_calls for each in self.each(Saved)]
        if by_calls != sorted(by_calls, reverse=True):
            yield "has its saved states out of order"
        notes_files = self.outputs and self.outputs.produced is not None  # The two came in together.
        needs_reads = self.reads or notes_files or (self.end and self.end.whole and not self.last_step)
        if needs_reads and self.end and len(self.reads) != (self.setup.ranks or 1):
            yield "does not say, for each rank once, what the script read"
        if any(len(each.marks) != MARK_BYTES * len(each.calls) for each in self.reads) or any(
            len(each.calls) != each.count // each.stride or len(each.calls) > limits.RECEIPT_MARKS
            for each in self.reads
        ):
            yield "miscounts what the script read"
        files = list(self.each(File))
        beside = [file.name for file in files if file.beside_script]
        if len(files) > limits.RECEIPT_FILES + 2 * limits.RECEIPT_OTHER_FILES or len({*beside}) < len(beside):
            yield "names a file twice, or too many files"
        if self.outputs and (
            len(self.outputs.made) > limits.RECEIPT_OTHER_FILES
            or len(self.outputs.rewritten) > len(files)
            or len(self.outputs.produced or ()) > limits.RECEIPT_OUTPUTS
        ):
            yield "has too many outputs"
        calls = [each for kernels in self.each(Kernels) for each in kernels.calls.values()]
        if sum(map(len, calls)) > limits.RECEIPT_SIGNATURES * SIGNATURE_BYTES:
            yield "has too many kernels"
        if self.end and self.end.state and not is_tied(self.end, self.steps.get(self.last_step), self.names):
            yield "ends with other weights than those of its last step"

    @property
    def names(self) -> tuple[str, ...]:
        """Of the state at the last step."""
        last = [*self.each(Names)][-1:]
        return last[0].tensors if last else ()

    @property
    def trains(self) -> bool:
        """If not, what it read and wrote is all that the run has to show."""
        return self.last_step > 0

    @property
    def span(self) -> int:
        """The run's length, as `Saved.step` counts."""
        lead = max((each.step for each in self.each(Saved) if each.by_calls), default=0)
        # A last segment follows the last call, since that is where a score is worked out.
        return lead + self.last_step if self.trains else max(lead, self.end.calls if self.end else 0) + 1

    @property
    def orders(self) -> dict[str, str]:
        """As the run found or took them, for the calls whose order a closed library chooses."""
        return {call: order for kernels in self.each(Kernels) for call, order in kernels.orders.items()}

    def kernels(self, kind: str) -> tuple[str, ...]:
        """`kind` is one of the lists in `Kernels`."""
        return tuple(dict.fromkeys(name for each in self.each(Kernels) for name in getattr(each, kind)))

    @property
    def is_old(self) -> bool:
        """Whether it lacks, as those of 0.1.0 do, the inputs that have no name and the run's surroundings."""
        return not all(each.fed for each in self.each(Step | End))

    def each(self, shape: Any) -> Iterator[Any]:
        return (event for event in self.events if isinstance(event, shape))


def is_tied(end: End, step: Step | None, names: Sequence[str]) -> bool:
    """Whether `end.state` shows its final weights to be those that this step's root stands for."""
    if not step or hashlib.sha256(end.state).hexdigest() != step.root:
        return False
    found = [end.state[at : at + DIGEST_BYTES].hex() for at in range(0, len(end.state), DIGEST_BYTES)]
    state, earlier = dict(zip(names, found, strict=False)), set[str]()
    for number, model in enumerate(end.models):
        for weight in model:
            held = state.get(f"model {number + 1}: " * (number > 0) + "".join(weight.names[:1]))
            # A weight that two models share is in the state once.
            if held != weight.digest and (held or weight.digest not in earlier):
                return False
        earlier |= {weight.digest for weight in model}
    return len(state) == len(found) == len(names)


def read_receipt(path: str | PathLike[str]) -> Receipt:
    with open_record(path) as log:
        return Receipt(log)


class ReceiptResult(Result, frozen=True, kw_only=True):
    root: str
    """What to publish: it fixes every entry of the receipt."""
    origin: str
    script: str
    arguments: tuple[str, ...]
    profile: str
    steps: int
    against: str | None
    stock_share: float | None
    """Of the multiply-adds in products and attention. None for a prediction, which runs on no card."""
    stock: Stock | None = None
    confirmed: tuple[str, ...] = ()
    """Operators with calls to which the card gave the CPU's bits."""
    unconfirmed: tuple[str, ...] = ()
    unfollowed: tuple[str, ...] = ()
    unrepeatable: tuple[str, ...] = ()
    ranks: int = 1
    reads: int = 0
    """The values read from the device after the last step."""
    outputs: tuple[str, ...] = ()
    """The files that the run wrote."""


def shown(script: str, arguments: Sequence[str]) -> str:
    """Arguments are as much a part of a run as its script, and their author chose them."""
    return printable(shlex.join([script, *arguments]), limits.COMMAND_CHARS)


def stopped(step: int, asked: bool = True) -> Finding:
    """Whoever stops a run chooses how little of it is shown, so the reader must have `asked` for it."""
    message = f"The receipt's run was stopped at step {step}, before its script had ended."
    if asked:
        return Finding("stopped", message)
    return Finding("stopped", f"{message} If that part is enough, give --steps {step}.", Verdict.INCONCLUSIVE)


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(printable, names[:3])) + f" and {len(names) - 3} more" * (len(names) > 3)


_KERNEL_NOTES = {
    "unfollowed": "A CPU cannot follow {}; `replay --gpu` on a like card can redo the run.",
    "unconfirmed": "Some calls of {} were not held to the CPU's model.",
    "unrepeatable": "The card may not repeat its own bits in {}, so even `replay --gpu` may differ.",
}


def decide(log: Log, policy: Policy) -> ReceiptResult:
    receipt = Receipt(log)
    # A signer's word can lower the verdict on its own run, and never raise it.
    findings = [
        Finding(printable(each.code), f"By the run's own account: {printable(each.message)}", each.verdict)
        for each in receipt.each(Finding)
    ]
    if receipt.end is None:
        message = f"The run broke off after step {receipt.last_step}."
        findings.append(Finding("broke-off", message, Verdict.INCONCLUSIVE))
    elif not receipt.end.whole:
        findings.append(stopped(receipt.last_step))
    kernels: dict[str, Any] = {kind: receipt.kernels(kind) for kind in _KERNEL_NOTES}
    findings += (Finding(k, _KERNEL_NOTES[k].format(listed(names))) for k, names in kernels.items() if names)
    called = sorted({name for each in receipt.each(Kernels) for name in each.calls})
    message = "Alone, a receipt is its signer's word. To redo its run, use `gpuwitness replay`."
    findings.append(Finding("not-replayed", message))
    if (ranks := receipt.setup.ranks or 1) > 1:
        findings.append(Finding("rank-order", f"Sums across the {ranks} ranks were added in rank order."))
    produced = receipt.outputs.produced if receipt.outputs else None
    work, setup = receipt.end.multiply_adds if receipt.end else {}, receipt.setup
    on_card = setup.origin == "recorded" and any(work.values())
    return ReceiptResult(
        verdict=verdict_of(findings),
        simulated=log.simulated,
        findings=tuple(findings),
        root=receipt.root,
        origin=setup.origin,
        script=setup.script,
        arguments=setup.arguments,
        profile=setup.profile,
        steps=receipt.last_step,
        against=setup.against,
        stock_share=work.get("stock", 0) / sum(work.values()) if on_card else None,
        stock=setup.stock,
        confirmed=tuple(called) if setup.origin == "recorded" else (),
        ranks=ranks,
        reads=sum(each.count for each in receipt.reads),
        outputs=tuple(each.name for each in produced or () if each.name),
        **kernels,
    )


RECEIPT = Kind("receipt", dict.fromkeys(EVENTS, Label.REPORTED), {}, decide)
