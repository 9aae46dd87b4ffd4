"""Turns a request such as `gemm.commit` into a method of the feature that serves it on that card."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..core.refusal import Refusal


class Features:
    """A feature is a class that takes a card. It is made at first use, which must not be a timed request."""

    def __init__(self, card: object, classes: Mapping[str, Callable[[Any], object]]) -> None:
        self._card = card
        self._classes = classes
        self._made: dict[str, object] = {}

    def call(self, op: str, args: dict[str, Any], body: bytes) -> Any:
        """A method gets the request's arguments by name, and its body, if it has one, as `body`."""
        name, _, step = op.partition(".")
        if name not in self._classes:
            raise Refusal("bad-request", f"This host cannot serve {op}.")
        if name not in self._made:
            self._made[name] = self._classes[name](self._card)
        return getattr(self._made[name], step)(**args, **({"body": body} if body else {}))
