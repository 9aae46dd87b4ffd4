"""Holds one run, live or read from a file, to the receipt of another, an event at a time."""

import collections
import itertools
from collections.abc import Sequence

from gpuwitness.arithmetic.designs import MEASURED
from gpuwitness.core import limits
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Result, Verdict, verdict_of
from gpuwitness.evidence.kinds import Log
from gpuwitness.features.receipts.receipt import (
    TORCH_VERSIONS,
    End,
    Event,
    File,
    Library,
    Names,
    Receipt,
    Setup,
    Step,
    Trace,
    minor_version,
    stopped,
)
from gpuwitness.runtime import digests

# They carry numbers to and fro, and choose no operator. If one did change the data, a step would show it.
_CARRIERS = ("numpy", "safetensors", "tqdm")


class Comparison(Result, frozen=True, kw_only=True):
    root: str
    """Of the receipt that was replayed, or of the first of two."""
    agreed_steps: int
    """The last step known to agree."""
    first_difference: int | None
    tensors: tuple[str, ...]
    """Those known to differ at that step."""
    operator: str | None


def _each_tag(tags: bytes) -> list[bytes]:
    return [tags[at : at + digests.TAG_BYTES] for at in range(0, len(tags), digests.TAG_BYTES)]


def _calls(trace: Trace) -> list[tuple[str, bytes]]:
    names = dict(enumerate(trace.names))
    return [
        (names.get(call, "?"), tag) for call, tag in zip(trace.calls, _each_tag(trace.tags), strict=False)
    ]


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(printable, names[:3])) + f" and {len(names) - 3} more" * (len(names) > 3)


def _release(library: Library) -> object:
    tested = library.name == "torch" and minor_version(library.version) in TORCH_VERSIONS
    return tested or library.version


class Judge:
    def __init__(self, reference: Receipt) -> None:
        self.reference = reference
        self.findings: list[Finding] = []
        self.agreed_steps = 0
        self._difference: int | None = None
        self._tensors: Sequence[str] = ()
        self._operator: str | None = None
        self._names: Sequence[str] = ()
        self._trace: Trace | None = None
        self._ended = self._to_the_end = False
        self._libraries = {library.name: library for library in reference.each(Library)}
        self._files: dict[tuple[str, bool], set[str]] = collections.defaultdict(set)
        for file in reference.each(File):
            self._files[file.name, file.beside_script].add(file.sha256)
        self._read: list[File] = []
        # Against a profile known only from published work, the error may be ours.
        self._blame = Verdict.FAIL if reference.setup.profile in MEASURED else Verdict.INCONCLUSIVE

    def see(self, event: Event) -> Finding | None:
        """Returns a finding if the run has no reason to go on."""
        before = len(self.findings)
        match event:
            case Setup():
                self._see_setup(event)
            case Library():
                self._see_library(event)
            case File():
                self._see_file(event)
            case Names():
                self._names = event.tensors
            case Trace():
                self._trace = event
            case Step() if self._difference is None:
                self._see_step(event)
            case End():
                self._ended = True
                if self._difference is None:
                    self._see_end(event)
        return next((each for each in self.findings[before:] if each.verdict is not Verdict.PASS), None)

    def _add(self, code: str, message: str, verdict: Verdict = Verdict.FAIL) -> None:
        self.findings.append(Finding(code, message, verdict))

    def _unlike(self, code: str, message: str) -> None:
        """Two runs that were not set up alike can differ with nobody at fault."""
        self._add(code, message, Verdict.ERROR)
        self._blame = Verdict.INCONCLUSIVE

    def _see_setup(self, ours: Setup) -> None:
        theirs = self.reference.setup
        if ours.arithmetic != theirs.arithmetic:
            versions = (
                f"version {theirs.arithmetic} of gpuwitness's operators, and this run {ours.arithmetic}"
            )
            self._unlike("other-version", f"The receipt has {versions}; install the release that made it.")
        if ours.profile != theirs.profile:
            profiles = f"{printable(theirs.profile)} arithmetic, and this run has {printable(ours.profile)}"
            self._unlike("other-profile", f"The receipt is for {profiles}.")
        if ours.script_sha256 != theirs.script_sha256:
            self._add("changed-file", f"The script {printable(ours.script)} is not the one in the receipt.")
        if ours.arguments != theirs.arguments:
            both = (printable(" ".join(each.arguments)) for each in (theirs, ours))
            message = "The receipt's arguments are '{}', and this run's '{}'.".format(*both)
            self._add("other-arguments", message, Verdict.PASS)

    def _see_library(self, ours: Library) -> None:
        theirs = self._libraries.pop(ours.name, ours)
        if ours.name not in _CARRIERS and _release(theirs) != _release(ours):
            name, wanted, found = map(printable, (ours.name, theirs.version, ours.version))
            self._unlike("other-version", f"The receipt has {name} {wanted}, and this run {found}.")

    def _hashes_for(self, file: File) -> set[str]:
        """Several, where folders away from the script hold files of one name."""
        places = (file.beside_script, not file.beside_script)
        return next(filter(None, (self._files.get((file.name, beside)) for beside in places)), set())

    def _see_file(self, ours: File) -> None:
        self._read.append(ours)
        if (known := self._hashes_for(ours)) and ours.sha256 not in known:
            self._add("changed-file", f"The file {printable(ours.name)} is not the one in the receipt.")

    def file_notes(self) -> list[Finding]:
        """Where the receipt's list of files is not this run's. A cache or a leftover can do that honestly."""
        notes, theirs = [], list(self.reference.each(File))
        unnamed = [file.name for file in self._read if not self._hashes_for(file)]
        read = {file.sha256 for file in self._read}
        unread = [file.name for file in theirs if file.sha256 not in read]
        if unnamed and len(theirs) < limits.RECEIPT_FILES:
            message = f"This run read {listed(unnamed)}, which the receipt does not name."
            notes.append(Finding("unnamed-file", message))
        if unread and self._to_the_end and verdict_of(self.findings) is Verdict.PASS:
            message = f"The receipt names {listed(unread)}, which this run did not read."
            notes.append(Finding("unread-file", message))
        return notes

    def _see_step(self, ours: Step) -> None:
        theirs, end = self.reference.steps.get(ours.number), self.reference.end
        if end and end.whole and ours.number > end.steps:
            self._differ(end.steps + 1, f"The receipt's run ends at step {end.steps}, and this one goes on.")
        elif theirs and theirs.root == ours.root:
            self.agreed_steps = ours.number
        elif theirs:
            self._tensors = self._differing(ours, theirs)
            where = f"in {listed(self._tensors)}" if self._tensors else "in more than one tensor"
            since = f" They agree at step {self.agreed_steps}." * (self.agreed_steps > 0)
            self._differ(ours.number, f"The runs differ at step {ours.number}, {where}.{since}")
            if ours.number == 1:
                self._name_operator()

    def _differing(self, ours: Step, theirs: Step) -> list[str]:
        if ours.tags and len(ours.tags) == len(theirs.tags):
            tags = zip(self._names, _each_tag(ours.tags), _each_tag(theirs.tags), strict=False)
            return [name for name, mine, other in tags if mine != other]
        number = digests.locate(ours.locator, theirs.locator)
        return [] if number is None else list(self._names[number : number + 1])

    def _name_operator(self) -> None:
        theirs = next(self.reference.each(Trace), None)
        if theirs is None or self._trace is None:
            return
        for number, (mine, other) in enumerate(zip(_calls(self._trace), _calls(theirs), strict=False), 1):
            if mine != other:
                self._operator = mine[0]
                fault = (
                    "gives other bits" if mine[0] == other[0] else f"stands where the receipt has {other[0]}"
                )
                self._add(
                    "operator-differs", printable(f"Operator {number}, {mine[0]}, {fault}."), Verdict.PASS
                )
                return

    def _see_end(self, ours: End) -> None:
        theirs, last = self.reference.end, self.reference.last_step
        if ours.whole and ours.steps < last:
            self._differ(ours.steps + 1, f"This run ends at step {ours.steps}, and the receipt's goes on.")
        elif theirs and theirs.whole and ours.steps > last:  # The steps beyond may not be hashed ones.
            self._differ(last + 1, f"The receipt's run ends at step {last}, and this one goes on.")
        elif theirs is None:
            self._add("broke-off", f"The receipt's run broke off after step {last}.", Verdict.INCONCLUSIVE)
        elif (ours.steps, ours.whole) != (theirs.steps, theirs.whole):
            message = f"Only steps up to {self.agreed_steps} were compared, and not the final weights."
            self._add("partial", message, Verdict.PASS)
        elif ours.models != theirs.models:
            weights = [{*itertools.chain(*end.models)} for end in (ours, theirs)]
            self._tensors = sorted({name for weight in weights[0] ^ weights[1] for name in weight.names})
            self._differ(ours.steps, f"The final weights differ, in {listed(self._tensors)}.")
        else:
            self.agreed_steps, self._to_the_end = ours.steps, True

    def _differ(self, step: int, message: str) -> None:
        self._difference = step
        self._add("step-differs", message, self._blame)

    def result(self, simulated: bool = False) -> Comparison:
        findings = [*self.findings, *self.file_notes()]
        if self._to_the_end and self.reference.end and not self.reference.end.whole:
            findings.append(stopped(self.agreed_steps))
        if verdict_of(findings) is Verdict.PASS and not (self._ended and self.agreed_steps):
            message = f"The runs can be compared only up to step {self.agreed_steps}."
            findings.append(Finding("broke-off", message, Verdict.INCONCLUSIVE))
        return Comparison(
            verdict=verdict_of(findings),
            simulated=simulated or self.reference.simulated,
            findings=tuple(findings),
            root=self.reference.root,
            agreed_steps=self.agreed_steps,
            first_difference=self._difference,
            tensors=tuple(self._tensors),
            operator=self._operator,
        )


def compare_receipts(first: Log, second: Log) -> Comparison:
    judge, run = Judge(Receipt(first)), Receipt(second)
    for event in run.events:
        judge.see(event)
    # Both runs are done, so what would have stopped one early only explains how they compare.
    judge.findings = [Finding(f.code, f.message) if f.verdict is Verdict.ERROR else f for f in judge.findings]
    origin = run.setup.origin
    if run.setup.against == judge.reference.root:
        judge.findings.append(
            Finding("bound", "The second run names the first's root, so it was made after it.")
        )
    if origin == judge.reference.setup.origin:
        judge.findings.append(Finding("same-origin", f"Both receipts were {origin}."))
    return judge.result(run.simulated)
