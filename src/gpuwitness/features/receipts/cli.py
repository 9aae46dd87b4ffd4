"""gpuwitness predict"""

from pathlib import Path
from typing import Annotated

import typer

import gpuwitness
from gpuwitness.views import output

Script = Annotated[Path, typer.Argument(help="A PyTorch script, as it is.", metavar="SCRIPT", readable=False)]
Arguments = Annotated[list[str] | None, typer.Argument(help="The script's own.", metavar="[-- ARGUMENTS]")]
Steps = Annotated[int | None, typer.Option(help="Stop after this many optimizer steps.", metavar="N")]
SaveEvery = Annotated[
    int | None, typer.Option(help="Keep a state after every N steps, for `replay --segments`.", metavar="N")
]


def predict(
    script: Script,
    card: Annotated[
        str, typer.Option("--for", help="The card, such as h100, or a profile file.", metavar="CARD")
    ],
    arguments: Arguments = None,
    out: output.Out = None,
    steps: Steps = None,
    save_every: SaveEvery = None,
    as_json: output.Json = False,
) -> None:
    """Write down, on a CPU and to the byte, what a script will train on a card."""
    output.run(
        lambda progress: gpuwitness.predict(
            script, arguments or (), card=card, out=out, steps=steps, save_every=save_every, progress=progress
        ),
        as_json,
    )
