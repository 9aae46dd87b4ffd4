import hashlib

import numpy as np
import pytest
from argon2.low_level import Type, hash_secret_raw
from hypothesis import given
from hypothesis import strategies as st

import gpuwitness
from gpuwitness.arithmetic import designs
from gpuwitness.workloads import _leaves
from gpuwitness.workloads.gemm import layout
from gpuwitness.workloads.gemm.spec import Gemm
from gpuwitness.workloads.memory.spec import Memory

NONCE = bytes(range(32)).hex()


def gemm(inputs, profile="hopper", depth=256):
    design = None if inputs == "integers" else designs.design(profile, inputs)
    return Gemm(nonce=NONCE, inputs=inputs, design=design, side=256, depth=depth, panels=2, bands=3)


def floats(codes):
    return (codes.astype(np.uint32) << 16).view(np.float32)


@pytest.mark.parametrize("side", [8, 32, 128, 256])
def test_leaves_cover_every_tile_once(side):
    corners = {layout.tile_corner(leaf, side, 2) for leaf in range(6 * (side // 8) ** 2)}
    assert corners == {(row, column) for row in range(0, 3 * side, 8) for column in range(0, 2 * side, 8)}


def test_inputs_have_both_signs_and_eight_binades():
    values = floats(gemm("bf16", depth=4096).rows(layout.MATRIX_A, 0))
    assert set(np.frexp(values)[1].flat) == set(range(-3, 5))
    assert 0.48 < (values < 0).mean() < 0.52


def test_a_leaf_is_the_public_product_of_its_rows():
    workload = gemm("bf16")
    row, column = layout.tile_corner(4321, workload.side, workload.panels)
    a, bt = floats(workload.rows(layout.MATRIX_A, row)), floats(workload.rows(layout.MATRIX_B, column))
    assert list(workload.leaves([4321])) == [gpuwitness.matmul(a, bt.T).tobytes()]


@pytest.mark.parametrize(
    ("inputs", "one", "other"),
    [
        ("bf16", "hopper", "ampere"),
        ("fp16", "volta", "turing"),
        ("e4m3", "hopper", "ada"),
        ("e4m3", "hopper", "blackwell"),
    ],
)
def test_a_real_leaf_tells_designs_apart(inputs, one, other):
    ours, theirs = (np.frombuffer(*gemm(inputs, each, 32768).leaves([0]), np.uint32) for each in (one, other))
    assert (ours == theirs).sum() < 8


@pytest.mark.parametrize("profile", designs.PROFILES)
def test_integers_give_one_answer_on_every_design(profile):
    workload = gemm("integers", depth=65536)
    a, bt = (workload.rows(matrix, 0).view(np.float16).astype(np.float32) for matrix in (0, 1))
    assert list(workload.leaves([0])) == [gpuwitness.matmul(a, bt.T, profile, "fp16").tobytes()]


@pytest.mark.parametrize("vectors", ["portable", ""])
@given(key=st.binary(min_size=32, max_size=32), number=st.integers(0, 2**28))
def test_a_chunk_is_the_memory_of_argon2id(vectors, key, number):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUWITNESS_VECTORS", vectors)
        last_block = _leaves.build_chunks(key, number, 1)[-1024:]
    tag = hashlib.blake2b((32).to_bytes(4, "little") + last_block, digest_size=32).digest()
    assert tag == hash_secret_raw(key, number.to_bytes(8, "little"), 64, 8, 1, 32, Type.ID)


def test_a_lane_is_the_same_rebuilt_or_read_and_feels_every_bit_of_a_page():
    key, seed = bytes(32), bytes(range(32))
    table = bytearray(_leaves.build_chunks(key, 0, 1))
    end = _leaves.rebuild_lane(key, 2, seed, 5)
    assert _leaves.read_lane(bytes(table), seed, 5) == end
    for bit in range(0, 8 * len(table), 13):
        table[bit // 8] ^= 1 << bit % 8
        assert _leaves.read_lane(bytes(table), seed, 5) != end
        table[bit // 8] ^= 1 << bit % 8


def test_a_wave_turns_on_the_root_two_before():
    workload = Memory(nonce=NONCE, key=NONCE, chunks=4, lanes=2, waves=4)
    roots, changed = bytes(128), bytes(32) + b"\1" * 32 + bytes(64)
    assert [workload.seed(w, roots) == workload.seed(w, changed) for w in range(4)] == [True] * 3 + [False]


def test_version_1_keeps_its_bits():
    leaves = [leaf for inputs in layout.INPUTS for leaf in gemm(inputs).leaves([0, 4321])]
    leaves += Memory(nonce=NONCE, key=NONCE, chunks=10**7, lanes=65536, waves=4).leaves([200_000], bytes(128))
    assert (
        hashlib.sha256(b"".join(leaves)).hexdigest()
        == "aaeb0fbe85ac691891eccdf1de94c51cac449052092fa68f7db63747b7333fa2"
    )
