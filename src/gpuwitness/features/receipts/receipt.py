"""What a receipt holds, and what it comes to when read alone."""

import base64
import itertools
import shlex
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Annotated, Any, Literal

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.policy import Policy
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Label, Result, Verdict, verdict_of
from gpuwitness.evidence.checkpoint import Chain
from gpuwitness.evidence.entries import Altered, Hash
from gpuwitness.evidence.kinds import Kind, Log
from gpuwitness.evidence.record import open_record

ARITHMETIC = 2
"""Goes up with any change to the bits of an operator, to the state's naming, or to its hashing."""
TORCH_VERSIONS = ("2.11", "2.13")
"""Tested to give the same receipts, and so counted as one."""
PROFILES = ("ampere", "ada", "hopper", "blackwell")

Count = Annotated[int, msgspec.Meta(ge=0)]


def minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _next_hashed(step: int) -> int:
    """Each of the first thousand, then ninety to each power of ten, so that a receipt stays small."""
    gap: int = 1 if step < 1000 else 10 ** (len(str(step)) - 2)
    return (step // gap + 1) * gap


def is_hashed(step: int) -> bool:
    """Whether a receipt must hold this step's root. It also holds that of a step at which it was stopped."""
    return _next_hashed(step - 1) == step


class Setup(msgspec.Struct, frozen=True):
    origin: Literal["predicted", "recorded"]
    arithmetic: int
    profile: str
    machine: str
    script: str
    script_sha256: Hash
    arguments: tuple[str, ...]
    against: Hash | None = None
    """The root of the receipt that this run was held to as it went."""


class File(msgspec.Struct, frozen=True):
    """A local module or a data file that the script read."""

    name: str
    sha256: Hash
    beside_script: bool
    """If so, the name is a path from the script's folder."""


class Library(msgspec.Struct, frozen=True):
    name: str
    version: str


class Names(msgspec.Struct, frozen=True):
    """The tensors of the state, in order, from the next step on."""

    tensors: tuple[str, ...]


class Trace(msgspec.Struct, frozen=True):
    """The device's operators up to the end of the first step, and a tag of what each wrote."""

    names: tuple[str, ...]
    calls: tuple[Count, ...]
    tags: bytes


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """The state after this many steps of any optimizer."""

    number: Count
    root: Hash
    locator: bytes
    tags: bytes = b""


class Saved(msgspec.Struct, frozen=True):
    """All that the device held after this step is kept in files, whose manifest has this hash."""

    step: Count
    sha256: Hash


class Weight(msgspec.Struct, frozen=True):
    names: tuple[str, ...]
    """More than one if tied."""
    digest: Hash


class End(msgspec.Struct, frozen=True):
    steps: Count
    whole: bool
    """False if --steps or a departure stopped the script."""
    models: tuple[tuple[Weight, ...], ...]
    multiply_adds: dict[str, Count]
    """Of products on `stock` and on `pinned` kernels, and of `attention`, which is pinned."""
    operators: dict[str, str]
    """Each operator of the device: `exact`, `pinned`, or `recovered` where a stock kernel could be used."""


Event = Setup | File | Library | Names | Trace | Step | Saved | End | Finding
EVENTS: dict[str, Any] = {
    "setup": Setup,
    "file": File,
    "library": Library,
    "names": Names,
    "trace": Trace,
    "step": Step,
    "saved": Saved,
    "end": End,
    "departure": Finding,
}
NAME_OF = {shape: name for name, shape in EVENTS.items()}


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
        self.setup = self.events[0]
        self.root = base64.b64decode(chain.head().root).hex()
        self.simulated = log.simulated
        self.steps: dict[int, Step] = {step.number: step for step in self.each(Step)}
        self.end: End | None = next(self.each(End), None)
        self.last_step = self.end.steps if self.end else max(self.steps, default=0)
        if fault := next(self._faults(), None):
            raise Altered("bad-entry", f"The receipt {fault}, so no run wrote it as it stands.")

    def _faults(self) -> Iterator[str]:
        """Whatever would let its signer show one thing to one reader, and another to the next."""
        run = [event for event in self.events[1:] if not isinstance(event, Finding)]
        if any(isinstance(event, Setup) for event in run):
            yield "has two setups"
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
        files = list(self.each(File))
        beside = [file.name for file in files if file.beside_script]
        if len(files) > limits.RECEIPT_FILES or len({*beside}) < len(beside):
            yield "names a file twice, or too many files"

    def each(self, shape: Any) -> Iterator[Any]:
        return (event for event in self.events if isinstance(event, shape))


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


def shown(script: str, arguments: Sequence[str]) -> str:
    """Arguments are as much a part of a run as its script, and their author chose them."""
    return printable(shlex.join([script, *arguments]), limits.COMMAND_CHARS)


def stopped(step: int) -> Finding:
    return Finding("stopped", f"The receipt's run was stopped at step {step}, before its script had ended.")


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
    message = "Alone, a receipt is its signer's word; `gpuwitness replay` or `compare` tests it."
    findings.append(Finding("not-replayed", message))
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
    )


RECEIPT = Kind("receipt", dict.fromkeys(EVENTS, Label.REPORTED), {}, decide)
