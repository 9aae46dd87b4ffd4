"""gpuwitness demo"""

from gpuwitness.views import output


def demo(as_json: output.Json = False) -> None:
    """See what gpuwitness does, with no GPU."""
    from gpuwitness.cli.demo.tour import demo

    output.run(demo, as_json)
