"""The black box that recovery puts its questions to, and how many inquiries share its round trips."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpuwitness.arithmetic.profile_file import Call

K = TypeVar("K")
T = TypeVar("T")
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Job:
    """A batch of products, each of a few rows of the call's two matrices. The other rows are zero."""

    call: Call
    a: Floats
    """(batch, rows, k)"""
    bt: Floats
    """(batch, columns, k)"""
    bias: Floats | None = None
    """(batch, columns), for `linear` alone."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of the answer."""
        return self.a.shape[0], self.a.shape[1], self.bt.shape[1]


class Declined(msgspec.Struct, frozen=True):
    code: str
    message: str


class NotRecovered(Exception):
    """The outputs lie outside the model. The text says how."""


Box = Callable[[Sequence[Job]], Sequence[Floats | Declined]]
"""One call is one round trip."""
Inquiry = Generator[list[Job], list[Floats], T]
"""Yields the jobs that it needs next, is sent their outputs, and returns what it found."""


def inquire(box: Box, inquiries: Mapping[K, Inquiry[T]]) -> dict[K, T | NotRecovered | Declined]:
    """Runs the inquiries side by side, so that all take as many round trips as the longest."""
    ends: dict[K, T | NotRecovered | Declined] = {}
    asking = {key: next(inquiry) for key, inquiry in inquiries.items()}
    while asking:
        answers = iter(box([job for jobs in asking.values() for job in jobs]))
        asked, asking = asking, {}
        for key, jobs in asked.items():
            own = [next(answers) for _ in jobs]
            outputs = [each for each in own if not isinstance(each, Declined)]
            if len(outputs) < len(own):
                ends[key] = next(each for each in own if isinstance(each, Declined))
            elif not all(np.isfinite(each).all() for each in outputs):
                ends[key] = NotRecovered("finite sums came back as infinity or NaN")
            else:
                try:
                    asking[key] = inquiries[key].send(outputs)
                except StopIteration as end:
                    ends[key] = end.value
                except NotRecovered as reason:
                    ends[key] = reason
    return {key: ends[key] for key in inquiries}


def differing(ours: Floats, theirs: Floats) -> NDArray[np.bool_]:
    """Where any bit differs."""
    return np.not_equal(ours.view(np.uint32), theirs.view(np.uint32))
