"""gpuwitness models"""

from typing import Annotated

import typer

from gpuwitness.views import output


def models(
    name: Annotated[
        str | None,
        typer.Argument(
            help="Show only the models that this name means in --expect, such as H100 or p5.48xlarge."
        ),
    ] = None,
    as_json: output.Json = False,
) -> None:
    """List the card models that a check can expect."""
    from gpuwitness.features.models.run import list_models

    output.run(lambda _: list_models(name), as_json)
