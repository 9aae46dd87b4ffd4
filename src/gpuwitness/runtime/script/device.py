"""What a script knows as `cuda`, as whoever observes the script sees it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from gpuwitness.core.errors import WitnessError

Watcher = Callable[[Any, Any], None]
"""Told of an operator of the device, and of what it wrote."""


class Used(NamedTuple):
    multiply_adds: dict[str, int]
    """By the kind of kernel that did them."""
    operators: dict[str, str]
    """Each operator that ran, and its kind."""


class Device(Protocol):
    def entered(self, in_worker: Callable[[], None] | None = None) -> AbstractContextManager[object]:
        """Holds for one run of a script. The other members are for use inside it.

        `in_worker` pickles, and is called as each of the script's worker processes starts.
        """

    def aside(self) -> AbstractContextManager[object]:
        """For the observer's own work on tensors, between the script's operators."""

    def digests(self, tensors: Sequence[Tensor]) -> list[bytes]:
        """`digests.tensor_digest` of each, on the device or on the host. For use aside, or in a watcher."""

    def watch(self, watcher: Watcher | None) -> None:
        """None ends the watching."""

    def watch_uploads(self, watcher: Callable[[Tensor], None]) -> None:
        """It is told, aside, of each tensor of the host that the script sends to the device."""

    @property
    def refusal(self) -> WitnessError | None:
        """The first thing that the device could not do. It is kept, because a script may catch it."""

    def used(self) -> Used: ...
