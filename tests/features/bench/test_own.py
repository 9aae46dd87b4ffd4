"""A user's own products."""

import numpy as np
import pytest

import gpuwitness

A, B = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((50, 300), (300, 70)))
C = gpuwitness.matmul(A, B, "hopper", "bf16")


def witnessed(tmp_path, *matrices, **options):
    with gpuwitness.Witness(tmp_path / "own.gwr") as witness:
        measurement = witness.product(*matrices, **options)
    again = gpuwitness.verify(witness.result.record)
    assert (again.verdict, again.measurements) == (measurement.verdict, (measurement,))
    return measurement, again


def changed(matrix, bit):
    matrix = matrix.copy()
    matrix.view(np.uint32)[7, 11] ^= 1 << bit
    return matrix


def test_a_right_product_passes_and_only_its_rate_is_taken_on_trust(tmp_path):
    measurement, again = witnessed(
        tmp_path, A, B, C, name="x", format="BF16", profile="Hopper", elapsed_s=1e-6
    )
    assert (measurement.verdict, measurement.recomputed, measurement.rate) == (
        "pass",
        C.size,
        pytest.approx(2.1),
    )
    assert {claim.name: claim.label for claim in again.claims} == {
        "x residual": "recomputed",
        "x rate": "reported",
    }


def test_with_a_profile_the_last_bit_is_caught_and_placed(tmp_path):
    measurement, _ = witnessed(tmp_path, A, B, changed(C, 0), format="bf16", profile="hopper")
    assert measurement.verdict == "fail"
    assert [(each.row, each.column, each.bits) for each in measurement.faults] == [(7, 11, (0,))]


@pytest.mark.parametrize(
    ("matrices", "options", "verdict"),
    [
        ((A, B, A @ B), {}, "pass"),
        ((B.T, A.T, (A @ B).T), {}, "pass"),
        ((A[:1], B[:, :1], A[:1] @ B[:, :1]), {}, "pass"),
        ((A * 0, B, C * 0), {}, "pass"),
        ((A, B, (A @ B).astype(np.float16)), {}, "pass"),
        ((A, B, changed(A @ B, 20)), {}, "fail"),
        ((A, B, C * np.nan), {}, "fail"),
        ((A, B, C), {}, "fail"),
        ((A, B, C * 0), {}, "fail"),
        ((A, B, C), {"format": "bf16", "profile": "ampere"}, "inconclusive"),
        ((A, B, gpuwitness.matmul(A, B, format="e4m3")), {"format": "e4m3"}, "inconclusive"),
    ],
)
def test_a_product_is_held_to_the_floor_of_its_formats(tmp_path, matrices, options, verdict):
    assert witnessed(tmp_path, *matrices, **options)[0].verdict == verdict


def test_a_right_product_whose_sampled_rows_are_padding_is_not_accused(tmp_path):
    a = np.zeros((2000, 8), np.float32)
    a[5] = A[0, :8]
    measurement, _ = witnessed(tmp_path, a, B[:8, :4], (a @ B[:8, :4]).astype(np.float16))
    assert (measurement.guards[0].floor, measurement.verdict) == (0, "inconclusive")


def test_a_split_sum_that_is_rounded_at_each_part_is_not_accused(tmp_path):
    torch = pytest.importorskip("torch")
    a, b = torch.tensor(A).bfloat16(), torch.tensor(B).bfloat16()
    c = sum(a[:, k : k + 10] @ b[k : k + 10] for k in range(0, 300, 10))
    assert witnessed(tmp_path, a, b, c, profile="hopper")[0].verdict == "inconclusive"


def test_a_last_bit_does_not_accuse_under_a_design_that_is_only_published(tmp_path):
    c = changed(gpuwitness.matmul(A, B, "ampere", "bf16"), 0)
    assert witnessed(tmp_path, A, B, c, format="bf16", profile="ampere")[0].verdict == "inconclusive"


def test_tensors_say_their_own_formats(tmp_path):
    torch = pytest.importorskip("torch")
    a, b = torch.tensor(A, requires_grad=True).bfloat16(), torch.tensor(B).bfloat16()
    measurement, _ = witnessed(tmp_path, a, b, a @ b)
    assert (measurement.verdict, measurement.format) == ("pass", "bf16")
    assert 1e-3 < measurement.guards[0].residual < 3e-3


def test_bad_arguments_are_named_and_lose_nothing(tmp_path):
    with gpuwitness.Witness(tmp_path / "own.gwr") as witness:
        witness.product(A, B, A @ B)
        for matrices, options, words in (
            ((A, B.T, C), {}, "is not"),
            ((A[0], B, C), {}, "1 dimensions"),
            ((A.astype(float), B, C), {}, "float64"),
            ((A * np.inf, B, C), {}, "infinity"),
            ((A[:0], B, C[:0]), {}, "shape"),
            ((A, B, C), {"format": "int4"}, "no format"),
            ((A, B, C), {"profile": "hopper"}, "no format 'fp32'"),
            ((A, B, C), {"elapsed_s": 0}, "above 0"),
        ):
            with pytest.raises(gpuwitness.WitnessError, match=words):
                witness.product(*matrices, **options)
    assert (witness.result.verdict, len(witness.result.measurements)) == ("pass", 1)
