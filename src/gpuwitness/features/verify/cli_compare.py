"""gpuwitness compare"""

from pathlib import Path
from typing import Annotated

import typer

import gpuwitness
from gpuwitness.views import output


def compare(
    first: Annotated[
        Path, typer.Argument(help="A record, such as a prediction.", metavar="FIRST", readable=False)
    ],
    second: Annotated[Path, typer.Argument(help="Another of its kind.", metavar="SECOND", readable=False)],
    steps: Annotated[
        int | None, typer.Option(help="Compare only the first N steps of two receipts.", metavar="N")
    ] = None,
    key: output.Keys = None,
    as_json: output.Json = False,
) -> None:
    """Find where two receipts, or two benchmarks, first differ."""
    output.run(lambda progress: gpuwitness.compare(first, second, steps=steps, key=key or None), as_json)
