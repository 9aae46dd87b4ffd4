"""Recovery against black boxes that are told apart by their outputs alone."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuwitness.arithmetic import matmul, mma_sync
from gpuwitness.arithmetic.designs import FORMATS, NO_FLOOR, PROFILES, Design
from gpuwitness.arithmetic.profile_file import Call, Parameters
from gpuwitness.features.probe.recover import recover


def recovered(multiply, format="bf16", seed=b"seed"):
    def box(jobs):
        return [np.ascontiguousarray(multiply(job.a, job.bt.mT), np.float32) for job in jobs]

    (outcome,) = recover(box, seed, (Call("chain", format, 16, 16, 128),))
    return outcome


def emulated(design, format, seed=b"seed"):
    return recovered(lambda a, b: matmul(a, b, design, format, threads=1), format, seed)


@pytest.mark.parametrize(
    ("profile", "format"), [(name, each) for name in PROFILES for each in PROFILES[name]]
)
def test_every_profile_is_recovered(profile, format):
    design = PROFILES[profile][format]
    assert emulated(design, format).parameters == Parameters(
        length=design.length,
        fraction_bits=design.fraction_bits,
        keep_bits=design.keep_bits,
        # No product of the narrow formats comes near a floor.
        floor=design.floor if format in ("bf16", "tf32") else None,
    )


def test_a_hundred_made_up_designs_are_recovered():
    chance = random.Random(7)
    for number in range(100):
        format = list(FORMATS)[number % 5]
        fields = FORMATS[format]
        fraction_bits = chance.randint(4, 32 if format == "e4m3" else 40)
        keep_bits = min(24, chance.randint(4, fraction_bits + 2))
        # Under this, a floor is above no product, or cuts nothing that the inputs or the result can hold.
        hidden = max(
            2 * fields.least_exponent,
            2 * (fields.least_exponent - fields.mantissa_bits) + fraction_bits,
            -125 - keep_bits,
        )
        floor = chance.choice([NO_FLOOR, chance.randint(hidden + 1, min(hidden + 30, 15))])
        design = Design(chance.randint(2, 64), fraction_bits, keep_bits, floor)
        outcome = emulated(design, format, bytes([number]))
        assert outcome.parameters == Parameters(
            length=design.length,
            fraction_bits=fraction_bits,
            keep_bits=keep_bits,
            floor=None if floor == NO_FLOOR else floor,
        ), (format, design, outcome.reason)


def test_kept_bits_that_no_sum_reaches_are_not_observable_unless_subnormal_results_show_them():
    design = Design(4, 10, 20, NO_FLOOR)
    assert emulated(design, "fp16").parameters.keep_bits is None
    assert emulated(design, "bf16").parameters.keep_bits == 20


def blocks(a, b, length):
    return [matmul(a[..., k : k + length], b[..., k : k + length, :]) for k in range(0, a.shape[-1], length)]


def tree(a, b):
    sums = blocks(a, b, 16)
    while len(sums) > 1:
        sums = [sum(sums[at : at + 2]) for at in range(0, len(sums), 2)]
    return sums[0]


def cutting_tree(a, b):
    """Never rounds up, and gives every designed sum as a chain would."""
    sums = blocks(a, b, 16)
    while len(sums) > 1:
        pairs = [np.stack(sums[at : at + 2]).astype(np.float64).sum(0) for at in range(0, len(sums), 2)]
        sums = [(each.view(np.uint64) >> 29 << 29).view(np.float64).astype(np.float32) for each in pairs]
    return sums[0]


def noisy(a, b):
    """One last bit in a hundred, and never in a designed sum."""
    sums = matmul(a, b)
    flips = (np.random.default_rng(1).random(sums.shape) < 0.01) & (np.count_nonzero(a) > a.size / 2)
    return (sums.view(np.uint32) ^ flips).view(np.float32)


@pytest.mark.parametrize(
    ("multiply", "format", "reason"),
    [
        (np.matmul, "bf16", "rounding to nearest"),
        (lambda a, b: a.astype(np.float64) @ b, "fp16", "rounding to nearest"),
        (lambda a, b: mma_sync(a, b, format="e4m3"), "e4m3", ""),
        (tree, "bf16", "chain of equal blocks"),
        (cutting_tree, "bf16", "misses"),
        (noisy, "bf16", "misses"),
        (lambda a, b: matmul(a, b, Design(16, 36, 24, NO_FLOOR), "e4m3"), "e4m3", "as far as probes go"),
        (lambda a, b: matmul(a, b) * np.float32("nan"), "bf16", "NaN"),
    ],
)
def test_a_device_outside_the_model_is_not_recovered(multiply, format, reason):
    outcome = recovered(multiply, format)
    assert (outcome.status, outcome.parameters) == ("not-recovered", None)
    assert reason in outcome.reason


@settings(max_examples=20)
@given(st.integers(0, 4), st.floats(width=32), st.integers(1, 9))
def test_no_answer_crashes_recovery_or_passes_for_a_design(honest_trips, value, stride):
    trips = []

    def box(jobs):
        trips.append([matmul(job.a, job.bt.mT, threads=1) for job in jobs])
        if len(trips) > honest_trips:
            for each in trips[-1]:
                each.reshape(-1)[::stride] = value
        return trips[-1]

    (outcome,) = recover(box, b"seed", (Call("chain", "bf16", 16, 16, 128),))
    assert outcome.status == "not-recovered"
