"""gpuwitness probe"""

import gpuwitness
from gpuwitness.views import output


def probe(
    target: output.Target = "local",
    out: output.Out = None,
    python: output.Python = None,
    simulate: output.Simulate = None,
    as_json: output.Json = False,
) -> None:
    """Find out how a card rounds its sums, and write its profile."""
    output.run(
        lambda progress: gpuwitness.probe(
            target, out=out, python=python, simulate=simulate, progress=progress
        ),
        as_json,
    )
