"""What a step is."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

Steps = Callable[[Callable[[Optimizer | None], None]], AbstractContextManager[object]]
"""While entered, calls the given function after each step, with the optimizer that took it, if one did."""


def optimizer_steps(stepped: Callable[[Optimizer | None], None]) -> AbstractContextManager[object]:
    """Each step of any torch.optim optimizer. A forked child trains a copy, which is no part of the run."""
    process = os.getpid()

    def hook(optimizer: Optimizer, *_: Any) -> None:
        if os.getpid() == process:
            stepped(optimizer)

    return register_optimizer_step_post_hook(hook)
