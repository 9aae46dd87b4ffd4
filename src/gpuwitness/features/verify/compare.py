"""Holds two records of one kind to each other."""

import inspect
from os import PathLike

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Result, Verdict
from gpuwitness.evidence.entries import Altered
from gpuwitness.evidence.record import Record, open_record
from gpuwitness.evidence.trust import Keys, Trust
from gpuwitness.features import comparable_kinds, comparison_of


def _opened(path: str | PathLike[str]) -> Record:
    try:
        return open_record(path)
    except Altered as error:
        raise Altered(error.code, f"{path}: {error.message}") from None


def compare(
    first: str | PathLike[str], second: str | PathLike[str], *, steps: int | None = None, key: Keys = None
) -> Result:
    """An altered record gives a result whose verdict is `fail`.

    `key` names signers whom the reader trusts, beside themselves. `steps` asks for a part of two runs.
    """
    if steps is not None and steps < 1:
        raise WitnessError("bad-usage", f"--steps is 1 or more, not {steps}.")
    trust = Trust.of(key)
    try:
        with _opened(first) as one, _opened(second) as other:
            comparison = comparison_of(one.kind)
            if one.kind != other.kind or comparison is None:
                raise WitnessError(
                    "not-comparable",
                    f"These are records of the kinds {printable(one.kind)} and {printable(other.kind)}; "
                    f"give two of one kind among: {', '.join(comparable_kinds())}.",
                )
            # Comparing steps is redoing the work, so there one believed run can vouch for the other.
            if "steps" in inspect.signature(comparison).parameters:
                return comparison(one, other, trust, steps=steps)
            if steps is not None:
                raise WitnessError("bad-usage", f"A {one.kind} record has no steps; leave out --steps.")
            return trust.applied(comparison(one, other, trust), one, other)
    except Altered as error:
        return Result(verdict=Verdict.FAIL, findings=(error.finding,))
