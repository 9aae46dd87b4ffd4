"""The order of a library's products, against libraries written out here and against recordings."""

import numpy as np
import pytest

from gpuwitness.arithmetic import matmul
from gpuwitness.arithmetic.designs import PROFILES
from gpuwitness.arithmetic.profile_file import Call, Order
from gpuwitness.features.probe.black_box import Job, NotRecovered, differing, inquire
from gpuwitness.features.probe.draws import Draws
from gpuwitness.features.probe.orders import confirm, follow, read_order

HOPPER = PROFILES["hopper"]
LINEAR = Call("linear", "bf16", 16, 16, 2048)


def run(inquiry, library):
    return inquire(lambda jobs: [library(job) for job in jobs], {0: inquiry})[0]


def order_of(call, library):
    end = run(read_order(call, HOPPER[call.format], b"seed"), library)
    return end if isinstance(end, NotRecovered) else end[0]


def chains(job, *cuts):
    parts = zip(np.split(job.a, cuts, -1), np.split(job.bt, cuts, -1), strict=True)
    return [matmul(a, bt.mT, format=job.call.format, threads=1) for a, bt in parts]


def significant(values, bits, round=np.rint):
    fraction, exponent = np.frexp(values.astype(np.float64))
    return np.ldexp(round(np.ldexp(fraction, bits)), exponent - bits).astype(np.float32)


def linear(*cuts):
    return lambda job: significant(sum(chains(job, *cuts)) + job.bias[:, None], 8)


@pytest.mark.parametrize(("format", "length"), [("bf16", None), ("bf16", 16), ("fp16", 4160), ("e4m3", 128)])
def test_slices_are_found(format, length):
    call = Call("library", format, 8, 64, 4608)
    cuts = range(length, call.k, length) if length else ()
    assert order_of(call, lambda job: sum(chains(job, *cuts))) == Order(slice=length)


@pytest.mark.parametrize(
    ("library", "order"),
    [
        (linear(), Order(bias="last")),
        (linear(704, 1408), Order(slice=704, bias="last")),
        (lambda job: significant(matmul(job.a, job.bt.mT, c=job.bias[:, None]), 8), Order(bias="first")),
        (
            lambda job: significant(significant(*chains(job), 8) + job.bias[:, None], 8),
            Order(bias="after-rounding"),
        ),
    ],
)
def test_bias_and_slices_show_through_a_bf16_result(library, order):
    assert order_of(LINEAR, library) == order


@pytest.mark.parametrize(
    ("group", "rounding", "round"),
    [
        (32, "nearest-even", np.rint),
        (1, "toward-zero", np.trunc),
        (64, "nearest-away", lambda x: np.trunc(x + np.copysign(0.5, x))),
    ],
)
def test_a_convolutions_groups_and_its_rounding_of_inputs(group, rounding, round):
    places = [
        9 * channel + position
        for first in range(0, 64, group)
        for position in range(9)
        for channel in range(first, first + group)
    ]

    def library(job):
        a, bt = (significant(each[..., places], 11, round) for each in (job.a, job.bt))
        return matmul(a, bt.mT, format="tf32")

    found = order_of(Call("convolution", "tf32", 4096, 16, 9 * 64), library)
    assert found == Order(channel_group=group, input_rounding=rounding)


def test_a_wrong_split_that_matches_999_in_1000_random_outputs_is_rejected():
    library, wrong = linear(1024), Order(slice=1088, bias="last")
    a, bt = significant(np.random.default_rng(0).standard_normal((2, 1, 160, LINEAR.k)), 8)
    plain = Job(LINEAR, a, bt, np.zeros((1, 160), np.float32))
    assert differing(follow(plain, HOPPER["bf16"], wrong), library(plain)).mean() <= 0.001

    exposing = Draws(b"seed", LINEAR).for_order()
    assert differing(follow(exposing, HOPPER["bf16"], wrong), library(exposing))[0].mean() > 0.9
    assert isinstance(run(confirm(LINEAR, HOPPER["bf16"], wrong, Draws(b"", LINEAR)), library), NotRecovered)
    assert order_of(LINEAR, library) == Order(slice=1024, bias="last")


def interleaved(job):
    odd = np.arange(job.call.k) // 32 % 2 == 1
    return sum(matmul(job.a[..., part], job.bt[..., part].mT) for part in (~odd, odd))


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        (lambda job: sum(chains(job, 256, 576)), "misses"),
        (lambda job: sum(reversed(chains(job, 256, 512, 768))), "misses"),
        (interleaved, "not one stretch"),
    ],
)
def test_a_split_outside_the_model_is_not_recovered(library, reason):
    assert reason in str(order_of(Call("library", "bf16", 16, 16, 1024), library))


def test_a_library_that_changes_after_the_search_fails_the_confirmation():
    cuts = iter([(), (), (512,)])
    end = order_of(Call("library", "bf16", 16, 16, 1024), lambda job: sum(chains(job, *next(cuts))))
    assert "(one chain) misses" in str(end)


@pytest.mark.parametrize("card", ["h100", "h200"])
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("bf16", Order(), Order(slice=128)),
        ("e4m3", Order(), Order(slice=128)),
        ("e4m3promote", Order(slice=128), Order()),
        ("tf32", Order(input_rounding="nearest-even"), Order(input_rounding="toward-zero")),
    ],
)
def test_orders_against_a_real_cards_recorded_products(shared_data, card, name, right, wrong):
    with np.load(shared_data / "products" / f"{card}.npz") as file:
        a, b, c = (file[f"{name}.normal.{part}"][None] for part in "abc")
    format = name.removesuffix("promote")
    job = Job(Call("library", format, 2048, 2048, a.shape[-1]), a, b.mT)
    assert not differing(follow(job, HOPPER[format], right), c).any()
    assert differing(follow(job, HOPPER[format], wrong), c).mean() > 0.25
