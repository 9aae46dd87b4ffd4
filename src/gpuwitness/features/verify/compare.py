"""Holds two records of one kind to each other, and a receipt to a file of weights."""

import pkgutil
from os import PathLike
from pathlib import Path

import msgspec

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Result, Verdict, worst
from gpuwitness.evidence.entries import Altered
from gpuwitness.evidence.record import Record, open_record

# One line a kind: its name, and "module:function" of two logs.
COMPARISONS = {
    "bench": "gpuwitness.features.verify.benchmarks:compare_benchmarks",
    "receipt": "gpuwitness.features.receipts.judge:compare_receipts",
}


def _opened(path: str | PathLike[str]) -> Record:
    try:
        return open_record(path)
    except Altered as error:
        raise Altered(error.code, f"{path}: {error.message}") from None


def compare(first: str | PathLike[str], second: str | PathLike[str]) -> Result:
    """An altered record gives a result whose verdict is `fail`. Who signed each is for `verify` to say."""
    try:
        with _opened(first) as one, _opened(second) as other:
            if one.kind != other.kind or one.kind not in COMPARISONS:
                raise WitnessError(
                    "not-comparable",
                    f"These are records of the kinds {printable(one.kind)} and {printable(other.kind)}; "
                    f"give two of one kind among: {', '.join(COMPARISONS)}.",
                )
            result: Result = pkgutil.resolve_name(COMPARISONS[one.kind])(one, other)
            return result
    except Altered as error:
        return Result(verdict=Verdict.FAIL, findings=(error.finding,))


def with_weights(result: Result, record: Record, weights: str | PathLike[str]) -> Result:
    """Adds to the result of verifying a receipt whether a safetensors file holds its final weights."""
    from gpuwitness.features.receipts.receipt import Receipt
    from gpuwitness.features.receipts.weights import check_weights

    finding = check_weights(Receipt(record), Path(weights))
    verdict = worst([result.verdict, finding.verdict])
    return msgspec.structs.replace(result, verdict=verdict, findings=(finding, *result.findings))
