from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from gpuwitness.features.check.rates import Effort, share_clock

amounts = st.integers(1, 1000).map(Fraction)


@given(st.lists(st.tuples(amounts, amounts), min_size=1, max_size=9), amounts, st.data())
def test_no_schedule_proves_more_than_the_host_has(cards, host_rate, data):
    """The host does the cards' work in any order, and may hold any answer back."""
    efforts, done = [], 0
    for work, need in cards:
        done += work
        efforts.append(Effort(work, done / host_rate + data.draw(st.sampled_from([0, 0, 1, 50])), need))
    rates = share_clock(data.draw(st.permutations(efforts)))
    assert min(rates) >= 0
    assert sum(rates) <= host_rate


@given(st.lists(st.tuples(amounts, amounts, amounts), max_size=9))
def test_no_card_proves_more_than_it_would_alone(cards):
    efforts = [Effort(*card) for card in cards]
    assert all(
        rate <= each.work / each.elapsed_s for rate, each in zip(share_clock(efforts), efforts, strict=True)
    )


@given(st.lists(st.integers(90, 120), min_size=1, max_size=8), st.integers(126, 1000))
def test_a_slow_card_costs_the_others_no_verdict(times, slow):
    efforts = [Effort(Fraction(100), Fraction(time), Fraction(8, 10)) for time in (slow, *times)]
    late, *others = share_clock(efforts)
    assert late < Fraction(8, 10) <= min(others)
