"""gpuwitness bench"""

from pathlib import Path
from typing import Annotated

import typer

import gpuwitness
from gpuwitness.views import output


def bench(
    target: output.Target = "local",
    soak: Annotated[
        str | None,
        typer.Option(
            help="In place of the benchmark, check outputs under a steady load for this long, such as 10m.",
            metavar="DURATION",
        ),
    ] = None,
    source: Annotated[
        Path | None,
        typer.Option(
            "--from",
            help="Redo an earlier benchmark, and compare the outputs. The target may then be cpu.",
            metavar="RECORD",
            readable=False,
        ),
    ] = None,
    key: output.Keys = None,
    out: output.Out = None,
    policy: output.PolicyFile = None,
    python: output.Python = None,
    simulate: output.Simulate = None,
    as_json: output.Json = False,
) -> None:
    """Measure a host's cards, and check every output."""
    output.run(
        lambda progress: gpuwitness.bench(
            target,
            soak=soak,
            source=source,
            key=key or None,
            out=out,
            policy=policy,
            python=python,
            simulate=simulate,
            progress=progress,
        ),
        as_json,
    )
