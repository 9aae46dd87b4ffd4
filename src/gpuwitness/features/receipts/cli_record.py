"""gpuwitness record"""

from pathlib import Path
from typing import Annotated

import typer

import gpuwitness
from gpuwitness.features.receipts.cli import Arguments, SaveEvery, Script, Steps
from gpuwitness.views import output


def record(
    script: Script,
    arguments: Arguments = None,
    against: Annotated[
        Path | None,
        typer.Option(help="Stop at the first step that differs from this receipt.", metavar="FILE"),
    ] = None,
    out: output.Out = None,
    steps: Steps = None,
    save_every: SaveEvery = None,
    as_json: output.Json = False,
) -> None:
    """Train on this machine's card, and write the receipt."""
    output.run(
        lambda progress: gpuwitness.record(
            script,
            arguments or (),
            against=against,
            out=out,
            steps=steps,
            save_every=save_every,
            progress=progress,
        ),
        as_json,
    )
