"""gpuwitness seal"""

from pathlib import Path
from typing import Annotated

import typer

from gpuwitness.views import output


def seal(
    journal: Annotated[
        Path, typer.Argument(help="A folder named *.gwr.journal.", metavar="JOURNAL", readable=False)
    ],
    out: output.Out = None,
    as_json: output.Json = False,
) -> None:
    """Make a record of the journal that a killed run left."""
    from gpuwitness.evidence.sealing import seal_leftover

    output.run(lambda progress: seal_leftover(journal, out), as_json)
