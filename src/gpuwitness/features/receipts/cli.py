"""gpuwitness predict, record and replay"""

from pathlib import Path
from typing import Annotated

import typer

import gpuwitness
from gpuwitness.views import output

Steps = Annotated[int | None, typer.Option(help="Stop after this many optimizer steps.", metavar="N")]
Stock = Annotated[bool, typer.Option("--stock", help="Use PyTorch's own kernels, not gpuwitness's.")]
Ranks = Annotated[int | None, typer.Option(help="Start this many processes, as torchrun does.", metavar="N")]
SaveEvery = Annotated[
    int | None,
    typer.Option(help="Keep a state every N steps or model calls, for `replay --segments`.", metavar="N"),
]


def predict(
    script: output.Script,
    card: Annotated[
        str,
        typer.Option(
            "--for", help="The card, such as h100, a profile file, or a receipt of it.", metavar="CARD"
        ),
    ],
    arguments: output.Arguments = None,
    stock: Stock = False,
    torch: Annotated[
        str | None, typer.Option(help="The card's torch, if not the one installed here.", metavar="VERSION")
    ] = None,
    out: output.Out = None,
    steps: Steps = None,
    save_every: SaveEvery = None,
    ranks: Ranks = None,
    as_json: output.Json = False,
) -> None:
    """Compute on a CPU the exact result of a script on a card."""
    output.run(
        lambda progress: gpuwitness.predict(
            script,
            arguments or (),
            card=card,
            stock=stock,
            torch=torch,
            out=out,
            steps=steps,
            save_every=save_every,
            ranks=ranks,
            progress=progress,
        ),
        as_json,
    )


def record(
    script: output.Script,
    arguments: output.Arguments = None,
    stock: Stock = False,
    against: Annotated[
        Path | None,
        typer.Option(help="Stop at the first step that differs from this receipt.", metavar="FILE"),
    ] = None,
    out: output.Out = None,
    steps: Steps = None,
    save_every: SaveEvery = None,
    ranks: Ranks = None,
    as_json: output.Json = False,
) -> None:
    """Run a script on this machine's card, and write the receipt."""
    output.run(
        lambda progress: gpuwitness.record(
            script,
            arguments or (),
            stock=stock,
            against=against,
            out=out,
            steps=steps,
            save_every=save_every,
            ranks=ranks,
            progress=progress,
        ),
        as_json,
    )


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
    weights: Annotated[
        Path | None,
        typer.Option(help="A safetensors file that should hold the run's final weights.", metavar="FILE"),
    ] = None,
    outputs: output.Outputs = None,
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
            weights=weights,
            output=outputs,
            progress=progress,
        ),
        as_json,
    )
