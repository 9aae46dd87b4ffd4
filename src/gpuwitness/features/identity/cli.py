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
    """Say, from their silicon, which of a host's cards you have seen before."""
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
            help="Hosts, as for check; by default local. Identifying takes three cards of a model."
        ),
    ] = None,
    out: output.Out = None,
    python: output.Python = None,
    simulate: output.Simulate = None,
    as_json: output.Json = False,
) -> None:
    """Find which stock PyTorch operators give a card away."""
    output.run(
        lambda progress: gpuwitness.leaks(
            *targets or (), out=out, python=python, simulate=simulate, progress=progress
        ),
        as_json,
    )
