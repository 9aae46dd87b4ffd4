"""The operators, by family. Importing this fills the table."""

from gpuwitness.runtime.operators.pinned import (  # noqa: F401
    attention,
    convolution,
    draws,
    indexing,
    losses,
    movement,
    norms,
    optimizers,
    pointwise,
    products,
    reductions,
)
