"""gpuwitness replay"""

from pathlib import Path
from typing import Annotated

import typer

import gpuwitness
from gpuwitness.features.receipts.cli import Steps
from gpuwitness.views import output


def replay(
    file: Annotated[Path, typer.Argument(help="A receipt, *.gwr.", metavar="FILE", readable=False)],
    script: Annotated[Path, typer.Option("--script", help="The receipt's script.", metavar="SCRIPT")],
    steps: Steps = None,
    segments: Annotated[
        int | None, typer.Option(help="Redo only this many segments, picked at random.", metavar="K")
    ] = None,
    seed: Annotated[
        str | None, typer.Option(help="Picks the segments. Keep it from the run's author.", metavar="TEXT")
    ] = None,
    states: Annotated[
        Path | None, typer.Option(help="The saved states, if not in FILE.states.", metavar="FOLDER")
    ] = None,
    jobs: Annotated[int | None, typer.Option(help="Redo this many segments at once.", metavar="N")] = None,
    cluster: Annotated[
        str | None, typer.Option(help="Redo segments on this Dask scheduler's workers.", metavar="ADDRESS")
    ] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Use a card of the receipt's design.")] = False,
    as_json: output.Json = False,
) -> None:
    """Redo a receipt's run, or segments of it. This runs its author's script, with your rights."""
    output.run(
        lambda progress: gpuwitness.replay(
            file,
            script=script,
            steps=steps,
            segments=segments,
            seed=seed,
            states=states,
            jobs=jobs,
            cluster=cluster,
            gpu=gpu,
            progress=progress,
        ),
        as_json,
    )
