"""The public function, and the findings that sum up its tables."""

import collections
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr
from pathlib import Path

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.progress import Progress, silent
from gpuwitness.core.verdict import Finding, Verdict, verdict_of
from gpuwitness.features.inspection.result import Inspection, StockOutlook, Use, percent
from gpuwitness.features.receipts.cost import cost_of_products
from gpuwitness.features.receipts.files import script_sha256
from gpuwitness.features.receipts.job import require_torch
from gpuwitness.features.receipts.writing import Place
from gpuwitness.runtime import process
from gpuwitness.runtime.ranks import variables


def inspect(
    script: Place, arguments: Sequence[str] = (), *, steps: int = 2, progress: Progress = silent
) -> Inspection:
    """Says what a script's first steps would do on a card.

    It runs the script in a process of its own, and throws away what that writes. Two steps show an
    optimizer both with and without its state, and what the script does between steps.
    """
    if steps < 1:
        raise WitnessError("bad-usage", f"--steps is 1 or more, not {steps}.")
    path = Path(script).resolve()
    script_sha256(path)
    require_torch()
    task = f"Running the code of {path.name}; the numbers that it prints are placeholders"
    progress(task, 0, steps)
    on_step = process.Callback(lambda step: progress(task, step, steps))
    given, environment = (path, tuple(arguments), steps), None
    try:
        result = process.run(_inspect_here, *given, on_step, protect=True)
    except WitnessError as error:
        if error.code != "no-ranks":
            raise
        environment = variables.variables_of(
            variables.Place(0, 1, True, "")
        )  # As the only rank of torchrun's.
        result = process.run(_inspect_here, *given, on_step, protect=True, environment=environment)
    progress("Running it again, as with --stock", 0, steps)
    stock = process.run(_try_stock, *given, protect=True, environment=environment)
    return msgspec.structs.replace(result, stock=stock)


def _try_stock(path: Path, arguments: Sequence[str], steps: int) -> StockOutlook:
    from gpuwitness.features.inspection.stock_trial import StockTrial

    with Path(os.devnull).open("w") as nowhere, redirect_stderr(nowhere):  # It has said all that once.
        return StockTrial(path, steps).run(arguments)


def _inspect_here(
    path: Path, arguments: Sequence[str], steps: int, on_step: Callable[[int], None]
) -> Inspection:
    from gpuwitness.features.inspection.trial import Trial

    trial = Trial(path, steps, on_step)
    trial.run(arguments)
    survey = trial.survey
    if trial.error and trial.error.code == "no-ranks":
        raise trial.error
    if not survey.reached_device and not survey.unsupported:
        raise trial.error or WitnessError(
            "no-cuda", f"The script {path.name} put nothing on `cuda`, so there is nothing to inspect."
        )
    products = survey.precisions.rows(survey.precisions.products)
    counts: collections.Counter[str] = collections.Counter()
    for row in products:
        counts[row.precision] += row.multiply_adds
    result = Inspection(
        verdict=Verdict.PASS,
        script=path.name,
        steps=trial.steps,
        multiply_adds=counts.total(),
        precisions={precision: count / counts.total() for precision, count in counts.most_common()},
        products=products,
        reduced_reductions=survey.precisions.rows(survey.precisions.reduced),
        draws=survey.draws.rows(),
        nondeterministic=tuple(Use(*key, calls) for key, calls in survey.nondeterministic.items()),
        unsupported=tuple(Use(*key, calls) for key, calls in survey.unsupported.items()),
    )
    findings = (*_notes(result), *_obstacles(result, trial.error))
    if trial.calls >= limits.INSPECTED_CALLS:
        message = f"The script was stopped after {trial.calls} calls of a model with no optimizer step."
        findings += (Finding("stopped", message),)
    return msgspec.structs.replace(result, verdict=verdict_of(findings), findings=findings)


def _notes(result: Inspection) -> Iterator[Finding]:
    if share := sum(row.share for row in result.products if row.precision == "tf32" and not row.set_at):
        yield Finding(
            "tf32-by-default",
            f"{percent(share)} of the multiply-adds may round float32 inputs to 11 bits (tf32), "
            "though no line of the script asks for that.",
        )
    if share := sum(row.share for row in result.reduced_reductions):
        yield Finding(
            "reduced-reductions",
            f"In {percent(share)} of the multiply-adds, cuBLAS may keep partial sums in 16 bits.",
        )
    if first := next((draw for draw in result.draws if len(draw.alike or ()) > 1), None):
        yield Finding("draws-differ", f"One seed gives other numbers on other cards, first at {first.line}.")
    if names := sorted({use.operator for use in result.nondeterministic}):
        yield Finding(
            "not-deterministic", f"Two ordinary runs on one card may differ, through {', '.join(names)}."
        )
    if result.steps and result.multiply_adds:
        cost = cost_of_products(100 * result.multiply_adds / result.steps)
        yield Finding(
            "replay-cost",
            f"A step has {result.multiply_adds / result.steps:.3g} multiply-adds. "
            f"A replay of 100 steps would run on this CPU{cost}.",
        )
    elif result.multiply_adds:
        cost = cost_of_products(result.multiply_adds)
        message = (
            f"What ran has {result.multiply_adds:.3g} multiply-adds. "
            f"A replay of it would run on this CPU{cost}."
        )
        yield Finding("replay-cost", message)


def _obstacles(result: Inspection, error: WitnessError | None) -> Iterator[Finding]:
    if names := sorted({use.operator for use in result.unsupported}):
        yield Finding(
            "unsupported-operator",
            f"Without --stock, `record` and `predict` would stop at {', '.join(names)}.",
            Verdict.ERROR,
        )
    if error:
        own = error.code == "script-error"
        doubt = " The cause may be the placeholder values that `inspect` gives in place of results." * own
        message = f"{error.message}{doubt} Only what ran before that is listed."
        yield Finding(error.code, message, Verdict.INCONCLUSIVE if own else Verdict.ERROR)
