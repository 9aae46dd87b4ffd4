"""The tests hold their stated error rates, and settings are read as people type them."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwitness.core.errors import WitnessError
from gpuwitness.features.watch import alarm
from gpuwitness.features.watch.settings import read_settings
from gpuwitness.workloads import lottery

TRIALS = 200_000


def near(level):
    return pytest.approx(level, abs=4 * math.sqrt(level / TRIALS))


@pytest.mark.parametrize(("winners", "level"), [(1, 0.05), (30, 0.01), (2600, 0.01)])
def test_the_gamma_and_poisson_tests_hold_their_level(winners, level):
    chance, window = np.random.default_rng(1), lottery.longest_wait(winners, level)
    assert np.mean(chance.gamma(winners, size=TRIALS) > window) == near(level)
    fewest = lottery.fewest_winners(window * 1.0000001, level)
    assert fewest == winners
    assert np.mean(chance.poisson(window, TRIALS) < fewest) == near(level)


def test_a_plan_is_the_least_sample_that_has_its_power():
    winners = lottery.winners_needed(1.5, 0.01, 0.05)
    slow = 1.5 * np.random.default_rng(2).gamma(winners, size=TRIALS)
    assert np.mean(slow <= lottery.longest_wait(winners, 0.01)) == near(0.049)
    assert (alarm.rounds_to_alarm(1, 0.01), alarm.rounds_to_alarm(0.99, 0.01)) == (26, 28)


@given(st.floats(0, 0.5), st.floats(0, 1), st.floats(0, 1))
def test_a_steps_factor_has_a_mean_of_at_most_one_under_any_fair_link(either, both, hiccups):
    both *= 1 - 2 * either
    clear = 1 - 2 * either - both
    own = 0.05 * hiccups * clear
    shares = {
        (True, False): either + own,
        (False, True): either,
        (True, True): both,
        (False, False): clear - own,
    }
    assert sum(share * math.exp(alarm.STEPS[case]) for case, share in shares.items()) <= 1 + 1e-12


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("span_s", " 7D ", 604800),
        ("span_s", "1h 30min", 5400),
        ("span_s", "2 days", 172800),
        ("round_s", "50ms", 0.05),
        ("pause_s", "0", 0),
        ("memory_bytes", "8 GiB", 2**33),
        ("slowdown", "20 %", 0.2),
        ("miss", "1e-3", 0.001),
    ],
)
def test_quantities_are_read_as_typed(name, typed, meant):
    assert getattr(read_settings(probe=" Memory", **{name: typed}), name) == pytest.approx(meant)


@given(
    st.sampled_from(["span_s", "memory_bytes", "slowdown", "lottery", "pause_s"]),
    st.text("0123456789.-e%dhmsgib, "),
)
def test_any_other_text_is_refused_by_its_flag(name, typed):
    try:
        read_settings(probe="memory", **{name: typed})
    except WitnessError as error:
        assert str(error).startswith("--")  # noqa: PT017
