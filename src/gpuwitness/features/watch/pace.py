"""A card's deadlines, which follow from its first rounds."""

import statistics
from collections.abc import Sequence
from typing import Self

import msgspec

from gpuwitness.features.watch.settings import Settings
from gpuwitness.workloads import lottery

PACING_ROUNDS = 3
LEAST_SLACK_S = 0.01  # Two threads must wake on the host.


class Timed(msgspec.Struct, frozen=True):
    work: int
    elapsed_s: float
    control_s: float


class Deadline(msgspec.Struct, frozen=True):
    usual_s: float
    allowed_s: float
    """For the work, and so how long the control waits."""
    reply_s: float
    """For either reply."""


class Pace(msgspec.Struct, frozen=True):
    rate: float
    """Work a second."""
    round_trip_s: float

    @classmethod
    def of(cls, rounds: Sequence[Timed]) -> Self:
        """A host can slow these rounds, or their controls. That lengthens the deadline, which is stated."""
        least_s = min(each.control_s for each in rounds)
        rates = (each.work / max(each.elapsed_s - least_s, each.elapsed_s / 10) for each in rounds)
        return cls(statistics.median(rates), statistics.median(each.control_s for each in rounds))

    def sampled(self, work: float, slowdown: float) -> Deadline:
        usual_s = work / self.rate
        return self._deadline(usual_s, usual_s * (1 + slowdown / 2), slowdown)

    def lottery(self, winner_work: float, winners: int, settings: Settings) -> Deadline:
        allowed_s = self.slowest_gap_s(winner_work, settings) * lottery.longest_wait(
            winners, settings.false_alarm
        )
        return self._deadline(winners * winner_work / self.rate, allowed_s, settings.slowdown)

    def slowest_gap_s(self, winner_work: float, settings: Settings) -> float:
        """The mean time between winners on the slowest card that counts as honest."""
        return winner_work / self.rate * (1 + settings.slowdown / 4)

    def _deadline(self, usual_s: float, allowed_s: float, slowdown: float) -> Deadline:
        slack_s = max(usual_s * slowdown / 4, 2 * self.round_trip_s + LEAST_SLACK_S)
        return Deadline(usual_s, allowed_s, allowed_s + slack_s)
