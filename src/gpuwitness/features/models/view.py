"""The catalog in a terminal."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpuwitness.core.text import printable
from gpuwitness.features.models.run import Models
from gpuwitness.views.terminal import details

_EXAMPLE = """\
  [[model]]
  name = "Z900"
  reported_names = ["NVIDIA Z900"]  # as nvidia-smi prints it
  profile = "blackwell"             # the arithmetic; leave it out if unknown
  memory_sizes_mib = [196608]
  tflops = 1500                     # sustained, dense bf16
  fp8_tflops = 2900
  bandwidth_gbs = 7000"""


@details.register
def _(result: Models) -> Iterator[RenderableType]:
    if result.count:
        yield Text(f"{result.count} of {'any of these' if len(result.models) > 1 else 'this'}:")
    table = Table(
        "Model", "Arithmetic", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    for title in ("GiB", "TFLOP/s", "fp8", "GB/s"):
        table.add_column(title, justify="right")
    table.add_column("Rates")
    for model in result.models:
        figures = model.memory_mib / 1024, model.tflops, model.fp8_tflops, model.bandwidth_gbs
        basis = "yours" if model.sources is None else "measured" if model.measured else "untested"
        cells = model.name, model.profile or "unknown", *(f"{each:,.0f}" if each else "-" for each in figures)
        table.add_row(*map(Text, (*cells, basis)))
    yield table
    yield Text("\nRates are sustained. Untested ones are estimated from published figures.")
    yield Text("To add a model, or to replace one, write in")
    yield Text(f"{printable(result.own_file)}:\n\n{_EXAMPLE}")
