"""Receipts, and how two compare, in a terminal."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from gpuwitness.core.text import counted, printable
from gpuwitness.features.receipts.judge import Comparison
from gpuwitness.features.receipts.receipt import ReceiptResult, listed, shown
from gpuwitness.features.receipts.segments.audit import Audit
from gpuwitness.views.terminal import details


@details.register
def _(result: ReceiptResult) -> Iterator[RenderableType]:
    script, profile = shown(result.script, result.arguments), printable(result.profile)
    extent = counted(result.steps, "step") if result.steps else "The outputs"
    ranks = f" on {result.ranks} ranks" * (result.ranks > 1)
    yield Text(f"{extent} of {script}{ranks}, {result.origin} in {profile} arithmetic.")
    if result.outputs:
        yield Text(f"It wrote {listed(result.outputs)}.")
    if result.stock:
        yield Text(f"Stock kernels: {printable(str(result.stock))}.")
        if result.confirmed:
            yield Text(f"The card gave the CPU's bits in {counted(len(result.confirmed), 'operator')}.")
    elif result.stock_share is not None:
        yield Text(
            f"Stock kernels did {result.stock_share:.1%} of the multiply-adds, and pinned ones the rest."
        )
    yield Text(f"Root: {result.root}")
    if result.against:
        yield Text(f"Compared with the receipt of root: {result.against}")


@details.register
def _(result: Comparison) -> Iterator[RenderableType]:
    if result.agreed_steps and result.first_difference is None:
        yield Text(f"The runs agree to the byte, up to step {result.agreed_steps}.")
    if result.agreed_reads:
        late = " after the last step" * (result.agreed_steps > 0)
        yield Text(f"Each read from the device{late} agrees to the byte: {result.agreed_reads} in all.")
    yield Text(f"Root of the receipt: {result.root}")


@details.register
def _(result: Audit) -> Iterator[RenderableType]:
    steps = listed([f"{each.first_step} to {each.last_step}" for each in result.segments])
    yield Text(f"Redid steps {steps}.")
    yield Text(f"Seed: {printable(result.seed)}")
    yield Text(f"Root of the receipt: {result.root}")
