"""The test that raises an alarm: a cumulative sum over rounds, each paired with a control.

A control goes down the same link at the same time, and only waits, so a bad link is as likely to make either
late. Each step is the log of a factor whose mean is then at most 1, so that by Ville's inequality a run of n
rounds reaches the threshold with probability at most n / e^16.1, whatever the link's tails and bursts.
"""

import itertools
import math

from scipy import special

THRESHOLD = 16.1  # One false alarm in 1,000 weeks of 10,000 rounds.
STEPS = {
    (True, False): math.log(1.9),
    (False, True): math.log(0.1),
    (True, True): 0.0,
    # So that hiccups do not add up: the mean stays under 1 while an honest card is late in 5% of its rounds.
    (False, False): math.log(0.95),
}
"""By whether the round was late, and whether its control was."""
FEWEST_ROUNDS = math.ceil(THRESHOLD / STEPS[True, False])


def false_alarm_bound(rounds: float) -> float:
    return min(1.0, rounds * math.exp(-THRESHOLD))


def rounds_to_alarm(late: float, miss: float) -> int:
    """Within this many rounds, each late with probability `late` over a clean link, all but `miss` alarm."""
    up, down = STEPS[True, False], -STEPS[False, False]

    def missed(rounds: int) -> float:
        needed = math.ceil((THRESHOLD + rounds * down) / (up + down))
        return float(special.bdtr(needed - 1, rounds, late))

    return next(rounds for rounds in itertools.count(FEWEST_ROUNDS) if missed(rounds) <= miss)
