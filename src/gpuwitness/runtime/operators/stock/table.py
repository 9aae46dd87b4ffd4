"""What a CPU follows. A name is ATen's, with or without an overload: `max.dim` comes before `max`.

A model takes the `Card` and then the operator's own arguments, as CPU tensors that are laid out as the card's
are. It returns what the card would, strides included, or raises `Unfollowed`. It also serves the operator's
in-place and `out=` forms, unless those have models of their own.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from gpuwitness.core.errors import WitnessError

F = TypeVar("F", bound=Callable[..., Any])


_ORDER_ADVICE = (
    " NVIDIA's library picks an order of adding for each shape, and only a card can show which. Run "
    "`record --stock --steps 2` on a card once, and give that receipt to `predict --for`. With no card, "
    "leave out --stock and --torch, which gives other weights than stock PyTorch's."
)


class Unfollowed(WitnessError):
    """`what` is such as "softmax in float64". It `needs_order` if a card's receipt could tell the rest."""

    def __init__(self, what: str, needs_order: bool = False) -> None:
        super().__init__(
            "not-followed", f"A CPU cannot follow {what} on stock kernels.{_ORDER_ADVICE * needs_order}"
        )
        self.needs_order = needs_order
        self.what = what


class TooLarge(Exception):
    """To confirm."""


class Model(NamedTuple):
    function: Callable[..., Any]
    confirm: Callable[..., bool] | None
    """For an operator too costly to redo whole, or whose order a closed library chooses.

    It takes the `Card`, the result and the operator's arguments, all still on the real card, and says whether
    the model gives that result. It may run the operator on other inputs, and add to `Card.orders`.
    """


MODELS: dict[str, Model] = {}
HOST_MODELS: dict[str, Callable[..., Any]] = {}
CHOICES: dict[str, Callable[..., Any]] = {}
EXACT: set[str] = set()


def follows(names: str, confirm: Callable[..., bool] | None = None) -> Callable[[F], F]:
    def add(function: F) -> F:
        MODELS.update(dict.fromkeys(names.split(), Model(function, confirm)))
        return function

    return add


def follows_host(names: str) -> Callable[[F], F]:
    """A model of an x86 host's own kernel, for any CPU. It takes no `Card`."""

    def add(function: F) -> F:
        HOST_MODELS.update(dict.fromkeys(names.split(), function))
        return function

    return add


def chooses(name: str) -> Callable[[F], F]:
    """Stands in for a composite of PyTorch's that asks whether its tensors are on `cuda`. `name` is exact.

    It takes the `Card` and tensors of the virtual device, above autograd, and calls the operators that
    PyTorch would. It returns NotImplemented where PyTorch's own composite does the same on any device.
    """

    def add(function: F) -> F:
        CHOICES[name] = function
        return function

    return add


def exact(names: str) -> None:
    """PyTorch's CPU kernels for these give the card's bits and strides, on any processor."""
    EXACT.update(names.split())


@functools.cache
def load_families() -> None:
    package = importlib.import_module(str(__package__))
    for family in pkgutil.iter_modules(package.__path__):
        if not family.name.startswith("_"):
            importlib.import_module(f"{__package__}.{family.name}")
