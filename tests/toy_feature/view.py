from rich.text import Text

from gpuwitness.views.page_parts import Section
from gpuwitness.views.terminal import details
from toy_feature.run import Tossed


@details.register
def _(result: Tossed):
    yield Text(f"It fell {result.side}.")


def sections(result, record):
    yield Section(f"A coin that fell {result.side}")
