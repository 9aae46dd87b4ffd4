"""The table of operators. A name is ATen's, with or without an overload: `max.dim` comes before `max`.

An operator also serves its in-place, `out=` and `_foreach_` forms.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

Kind = Literal["exact", "recovered", "pinned"]
F = TypeVar("F", bound=Callable[..., Any])


class Operator(NamedTuple):
    function: Callable[..., Any]
    kind: Kind
    composite: bool
    """Written in torch's own operators, which go through the dispatcher again."""
    takes_out: bool


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, kind: Kind = "pinned", composite: bool = False) -> Callable[[F], F]:
    """An `exact` operator's stock CPU kernel is the same on any processor, so host tensors use that."""

    def add(function: F) -> F:
        takes_out = "out" in inspect.signature(function).parameters
        OPERATORS.update(dict.fromkeys(names, Operator(function, kind, composite, takes_out)))
        return function

    return add


def operators(table: dict[str, Callable[..., Any]], kind: Kind = "pinned", composite: bool = False) -> None:
    for names, function in table.items():
        operator(*names.split(), kind=kind, composite=composite)(function)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """The same nest of lists, tuples and dicts, with `function` applied to all that it holds."""
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [mapped(function, item) for item in value]
    return tuple(mapped(function, item) for item in value) if isinstance(value, tuple) else function(value)
