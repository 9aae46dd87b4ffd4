"""The model of stock draws, against what real cards have printed in public."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpuwitness.features.inspection.philox import THREADS, Launch, uniform

H100, A100 = THREADS["H100 SXM/H200"], THREADS["A100"]


def printed(values):
    return " ".join(f"{value:.4f}" for value in values)


def test_the_first_two_draws_of_seed_zero():
    assert printed(uniform(0, 0, 5, H100, range(5))) == "0.3990 0.5167 0.0249 0.9401 0.9459"
    assert printed(uniform(0, Launch(5).advance(H100), 4, H100, range(4))) == "0.9722 0.7910 0.4690 0.3300"


@pytest.mark.parametrize(
    ("threads", "tail"),
    [
        (A100, "0.6724 1.2141 0.9733"),
        (THREADS["L4"], "0.9360 1.3598 0.3215"),
        (68 * 1024, "1.1495 0.9265 1.1323"),
    ],
)
def test_the_sums_that_tritons_first_tutorial_prints(threads, tail):
    """Readers' printouts end differently. They name no card: the last two counts were found by search."""
    count, at = 98432, [0, 1, 2, 98429, 98430, 98431]
    x, y = (uniform(0, offset, count, threads, at) for offset in (0, Launch(count).advance(threads)))
    assert printed(x + y) == "1.3713 1.3076 0.4940 " + tail


@pytest.mark.parametrize(
    ("threads", "tail"), [(H100, "-0.6970 -0.7780 0.3267"), (A100, "0.1549 -0.6797 -0.1656")]
)
def test_the_normal_draws_of_two_named_cards(threads, tail):
    """From PyTorch's bug report 143086. Box and Muller's pair is two turns of one thread."""
    count = 49 * 12 * 112 * 144
    at = np.arange(count - 3, count)
    second = at // threads % 2
    u, v = (uniform(1, 0, count, threads, at + (turn - second) * threads).astype(float) for turn in (0, 1))
    assert (
        printed(np.sqrt(-2 * np.log(u)) * np.where(second, np.cos(2 * np.pi * v), np.sin(2 * np.pi * v)))
        == tail
    )


threads = st.sampled_from(list(THREADS.values()))


@given(st.integers(8, 400_000) | threads | threads.map(lambda n: n + 1), threads, threads)
def test_cards_draw_alike_just_where_their_layouts_are_equal(count, one, other):
    at = range(count - 8, count)
    same = np.array_equal(*(uniform(2**63 + 5, 8, count, each, at) for each in (one, other)))
    assert same == (Launch(count).layout(one) == Launch(count).layout(other))


@pytest.mark.gpu
def test_a_cards_own_draws_to_the_bit():
    if not torch.cuda.is_available():
        pytest.skip("this torch has no card")
    card = torch.cuda.get_device_properties(0)
    threads = card.multi_processor_count * card.max_threads_per_multi_processor
    count, generator = 5 * threads + 1, torch.Generator("cuda").manual_seed(7)
    for offset in (0, Launch(count).advance(threads)):
        drawn = torch.rand(count, device="cuda", generator=generator).cpu().numpy()
        assert drawn.tobytes() == uniform(7, offset, count, threads, np.arange(count)).tobytes()
