"""How a back end declines a request."""

from __future__ import annotations


class Refusal(Exception):
    """`code` is stable, in lower case with hyphens; `message` is one sentence that says what to do."""

    def __init__(self, code: str, message: str, modelled_s: float | None = None) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        if modelled_s is not None:
            self.modelled_s = modelled_s  # When a simulated host's refusal arrives.

    def __str__(self) -> str:
        return self.message
