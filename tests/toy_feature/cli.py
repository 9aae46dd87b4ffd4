from gpuwitness.views import output


def toss(side: str, out: output.Out = None, as_json: output.Json = False):
    """Toss a coin."""
    from toy_feature import run

    output.run(lambda progress: run.toss(side, out), as_json)
