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
    as_json: output.Json = False,
) -> None:
    """Compare two receipts or two benchmarks, and name where they first differ."""
    output.run(lambda progress: gpuwitness.compare(first, second), as_json)
