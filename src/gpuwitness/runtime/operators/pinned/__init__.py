"""The operators, by family. Importing this fills the table. A new family is a file, and its line here."""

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
