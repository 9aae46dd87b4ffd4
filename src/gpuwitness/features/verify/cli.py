"""gpuwitness verify"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuwitness.views import output

if TYPE_CHECKING:
    from gpuwitness.core.progress import Progress
    from gpuwitness.core.verdict import Result


def verify(
    file: Annotated[Path, typer.Argument(help="A record, *.gwr.", metavar="FILE", readable=False)],
    key: Annotated[
        list[str] | None,
        typer.Option(
            "--key",
            help="Trust this signer: what `gpuwitness key` prints, or a file of such lines. May be repeated.",
            metavar="KEY",
        ),
    ] = None,
    policy: output.PolicyFile = None,
    allow_simulated: Annotated[
        bool, typer.Option("--allow-simulated", help="Let a simulated record have its verdict.")
    ] = False,
    weights: Annotated[
        Path | None,
        typer.Option(help="A safetensors file that should hold a receipt's final weights.", metavar="FILE"),
    ] = None,
    as_json: output.Json = False,
) -> None:
    """Check a record and decide again, with no GPU and no network."""

    def job(progress: "Progress") -> "Result":
        from gpuwitness.features.verify.steps import verify

        return verify(
            file,
            key=key or None,
            policy=policy,
            allow_simulated=allow_simulated,
            weights=weights,
            progress=progress,
        )

    output.run(job, as_json)
