"""Holds one run, live or read from a file, to the receipt of another, an event at a time."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuwitness.arithmetic.designs import MEASURED
from gpuwitness.core.text import counted, printable
from gpuwitness.core.verdict import Finding, Result, Verdict, verdict_of
from gpuwitness.features.receipts.arguments import hidden_in, may_be_alike
from gpuwitness.features.receipts.events import (
    FORMS_BYTES,
    End,
    Event,
    File,
    Library,
    Names,
    Outputs,
    Reads,
    Setup,
    Step,
    Trace,
    Variable,
)
from gpuwitness.features.receipts.judge_inputs import Files, Surroundings, doubt
from gpuwitness.features.receipts.judge_kernels import StockKernels
from gpuwitness.features.receipts.judge_outputs import Parting, parting_of, unmatched
from gpuwitness.features.receipts.receipt import Receipt, listed, stopped
from gpuwitness.runtime import digests
from gpuwitness.runtime.stock.notes import Kernels

_UNNAMED = (
    "the runs differ in inputs that have no name: in what the script sent to the device, in its seed or "
    "learning rate, or in a file past those that a receipt lists"
)


class Comparison(Result, frozen=True, kw_only=True):
    root: str
    """Of the receipt that was replayed, or of the first of two."""
    agreed_steps: int
    """The last step known to agree."""
    first_difference: int | None
    tensors: tuple[str, ...]
    """Those known to differ at that step."""
    operator: str | None
    agreed_reads: int = 0
    """Of the values that the script read from the device after its last step, if all agree."""
    differing_read: int | None = None
    differing_call: int | None = None
    """Of a model, in a run with no optimizer."""
    unconfirmed_outputs: tuple[str, ...] = ()
    """The receipt's files that this run did not write alike."""


def _each_tag(tags: bytes) -> list[bytes]:
    return [tags[at : at + digests.TAG_BYTES] for at in range(0, len(tags), digests.TAG_BYTES)]


def _calls(trace: Trace) -> list[tuple[str, bytes]]:
    names = dict(enumerate(trace.names))
    return [
        (names.get(call, "?"), tag) for call, tag in zip(trace.calls, _each_tag(trace.tags), strict=False)
    ]


def _layout(end: End) -> list[list[tuple[str, ...]]]:
    return [[weight.names for weight in model] for model in end.models]


class Judge:
    """`steps` is the part of the run that the reader asked for, if any.

    `believed` if the reader signed the receipt or trusts who did, and so chose where it stops.
    `own_inputs` is as for `Files`. With `some_files`, the reader has named the files that matter, and holds
    those to this run.
    """

    def __init__(
        self,
        reference: Receipt,
        steps: int | None = None,
        *,
        believed: bool = False,
        own_inputs: bool = False,
        some_files: bool = False,
    ) -> None:
        self._some_files, self._reads, self._agreed_reads = some_files, list[Reads](), 0
        self._parting: Parting | None = None
        self._logged_otherwise: Finding | None = None
        self._unmatched: list[str] = []
        self.reference, self._asked, self._believed = reference, steps, believed
        self.findings: list[Finding] = []
        self.agreed_steps = 0
        self.files, self._surroundings = Files(reference, own_inputs), Surroundings(reference)
        self._kernels = StockKernels(reference)
        self.end: End | None = None
        """This run's."""
        self.to_the_end = False
        """Whether both runs ended at one step and in one way."""
        self._step = 0
        self._difference: int | None = None
        self._tensors: Sequence[str] = ()
        self._operator: str | None = None
        self._names: Sequence[str] = ()
        self._trace: Trace | None = None
        self._unnamed: Finding | None = None
        self.is_old = reference.is_old
        self._other_arguments = False
        # Against a profile known only from published work, the error may be ours.
        self._alike = reference.setup.profile in MEASURED
        whole = reference.end is not None and reference.end.whole
        part = min(steps or reference.last_step, reference.last_step)
        self._part = None if whole and part == reference.last_step else max(part, 1)
        """The step after which nothing is compared."""

    def see(self, event: Event) -> Finding | None:
        """Returns a finding if the run has no reason to go on."""
        before = len(self.findings)
        past = self._part is not None and self._step >= self._part
        match event:
            case Setup():
                self._see_setup(event)
            case Outputs():
                self.files.outputs = event
            case Reads():
                self._reads.append(event)
            case End():
                self.end = event
                if self._difference is None:
                    self._see_end(event)
            case _ if past:
                pass
            case Library() | Variable() if self._difference is None:
                self._surroundings.see(event)
            case Kernels() if self._difference is None:
                self._kernels.see(event)
            case File():
                late = self._step >= self.reference.last_step > 0
                self.findings += filter(None, [self.files.see(event, late)])
            case Names():
                self._names = event.tensors
            case Trace():
                self._trace = event
            case Step():
                self._step = event.number
                if self._difference is None and event.number <= (self._part or event.number):
                    self._see_step(event)
        return next((each for each in self.findings[before:] if each.verdict is not Verdict.PASS), None)

    def _add(self, code: str, message: str, verdict: Verdict = Verdict.FAIL) -> None:
        self.findings.append(Finding(code, message, verdict))

    def _unlike(self, code: str, message: str) -> None:
        """Two runs that were not set up alike can differ with nobody at fault."""
        self._add(code, message, Verdict.ERROR)
        self._alike = False

    def _see_setup(self, ours: Setup) -> None:
        theirs, self._kernels.setup = self.reference.setup, ours
        if (ours.stock is None) != (theirs.stock is None):
            kinds = ("stock", "pinned", "give") if theirs.stock else ("pinned", "stock", "leave out")
            self._unlike(
                "other-kernels",
                "The receipt is of {} kernels, and this run of {}; {} --stock.".format(*kinds),
            )
        if ours.arithmetic != theirs.arithmetic:
            versions = (
                f"version {theirs.arithmetic} of gpuwitness's operators, and this run {ours.arithmetic}"
            )
            self._unlike("other-version", f"The receipt has {versions}; install the release that made it.")
        if ours.profile != theirs.profile:
            profiles = f"{printable(theirs.profile)} arithmetic, and this run has {printable(ours.profile)}"
            self._unlike("other-profile", f"The receipt is for {profiles}.")
        if (ours.ranks or 1) != (theirs.ranks or 1):
            self._unlike(
                "other-ranks",
                f"The receipt has {counted(theirs.ranks or 1, 'rank')}, and this run {ours.ranks or 1}.",
            )
        if ours.script_sha256 != theirs.script_sha256:
            self._add("changed-file", f"The script {printable(ours.script)} is not the one in the receipt.")
        if not may_be_alike(ours.arguments, theirs.arguments):
            both = (printable(" ".join(each.arguments)) for each in (theirs, ours))
            message = "The receipt's arguments are '{}', and this run's '{}'.".format(*both)
            self._other_arguments = True
            self._add("other-arguments", message, Verdict.PASS)

    def _see_fed(self, ours: bytes, theirs: bytes, when: str) -> None:
        if ours and theirs and ours != theirs and self._unnamed is None:
            self._unnamed = doubt("other-inputs", f"By {when}, {_UNNAMED}.")

    def _see_step(self, ours: Step) -> None:
        theirs, end = self.reference.steps.get(ours.number), self.reference.end
        self._see_fed(ours.fed, theirs.fed if theirs else b"", f"step {ours.number}")
        if end and end.whole and ours.number > end.steps:
            self._outlasts(end.steps, "The receipt's run", "this one")
        elif theirs and theirs.root == ours.root:
            self.agreed_steps = ours.number
            self._see_logged(ours, theirs)
        elif theirs:
            self._tensors = self._differing(ours, theirs)
            where = f"in {listed(self._tensors)}" if self._tensors else "in more than one tensor"
            since = f" They agree at step {self.agreed_steps}." * (self.agreed_steps > 0)
            self._differ(ours.number, f"The runs differ at step {ours.number}, {where}.{since}")
            if ours.number == 1:
                self._name_operator()

    def _see_logged(self, ours: Step, theirs: Step) -> None:
        """The weights agree, so what was read on the way steered nothing. It accuses nobody."""
        if not (ours.read and theirs.read) or ours.read == theirs.read:
            return
        odd = ours.read[:FORMS_BYTES] == theirs.read[:FORMS_BYTES] and not self._surroundings.has_clock
        message = f"Before step {ours.number} the runs read other values from the device; the weights agree."
        if self._logged_otherwise is None or (odd and self._logged_otherwise.verdict is Verdict.PASS):
            self._logged_otherwise = (doubt if odd else Finding)("other-reads", message)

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
        if theirs and self._asked and self._asked < min(ours.steps, last):
            self._see_part(True)
        elif ours.whole and ours.steps < last:
            self._outlasts(ours.steps, "This run", "the receipt's")
        elif theirs and theirs.whole and ours.steps > last:  # The steps beyond may not be hashed ones.
            self._outlasts(last, "The receipt's run", "this one")
        elif theirs is None:
            self._add("broke-off", f"The receipt's run broke off after step {last}.", Verdict.INCONCLUSIVE)
        elif (ours.steps, ours.whole) == (theirs.steps, theirs.whole):
            self._see_like_end(ours, theirs)
        elif verdict_of(self.findings) is Verdict.PASS:  # Otherwise that is why this run was stopped.
            self._see_part(self._asked == min(ours.steps, last))
            if last <= ours.steps and not self._confirms_weights(ours, theirs):
                message = f"The receipt's final weights could not be held to its step {last}; replay it."
                self._add("untied-weights", message, Verdict.INCONCLUSIVE)

    def _see_part(self, asked: bool) -> None:
        message = f"Only steps up to {self.agreed_steps} were compared, and not the rest of the run."
        if asked:
            self._add("partial", message, Verdict.PASS)
        else:
            advice = f"If that part is enough, give `compare` --steps {self.agreed_steps}."
            self._add("partial", f"{message} {advice}", Verdict.INCONCLUSIVE)

    def _confirms_weights(self, ours: End, theirs: End) -> bool:
        """Of a receipt that ends within the part that was compared."""
        if ours.steps == theirs.steps:
            return ours.models == theirs.models
        # The root stands for the digests in their order, and not for their names.
        named_alike = (
            tuple(self._names) == self.reference.names
            and _layout(theirs) == _layout(ours)[: len(theirs.models)]
        )
        tied = bool(theirs.state) and self.agreed_steps == theirs.steps and named_alike
        return tied or self._believed

    def _see_like_end(self, ours: End, theirs: End) -> None:
        self._see_fed(ours.fed, theirs.fed, "the end")
        self.to_the_end = True
        if ours.models != theirs.models:
            weights = [{*itertools.chain(*end.models)} for end in (ours, theirs)]
            self._tensors = sorted({name for weight in weights[0] ^ weights[1] for name in weight.names})
            self._differ(ours.steps, f"The final weights differ, in {listed(self._tensors)}.")
            return
        if ours.other_ranks != theirs.other_ranks:
            self._differ(ours.steps, "The final weights differ, in another rank than the first.")
            return
        self.agreed_steps = ours.steps
        self._see_reads(ours.steps)
        if self._difference is None:
            self._see_saved_weights(ours.steps)
        if self._difference is None:
            self._see_files()
        if not theirs.whole:
            asked = self._asked == theirs.steps or (self._believed and self._asked is None)
            self.findings.append(stopped(theirs.steps, asked))

    def _see_reads(self, step: int) -> None:
        pairs = [*zip(self._reads, self.reference.reads, strict=False)]
        stock = self.reference.setup.stock is not None
        partings = [(rank, found) for rank, pair in enumerate(pairs) if (found := parting_of(*pair, stock))]
        if not partings:
            self._agreed_reads = sum(ours.count for ours, _ in pairs)
            return
        rank, self._parting = max(partings, key=lambda each: each[1].same_forms)
        who = f"Rank {rank}'s runs" if len(pairs) > 1 else "The runs"
        message = f"{who} differ{f' after step {step},' * (step > 0)} in {self._parting.where}."
        if self._parting.same_forms or self._other_arguments:
            self._difference = step
            self.findings += self.blamed("read-differs", message)
            if not step and (self._parting.call or 1) == 1:
                self._name_operator()
        else:  # A script may log by the clock, and a library may read otherwise from a real card.
            message += " They do not ask for the same."
            if self.reference.trains and self._surroundings.has_clock:
                self._add("other-reads", message, Verdict.PASS)
            else:
                self.findings += [doubt("other-reads", message), *self._doubts()]

    def _see_files(self) -> None:
        """A file that differs accuses nobody. Where that is a log, training stands on its weights."""
        found = unmatched(self.files.outputs, self.reference.outputs, self.files.hashes_read)
        self._unmatched = [name for name, _ in found]
        open_names = [name for name, is_log in found if not (self.reference.trains and is_log)]
        if open_names and not self._some_files:
            message = (
                f"The runs do not write the same in {listed(open_names)}, which may hold a time or a path. "
                "To ask about other files alone, give them to `replay --output`."
            )
            self.findings.append(doubt("other-outputs", message))
        elif found:
            message = f"The verdict leaves out {listed(self._unmatched)}, which the runs do not write alike."
            self.findings.append(Finding("unconfirmed-outputs", message))
        if open_names:
            self.findings += (replace(each, verdict=Verdict.PASS) for each in self._doubts())

    @property
    def written(self) -> Outputs | None:
        """By this run. If the question may have differed, so may any file in which the runs do."""
        ours, theirs = self.files.outputs, self.reference.outputs
        if not (ours and ours.produced and any(self._doubts())):
            return ours
        agreed = {file.sha256 for file in (theirs and theirs.produced) or ()}
        files = (file if file.sha256 in agreed else replace(file, varies="words") for file in ours.produced)
        return replace(ours, produced=tuple(files))

    def _see_saved_weights(self, step: int) -> None:
        """Only those of the last step can pass for final weights, so only they are held."""
        sides = self.files.outputs, self.reference.outputs
        noted = [each.weights if each else None for each in sides]
        ours, theirs = ([each for each in side or () if each.step >= step] for side in noted)
        if all(each in ours for each in theirs) or (noted[0] is None and self._believed):
            return
        if len(ours) == len(theirs):
            self._differ(step, "The weights that the script saves at its end differ, or their config does.")
        else:
            message = "The receipt notes a file of weights, saved at its end, that this run does not."
            self._add("other-outputs", message, Verdict.INCONCLUSIVE)

    def _doubts(self) -> Iterator[Finding]:
        yield from self._surroundings.doubts()
        yield from self.files.doubts()
        yield from self._kernels.doubts(None if self.end else self._step)
        # Other arguments are cause enough, and are no accident.
        if self._unnamed and not self._other_arguments:
            yield self._unnamed
        if (hidden := hidden_in(self.reference.setup.arguments)) and not self._other_arguments:
            message = f"The receipt leaves {listed(hidden)} out of the script's arguments"
            yield doubt("other-secret", f"{message}, so the runs may have been given different values.")
        if self.is_old and not self._other_arguments:
            message = "The receipt is of 0.1.0, which neither pinned nor noted a run's surroundings"
            yield doubt("other-environment", f"{message}, such as Python's hash seed.")

    def blamed(self, code: str, message: str) -> list[Finding]:
        """A difference accuses only if the runs were asked the same. Otherwise the rest is named too."""
        doubts = [*self._doubts()]
        return [
            Finding(code, message, Verdict.FAIL if self._alike and not doubts else Verdict.INCONCLUSIVE),
            *doubts,
        ]

    def _differ(self, step: int, message: str) -> None:
        self._difference = step
        self.findings += self.blamed("step-differs", message)

    def _outlasts(self, steps: int, shorter: str, longer: str) -> None:
        """No step is wrong, so nobody is accused."""
        self._difference = steps + 1
        message = f"{shorter} ends at step {steps}, and {longer} goes on. The script may stop by the clock."
        self.findings += [doubt("step-differs", message), *self._doubts()]

    def so_far(self) -> tuple[Finding, ...]:
        differs = self._difference is not None or verdict_of(self.findings) is Verdict.FAIL
        unnamed = [self._unnamed] if self._unnamed and not differs else []
        logged = [self._logged_otherwise] if self._logged_otherwise and not (differs or unnamed) else []
        files = self.files.findings(self.to_the_end, differs)
        return tuple(dict.fromkeys([*self.findings, *files, *unnamed, *logged]))

    @property
    def _shows_outputs(self) -> bool:
        return self.to_the_end and bool(self.end and self.end.whole and self._reads)

    def result(self, simulated: bool = False) -> Comparison:
        findings = [*self.so_far()]
        if verdict_of(findings) is Verdict.PASS and not (
            self.end and (self.agreed_steps or self._shows_outputs)
        ):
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
            agreed_reads=self._agreed_reads,
            differing_read=self._parting and self._parting.read,
            differing_call=self._parting and self._parting.call,
            unconfirmed_outputs=tuple(self._unmatched),
        )
