"""gpuwitness check"""

from pathlib import Path
from typing import Annotated

import typer

import gpuwitness
from gpuwitness.views import output


def check(
    target: output.Target = "local",
    expect: Annotated[
        str | None,
        typer.Option(
            help="What was sold, such as 8xH100. By default, the host's own claim.", metavar="CARDS"
        ),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Rounds of one second.")] = False,
    profile: Annotated[
        Path | None,
        typer.Option(help="What `probe` wrote, for a card whose arithmetic is not built in.", metavar="FILE"),
    ] = None,
    out: output.Out = None,
    policy: output.PolicyFile = None,
    python: output.Python = None,
    simulate: output.Simulate = None,
    as_json: output.Json = False,
) -> None:
    """Prove what a host's cards are, and write a signed record."""
    output.run(
        lambda progress: gpuwitness.check(
            target,
            expect=expect,
            quick=quick,
            profile=profile,
            out=out,
            policy=policy,
            python=python,
            simulate=simulate,
            progress=progress,
        ),
        as_json,
    )
