"""gpuwitness key"""

from gpuwitness.views import output


def key(as_json: output.Json = False) -> None:
    """Print your public key, which readers give to `verify --key`."""
    from gpuwitness.core.errors import WitnessError
    from gpuwitness.core.verdict import Result, Signer, Verdict
    from gpuwitness.evidence.keys import public_key

    try:
        public = public_key()
    except WitnessError as error:
        output.finish(Result(verdict=error.verdict, findings=(error.finding,)), as_json)
    if as_json:
        output.finish(Result(verdict=Verdict.PASS, signer=Signer(public, trusted=True)), as_json)
    # The key alone, so that `gpuwitness key > mine.pub` makes a file for --key.
    print(public)
