"""predict, record and replay: one run of a script, written down or held to a receipt."""

import importlib.util
import os
import time
from collections.abc import Callable, Sequence
from contextlib import chdir, suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from gpuwitness import catalog
from gpuwitness.arithmetic.profile_file import load_profile, matching
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.policy import Policy
from gpuwitness.core.progress import Progress, silent
from gpuwitness.core.refusal import Refusal
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Verdict
from gpuwitness.cuda import driver
from gpuwitness.evidence.journal import Journal
from gpuwitness.features.receipts import receipt as receipts
from gpuwitness.features.receipts.cost import cost_of_steps, spoken
from gpuwitness.features.receipts.inputs import script_sha256
from gpuwitness.features.receipts.judge import Comparison, Judge
from gpuwitness.features.receipts.receipt import (
    PROFILES,
    RECEIPT,
    Event,
    File,
    Receipt,
    ReceiptResult,
    Setup,
    read_receipt,
    shown,
)
from gpuwitness.features.receipts.segments.audit import Audit, audit
from gpuwitness.features.receipts.segments.orders import Order
from gpuwitness.features.receipts.segments.resume_folder import ResumeFolder

if TYPE_CHECKING:
    from gpuwitness.features.receipts.segments.stepper import Stepper
    from gpuwitness.runtime.backends.machine import Machine

Place = str | PathLike[str]


def predict(
    script: Place,
    arguments: Sequence[str] = (),
    *,
    card: str,
    out: Place | None = None,
    steps: int | None = None,
    save_every: int | None = None,
    progress: Progress = silent,
) -> ReceiptResult:
    """Writes down, on this CPU, what a script will train on a `card` such as "H100", or on a profile."""
    job = _Job(script, arguments, steps, None, progress)
    machine = _cpu(_profile_of(card))
    if save_every is not None:
        return job.write(machine, "predicted", out, False, save_every)
    from gpuwitness.features.receipts.segments.resume import clear_the_way

    setup = job.setup(machine.profile, machine.name, "predicted")
    with job.resumable(setup, str(out)) as desk:
        if out:
            clear_the_way(desk, Path(out), setup)
        return job.write(machine, "predicted", out, False, None)


def record(
    script: Place,
    arguments: Sequence[str] = (),
    *,
    against: Place | None = None,
    out: Place | None = None,
    steps: int | None = None,
    save_every: int | None = None,
    simulated: bool = False,
    progress: Progress = silent,
) -> ReceiptResult:
    """Runs a script on this machine's first card. With no arguments of its own, it takes those of `against`.

    `simulated` marks the receipt of a run whose driver is a stand-in.
    """
    reference = None if against is None else read_receipt(against)
    job = _Job(
        script, arguments or (reference.setup.arguments if reference else ()), steps, reference, progress
    )
    try:
        device = driver.devices()[0]
        _require_torch()
        from gpuwitness.runtime.backends.cuda import Card

        return job.write(Card(device), "recorded", out, simulated, save_every)
    except Refusal as refusal:
        raise WitnessError(refusal.code, refusal.message) from None


def replay(
    receipt: Place,
    *,
    script: Place,
    steps: int | None = None,
    segments: int | None = None,
    seed: str | None = None,
    states: Place | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    gpu: bool = False,
    progress: Progress = silent,
) -> Comparison | Audit:
    """Redoes a receipt's run, or segments of it. It runs the script, with all that this process may do."""
    _require_counts(segments=segments, jobs=jobs)
    in_segments = bool(segments or jobs or cluster)
    for wrong, message in (
        (in_segments and steps is not None, "--steps is for a replay from the start, not for segments."),
        (jobs and cluster, "Give --jobs or --cluster, not both."),
        (not in_segments and (seed or states), "--seed and --states go with --segments."),
        (seed is not None and not seed.strip(), "--seed is empty; leave it out to have a fresh one."),
    ):
        if wrong:
            raise WitnessError("bad-usage", message)
    reference = read_receipt(receipt)
    if reference.setup.profile not in PROFILES:
        raise WitnessError("other-profile", f"There is no profile '{printable(reference.setup.profile)}'.")
    whole = (
        reference.end is not None and reference.end.whole and (steps is None or steps > reference.last_step)
    )
    last = max(reference.last_step, 1)
    count = last if steps is None else min(steps, last)
    job = _Job(script, reference.setup.arguments, None if whole else count, reference, progress)
    _require_torch()
    from gpuwitness.runtime.backends.choice import replaying_machine

    judge = Judge(reference)
    progress(f"Running the code of {shown(job.script.name, reference.setup.arguments)}", 0, count)
    try:
        if in_segments:
            job.require_files()
            path, folder = (
                str(Path(each).absolute()) for each in (receipt, states or _states_beside(receipt))
            )
            order = Order(path, reference.root, str(job.script), folder, str(Path.cwd()), (), gpu)
            return audit(reference, order, segments, seed, jobs, cluster, progress)
        machine = replaying_machine(reference.setup.profile, gpu)
        if not judge.see(setup := job.setup(machine.profile, machine.name, "predicted")):
            cost = "" if gpu else cost_of_steps(reference, count)
            progress(f"Redoing {count} steps{cost}", 0, count)
            with job.resumable(setup):
                job.run(machine, judge, lambda event: None)
    except Refusal as refusal:
        raise WitnessError(refusal.code, refusal.message) from None
    _raise_errors(judge)
    return judge.result()


def _states_beside(receipt: Place) -> Path:
    return Path(f"{os.fspath(receipt)}.states")


def _require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise WitnessError("bad-usage", f"--{name.replace('_', '-')} is 1 or more, not {count}.")


def _profile_of(card: str) -> str:
    if card.strip().lower() in PROFILES:
        return card.strip().lower()
    if card.lower().endswith(".json") or os.path.isfile(card):  # noqa: PTH113  # It never raises.
        return _profile_like(card)
    try:
        expected = catalog.parse_expect(card)
    except WitnessError as error:
        raise WitnessError("bad-card", error.message.replace("--expect", "--for")) from None
    if (expected.count or 1) > 1:
        raise WitnessError("several-gpus", f"Receipts cover one GPU, not {expected.text}.")
    if (profile := expected.models[0].profile) not in PROFILES:
        raise WitnessError(
            "bad-card", f"Receipts need one of the designs {', '.join(PROFILES)}; {expected.text} is not."
        )
    return profile


def _profile_like(path: str) -> str:
    """The built-in profile that adds as a probed card does, in the formats that training multiplies."""
    probed = load_profile(path)
    used = {name: probed.formats[name] for name in probed.formats.keys() - {"e4m3", "e5m2"}}
    names = [name for name in matching(used) if name in PROFILES]
    if len(used) < 3 or not names:
        raise WitnessError(
            "bad-card",
            f"Receipts need a card that adds bf16, fp16 and tf32 as one of {', '.join(PROFILES)} does; "
            f"the profile {path} does not show that.",
        )
    # `record` names a card's profile by its compute capability.
    due = catalog.profile_for(probed.capability)
    return due if due in names else names[0]


def _require_torch() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "safetensors"))):
        raise WitnessError("no-torch", "Running a script needs torch: `pip install torch safetensors`.")


def _cpu(profile: str) -> "Machine":
    _require_torch()
    from gpuwitness.runtime.backends.cpu import Cpu

    return Cpu(profile)


def _raise_errors(judge: Judge | None) -> None:
    for finding in judge.findings if judge else ():
        if finding.verdict is Verdict.ERROR:
            raise WitnessError(finding.code, finding.message)


class _Job:
    def __init__(
        self,
        script: Place,
        arguments: Sequence[str],
        steps: int | None,
        reference: Receipt | None,
        progress: Progress,
    ) -> None:
        _require_counts(steps=steps)
        if any("\ud800" <= char <= "\udfff" for char in "".join([Path(script).name, *arguments])):
            raise WitnessError("bad-usage", "A receipt holds a script's name and arguments only in UTF-8.")
        self._desk: ResumeFolder | None = None
        self.script, self._arguments = Path(script).resolve(), tuple(arguments)
        self._steps, self._reference, self._progress = steps, reference, progress
        self._total = steps or (reference.last_step if reference else 0)
        self._task, self._last_s = "Training", 0.0
        self._sha256 = script_sha256(self.script)

    def setup(self, profile: str, machine: str, origin: Literal["predicted", "recorded"]) -> Setup:
        against = self._reference.root if self._reference else None
        script = self.script.name, self._sha256, self._arguments
        return Setup(origin, receipts.ARITHMETIC, profile, machine, *script, against)

    def resumable(self, setup: Setup, out: str = "") -> ResumeFolder:
        self._desk = ResumeFolder(setup, str(self.script), str(Path.cwd()), self._steps, out)
        return self._desk

    def write(
        self,
        machine: "Machine",
        origin: Literal["predicted", "recorded"],
        out: Place | None,
        simulated: bool,
        save_every: int | None,
    ) -> ReceiptResult:
        from gpuwitness.features.receipts.segments.stepper import saving

        _require_counts(save_every=save_every)
        judge = Judge(self._reference) if self._reference else None
        setup = self.setup(machine.profile, machine.name, origin)
        departure = judge and judge.see(setup)
        _raise_errors(judge)
        journal = Journal(out, RECEIPT, simulated=simulated)

        def keep(event: Event) -> None:
            journal.observe(receipts.NAME_OF[type(event)], event)

        stepper = None
        try:
            with journal:
                stepper = saving(_states_beside(journal.path), save_every, keep) if save_every else None
                keep(setup)
                if not departure:
                    self.run(machine, judge, keep, stepper)
                if judge:
                    _raise_errors(judge)
                    outcome = judge.result()
                    agreed = Finding(
                        "agrees", f"The run agrees with the other receipt to step {outcome.agreed_steps}."
                    )
                    for finding in (*outcome.findings, *[agreed] * (outcome.verdict is Verdict.PASS)):
                        keep(finding)
        except WitnessError as error:
            if not any(journal.entries("step")):  # Nothing is lost, and the next try can have the name.
                journal.path.unlink(missing_ok=True)
                if stepper:
                    with suppress(OSError):
                        _states_beside(journal.path).rmdir()
            if not journal.path.exists():
                raise
            raise WitnessError(
                error.code, f"{error.message} What was done is kept in {journal.path}."
            ) from None
        return msgspec.structs.replace(receipts.decide(journal, Policy()), record=str(journal.path))

    def run(
        self,
        machine: "Machine",
        judge: Judge | None,
        keep: Callable[[Event], None],
        stepper: "Stepper | None" = None,
    ) -> None:
        from gpuwitness.features.receipts.observer import Observer
        from gpuwitness.features.receipts.segments.resume import resumed
        from gpuwitness.runtime.script.main import Stop
        from gpuwitness.runtime.script.pinned import PinnedDevice

        def emit(event: Event) -> None:
            keep(event)
            if judge and judge.see(event):
                raise Stop

        def attempt(stepper: "Stepper | None", emit: Callable[[Event], None]) -> None:
            with chdir("."):  # The script may leave it.
                observer = Observer(PinnedDevice(machine), emit, self._report, stepper)
                observer.run(self.script, self._arguments, self._steps)

        self.require_files()
        with suppress(Stop):
            if self._desk:
                resumed(self._desk, attempt, emit, self._progress)
            else:
                attempt(stepper, emit)

    def require_files(self) -> None:
        for file in self._reference.each(File) if self._reference else ():
            inside = file.beside_script and not file.name.startswith("/") and ".." not in file.name.split("/")
            exact = "\N{REPLACEMENT CHARACTER}" not in file.name
            if inside and exact and not os.path.exists(self.script.parent / file.name):  # noqa: PTH110  # It never raises.
                raise WitnessError("missing-file", f"The script needs {printable(file.name)} in its folder.")

    def _report(self, step: int) -> None:
        """The first step also builds the model, so the second is the one that is timed."""
        step_s, self._last_s = time.perf_counter() - self._last_s, time.perf_counter()
        if step == 2:
            rest = f", {spoken(step_s * max(self._total - 2, 0))} to go" if self._total else ""
            self._task = f"Training: about {spoken(step_s)} a step{rest}"
        self._progress(self._task, step, max(self._total, step + (not self._total)))
