"""The reader's sums, the layout of an output, and durations."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from gpuwitness import WitnessError
from gpuwitness.core import limits
from gpuwitness.core.duration import parse_duration
from gpuwitness.features.bench import freivalds, plan

MATRICES = arrays(
    np.float32, st.tuples(st.integers(1, 40), st.just(2)), elements=st.floats(-(2.0**60), 2.0**60, width=32)
)


@given(MATRICES, st.randoms())
def test_probed_sums_do_not_depend_on_their_order(matrix, chance):
    signs, order = freivalds.probes(b"", "left", len(matrix)), chance.sample(range(len(matrix)), len(matrix))
    sums = freivalds.probed(matrix, signs)
    assert np.array_equal(sums, freivalds.probed(matrix[order], signs[order]))
    assert (
        abs(sums - matrix.T.astype(float) @ signs) <= 2.0**-38 * abs(matrix.astype(float)).max(0)[:, None]
    ).all()


@given(MATRICES)
def test_dot_is_the_true_product_to_float64_s_precision(matrix):
    terms = [Fraction(float(x)) * Fraction(float(y)) for x, y in matrix]
    assert abs(Fraction(freivalds.dot(matrix, matrix)[0, 1]) - sum(terms)) <= sum(map(abs, terms)) / 2**49


def test_every_real_output_is_cut_into_whole_subtrees_that_a_record_can_hold():
    for workload in plan.workloads(plan.REAL):
        assert workload.band_tiles in (16, 16**2, 16**3, 16**4)
        assert workload.bands <= (256 if workload.is_exact else limits.BENCH_READ_BANDS)
        assert workload.bands * workload.band_tiles * 64 == workload.side * workload.columns


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("10m", 600),
        (" 10 Mins\n", 600),
        ("1h30m", 5400),
        ("1.5 hours", 5400),
        ("90", 90),
        (2.5, 2.5),
        ("1d", 86400),
        ("10ms", 0.01),
    ],
)
def test_durations_as_people_type_them(text, seconds):
    assert parse_duration(text, "--soak", 86400) == seconds


@pytest.mark.parametrize("text", ["", "0", "-1m", "1h30", "2d", "nan", "10 months", "1,5h", "m"])
def test_other_durations_are_refused(text):
    with pytest.raises(WitnessError, match="--soak takes a time"):
        parse_duration(text, "--soak", 86400)


@given(st.text("0123456789. smhe", max_size=8))
def test_any_text_is_a_duration_or_a_clear_error(text):
    try:
        assert 0 < parse_duration(text, "--soak", 86400) <= 86400
    except WitnessError:
        assert not text.isdigit() or not 0 < int(text) <= 86400
