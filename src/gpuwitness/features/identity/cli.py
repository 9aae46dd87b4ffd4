"""gpuwitness identify"""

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
