"""One run of a script, in a process of its own: written down, held to a receipt, or both."""

import functools
import importlib.util
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.progress import Progress
from gpuwitness.core.refusal import Refusal
from gpuwitness.core.text import counted, printable
from gpuwitness.core.verdict import Finding, Verdict
from gpuwitness.features.receipts import receipt as receipts
from gpuwitness.features.receipts.arguments import scrubbed, split
from gpuwitness.features.receipts.cost import cost_of_share, spoken
from gpuwitness.features.receipts.events import Event, File, Origin, Setup
from gpuwitness.features.receipts.files import script_sha256
from gpuwitness.features.receipts.judge import Judge
from gpuwitness.features.receipts.profiles import Target
from gpuwitness.features.receipts.receipt import Receipt, ReceiptResult
from gpuwitness.features.receipts.rewind import is_inside, rewind
from gpuwitness.features.receipts.segments.resume_folder import ResumeFolder
from gpuwitness.features.receipts.writing import (
    Keep,
    Place,
    clear_the_way,
    raise_errors,
    states_beside,
    write,
)
from gpuwitness.runtime import process
from gpuwitness.runtime.stock.notes import Stock
from gpuwitness.runtime.versions import ARITHMETIC, ARITHMETICS

if TYPE_CHECKING:
    from gpuwitness.features.receipts.segments.stepper import Stepper
    from gpuwitness.features.receipts.team import Team
    from gpuwitness.runtime.script.choice import Maker

T = TypeVar("T")
Saving = tuple[Path, int]
"""A folder of states, and after every how many steps one is kept."""
_PROGRESS_S, _CALLS_PROGRESS_S = 0.1, 0.5


def require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise WitnessError("bad-usage", f"--{name.replace('_', '-')} is 1 or more, not {count}.")


def require_torch() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "safetensors"))):
        install = shlex.join([sys.executable, "-m", "pip", "install", "torch", "safetensors"])
        raise WitnessError("no-torch", f"Running a script needs PyTorch. To install it: {install}")


def arithmetic_for(reference: Receipt | None) -> int:
    """The version of the operators to run beside a receipt. An unknown one is then named as a difference."""
    theirs = reference.setup.arithmetic if reference else ARITHMETIC
    return theirs if theirs in ARITHMETICS else ARITHMETIC


def replaying(reference: Receipt, gpu: bool) -> "Maker":
    from gpuwitness.runtime.script.choice import on_card, on_cpu

    setup, arithmetic = reference.setup, arithmetic_for(reference)
    if gpu:
        return on_card(arithmetic, setup.stock is not None, confirming=False)
    return on_cpu(setup.profile, arithmetic, setup.stock, reference.orders)


def apart(work: Callable[[], T], secrets: dict[str, str], arithmetic: int, **how: Any) -> T:
    """Does `work`, which runs a script that is given these secrets, as `process.run` does."""
    # Version 2 did not pin the hash seed, so whoever made a receipt of it may have chosen one.
    seed = (os.environ.get("PYTHONHASHSEED") or "0") if arithmetic == 2 else "0"
    done: T = process.run(_in_the_job, work, secrets, hash_seed=seed, **how)
    return done


def _in_the_job(work: Callable[[], T], secrets: dict[str, str]) -> T:
    try:
        with chdir("."):  # The script may leave it.
            return work()
    except (WitnessError, Refusal) as error:
        if isinstance(error, WitnessError) and error.verdict is not Verdict.ERROR:
            raise
        # It may quote the script, and so what the script was given.
        failure = WitnessError(error.code, scrubbed(error.message, secrets))
    raise failure


class Job:
    """`steps` stops the script. `record` and `replay` are for `apart` to call."""

    def __init__(
        self,
        script: Place,
        arguments: Sequence[str],
        steps: int | None,
        reference: Receipt | None,
        progress: Progress,
        ranks: int | None = None,
    ) -> None:
        require_counts(steps=steps, ranks=ranks)
        self.ranks = ranks or (reference.setup.ranks if reference else None)
        if (self.ranks or 1) > limits.RANKS:
            raise WitnessError("bad-usage", f"--ranks is at most {limits.RANKS}, not {ranks}.")
        if any("\ud800" <= char <= "\udfff" for char in "".join([Path(script).name, *arguments])):
            raise WitnessError("bad-usage", "A receipt holds a script's name and arguments only in UTF-8.")
        self.script, self.arguments = Path(script).resolve(), tuple(arguments)
        self._sha256 = script_sha256(self.script)
        like = reference.setup.arguments if reference else ()
        self._public, self._secrets = split(arguments, self.script, like)
        if sum(map(len, self._public)) + len(arguments) > limits.RECEIPT_ARGUMENT_CHARS:
            raise WitnessError("bad-usage", "The script's arguments are too long for a receipt.")
        self._steps, self._reference, self._progress = steps, reference, process.Callback(progress)
        self._total = steps or (reference.last_step if reference else 0)
        self._task, self._last_s = "Training", 0.0
        self.arithmetic = arithmetic_for(reference)
        require_torch()

    def apart(self, work: Callable[[], T], **how: Any) -> T:
        if self.ranks:  # This also gives the job a process of its own, which it must have to fork.
            threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, (os.cpu_count() or 1) // self.ranks))
            how["environment"] = {"OMP_NUM_THREADS": threads}
        return apart(work, self._secrets, self.arithmetic, **how)

    def require_one_process(self, save_every: int | None) -> None:
        if self.ranks and save_every:
            raise WitnessError("bad-usage", "A run with --ranks keeps no states; leave out --save-every.")

    @contextmanager
    def _started(self, choose: Callable[[], "Maker"], on_cards: bool) -> Iterator["Maker | Team"]:
        if not self.ranks:
            yield choose()
            return
        from gpuwitness.features.receipts.team import Team

        script = self.script, self.arguments, self._secrets, self._steps
        with Team(self.ranks, choose, on_cards, script) as team:
            yield team

    def resume_folder(self, *task: object) -> ResumeFolder:
        script = str(self.script), self._sha256, self._public
        return ResumeFolder(*task, self.arithmetic, self.ranks, *script, str(Path.cwd()), self._steps)

    def predict(self, target: Target, out: Place | None, save_every: int | None) -> ReceiptResult:
        """The receipt is written by this process, since the script's can change no file."""
        setup, keeping = self._setup("predicted", target.profile, "CPU", target.stock), None
        with ExitStack() as stack:
            resuming = None
            if save_every is None:
                resuming = stack.enter_context(self.resume_folder("predict", repr(target), str(out)))
                if out:
                    clear_the_way(resuming, Path(out), setup)

            def run(keep: Keep, path: Path) -> None:
                nonlocal keeping
                keeping = process.Keeping(Path(f"{path}.files"))
                saving = (states_beside(path), save_every) if save_every else None
                work = functools.partial(self._predict, target, process.Callback(keep), saving, resuming)
                writable = [resuming.folder if resuming else states_beside(path)]
                self.apart(work, protect=True, writable=writable, keeping=keeping)

            result = write(setup, None, out, False, save_every is not None, run)
        if keeping and keeping.set_aside:
            names = receipts.listed([str(name) for name in keeping.set_aside])
            message = f"Left as it was: {names}. What the script wrote in its place is in {keeping.aside}."
            return msgspec.structs.replace(result, findings=(*result.findings, Finding("set-aside", message)))
        return result

    def _predict(
        self, target: Target, keep: Keep, saving: Saving | None, resuming: ResumeFolder | None
    ) -> None:
        from gpuwitness.runtime.script.choice import on_cpu

        choose = functools.partial(on_cpu, target.profile, self.arithmetic, target.stock, target.orders)
        with self._started(choose, on_cards=False) as maker:
            self._run(maker, None, keep, saving, resuming)

    def record(
        self, judge: Judge | None, out: Place | None, simulated: bool, save_every: int | None, stock: bool
    ) -> ReceiptResult:
        from gpuwitness.runtime.script.choice import on_card

        with self._started(lambda: on_card(self.arithmetic, stock, confirming=True), on_cards=True) as maker:
            device: Any = maker() if callable(maker) else maker

            def run(keep: Keep, path: Path) -> None:
                saving = (states_beside(path), save_every) if save_every else None
                self._run((lambda: device) if callable(maker) else maker, judge, keep, saving, None)

            setup = self._setup("recorded", device.profile, device.name, device.stock)
            return write(setup, judge, out, simulated, save_every is not None, run)

    def replay(self, judge: Judge, gpu: bool, resuming: ResumeFolder) -> Judge:
        with self._started(lambda: replaying(judge.reference, gpu), on_cards=gpu) as maker:
            device: Any = maker() if callable(maker) else maker
            origin: Origin = "recorded" if gpu else "predicted"
            if not judge.see(self._setup(origin, device.profile, device.name, device.stock)):
                last = judge.reference.last_step
                extent, share = (counted(self._total, "step"), self._total / last) if last else ("the run", 1)
                cost = "" if gpu else cost_of_share(judge.reference, share)
                self._progress(f"Redoing {extent}{cost}", 0, self._total or 1)
                rewind(judge.reference, self.script, [resuming.folder])
                # Saving states would have a real card watched throughout, and it is quick to start again.
                self._run(maker, judge, lambda event: None, None, None if gpu and device.stock else resuming)
        raise_errors(judge)
        return judge

    def _setup(self, origin: Origin, profile: str, machine: str, stock: Stock | None) -> Setup:
        against = self._reference.root if self._reference else None
        script = self.script.name, self._sha256, self._public
        return Setup(origin, self.arithmetic, profile, machine, *script, against, stock, self.ranks)

    def _run(
        self,
        maker: "Maker | Team",
        judge: Judge | None,
        keep: Keep,
        saving: Saving | None,
        resuming: ResumeFolder | None,
    ) -> None:
        from gpuwitness.features.receipts.observing.observer import Observer
        from gpuwitness.features.receipts.segments.resume import resumed
        from gpuwitness.features.receipts.segments.stepper import saver
        from gpuwitness.runtime.script.main import Stop

        def emit(event: Event) -> None:
            keep(event)
            if judge and judge.see(event):
                raise Stop

        def attempt(stepper: "Stepper | None", emit: Callable[[Event], None]) -> None:
            assert callable(maker)
            with chdir("."):
                observer = Observer(maker(), emit, self._report, stepper, self._report_call)
                observer.run(self.script, self.arguments, self._secrets, self._steps)

        self.require_files()
        with suppress(Stop):
            if not callable(maker):
                maker.run(emit, self._report)
            elif resuming:
                resumed(resuming, attempt, emit, self._progress)
            else:
                attempt(saver(*saving, keep) if saving else None, emit)

    def require_files(self) -> None:
        if self._reference is None:
            return
        # What an earlier run left, and this one rewrites, may not be needed.
        rewritten = (
            {each.name for each in self._reference.outputs.rewritten} if self._reference.outputs else ()
        )
        for file in self._reference.each(File):
            needed = file.beside_script and file.kind != "made" and file.name not in rewritten
            exact = is_inside(file.name) and not re.search("\N{REPLACEMENT CHARACTER}|<secret:", file.name)
            if needed and exact and not os.path.exists(self.script.parent / file.name):  # noqa: PTH110  # It never raises.
                raise WitnessError("missing-file", f"The script needs {printable(file.name)} in its folder.")

    def _report_call(self, calls: int) -> None:
        if (now_s := time.perf_counter()) - self._last_s >= _CALLS_PROGRESS_S:
            self._last_s, end = now_s, self._reference and self._reference.end
            self._progress("Calling the model", calls, max(end.calls if end else 0, calls + 1))

    def _report(self, step: int) -> None:
        """The first step also builds the model, so the second is the one that is timed."""
        now_s = time.perf_counter()
        if step > 2 and step != self._total and now_s - self._last_s < _PROGRESS_S:
            return  # Telling takes a trip to another process.
        step_s, self._last_s = now_s - self._last_s, now_s
        if step == 2:
            rest = f", {spoken(step_s * max(self._total - 2, 0))} to go" if self._total else ""
            self._task = f"Training: about {spoken(step_s)} a step{rest}"
        self._progress(self._task, step, max(self._total, step + (not self._total)))
