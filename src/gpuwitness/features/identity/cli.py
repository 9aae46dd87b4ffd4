"""gpuwitness identify and leaks"""

from typing import Annotated

import typer

import gpuwitness
from gpuwitness.views import output


def identify(
    target: output.Target = "local",
    out: output.Out = None,
    python: output.Python = None,
    simulate: output.Simulate = None,
    as_json: output.Json = False,
) -> None:
    """Recognise, by their silicon, cards that you have seen before."""
    output.run(
        lambda progress: gpuwitness.identify(
            target, out=out, python=python, simulate=simulate, progress=progress
        ),
        as_json,
    )


def leaks(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            help="Hosts, as for check; by default local. To tell cards apart, it needs three of one model."
        ),
    ] = None,
    out: output.Out = None,
    python: output.Python = None,
    simulate: output.Simulate = None,
    as_json: output.Json = False,
) -> None:
    """Find the PyTorch operators whose outputs identify a card."""
    output.run(
        lambda progress: gpuwitness.leaks(
            *targets or (), out=out, python=python, simulate=simulate, progress=progress
        ),
        as_json,
    )
