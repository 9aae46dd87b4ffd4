"""What `inspect` returns. A `line` is such as "train.py:12"; a backward pass has the line of its forward."""

import msgspec

from gpuwitness.core.verdict import Result


def percent(share: float) -> str:
    """Never rounds a part to none, or to all."""
    return "<0.1%" if share < 0.001 else ">99.9%" if 0.999 < share < 1 - 1e-12 else f"{share:.1%}"


class Share(msgspec.Struct, frozen=True):
    """The multiply-adds of one line that one setting governs."""

    precision: str
    operator: str
    line: str
    setting: str
    set_at: str | None
    """None where no line of the script made the setting."""
    multiply_adds: int
    share: float


class Draw(msgspec.Struct, frozen=True):
    operator: str
    line: str
    alike: tuple[tuple[str, ...], ...] | None
    """The cards, in groups that draw the same numbers. None where the kernel is not modelled."""
    shifted: bool
    """Some of the cards part only because an earlier draw left their generators in different places."""
    calls: int
    most_elements: int


class Use(msgspec.Struct, frozen=True):
    operator: str
    line: str
    reason: str
    calls: int


class StockOutlook(msgspec.Struct, frozen=True):
    """Whether a CPU can follow the script on an H100's stock kernels."""

    followed: bool | None
    """None if the trial was cut short before it met an obstacle."""
    unfollowed: tuple[Use, ...]
    needs_receipt: tuple[Use, ...]
    """Calls whose order a library chooses. `record --stock` finds most, and writes them in its receipt."""
    cut_short: str | None


class Inspection(Result, frozen=True, kw_only=True):
    script: str
    steps: int
    multiply_adds: int
    precisions: dict[str, float]
    products: tuple[Share, ...]
    reduced_reductions: tuple[Share, ...]
    """Those of the products whose sums cuBLAS may round to the inputs' precision on the way."""
    draws: tuple[Draw, ...]
    nondeterministic: tuple[Use, ...]
    unsupported: tuple[Use, ...]
    stock: StockOutlook | None = None
