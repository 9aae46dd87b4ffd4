"""gpuwitness report"""

from pathlib import Path
from typing import Annotated

import typer

import gpuwitness
from gpuwitness.views import output


def report(
    file: Annotated[Path, typer.Argument(help="A record, *.gwr.", metavar="RECORD", readable=False)],
    out: Annotated[
        Path | None, typer.Option(help="Where to write. By default, beside the record.", metavar="FILE")
    ] = None,
    in_toto: Annotated[
        bool, typer.Option("--in-toto", help="Write a signed in-toto statement, not a page.")
    ] = False,
    claim: Annotated[
        str | None, typer.Option(help="Write this claim's inclusion proof, not a page.", metavar="NAME")
    ] = None,
    key: Annotated[
        list[str] | None, typer.Option("--key", help="Its signer, as in verify.", metavar="KEY")
    ] = None,
    policy: output.PolicyFile = None,
    allow_simulated: Annotated[
        bool, typer.Option("--allow-simulated", help="Let a simulated record have its verdict.")
    ] = False,
    as_json: output.Json = False,
) -> None:
    """Verify a record, and write it as one page to send."""
    output.run(
        lambda progress: gpuwitness.report(
            file,
            out=out,
            in_toto=in_toto,
            claim=claim,
            key=key or None,
            policy=policy,
            allow_simulated=allow_simulated,
            progress=progress,
        ),
        as_json,
    )
