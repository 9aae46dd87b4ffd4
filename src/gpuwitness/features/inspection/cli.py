"""gpuwitness inspect"""

from typing import Annotated

import typer

import gpuwitness
from gpuwitness.views import output


def inspect(
    script: output.Script,
    arguments: output.Arguments = None,
    steps: Annotated[
        int, typer.Option(help="Run the script for this many optimizer steps.", metavar="N")
    ] = 2,
    as_json: output.Json = False,
) -> None:
    """Show, with no GPU, what a script would do on a card.

    It lists where the script loses precision, what varies between runs, and what `record` does not support.
    """
    output.run(
        lambda progress: gpuwitness.inspect(script, arguments or (), steps=steps, progress=progress), as_json
    )
