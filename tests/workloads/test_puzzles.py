"""The argon2 and vdf workloads on the CPU and on a card, against second opinions."""

import contextlib
import hashlib
import struct

import gmpy2
import pytest
from argon2.low_level import Type, core, ffi, hash_secret_raw
from hypothesis import given
from hypothesis import strategies as st

from gpuwitness.evidence import merkle
from gpuwitness.features.watch import answers
from gpuwitness.workloads import _leaves, lottery, sampling
from gpuwitness.workloads.argon2 import card as card_argon2
from gpuwitness.workloads.argon2 import layout
from gpuwitness.workloads.argon2.spec import Argon2
from gpuwitness.workloads.simulation import Tree
from gpuwitness.workloads.vdf import card as card_vdf
from gpuwitness.workloads.vdf import spec as vdf
from gpuwitness.workloads.vdf.layout import MODULUS, prove

NONCE, SALT = "5a" * 32, "c3" * 32
RFC_INPUT = layout.argon2_preimage(b"\1" * 32, b"\2" * 16, b"\3" * 8, b"\4" * 12, 4, 32, 32, 3)
RFC_TAG = bytes.fromhex("0d640df58d78766c08c037a34a8b53c9d01ef0452d75b65eb52520e96b01e659")


def keyed_by_cffi(number, kib):
    out = ffi.new("uint8_t[]", 256)
    given = {"pwd": struct.pack("<Q", number), "salt": layout.ARGON2_SALT, "secret": bytes.fromhex(NONCE)}
    fields = {name: ffi.new("uint8_t[]", data) for name, data in given.items()}
    fields |= {f"{name}len": len(data) for name, data in given.items()}
    costs = {"t_cost": 1, "m_cost": kib, "lanes": 1, "threads": 1, "version": 0x13}
    assert (
        core(ffi.new("argon2_context *", {"out": out, "outlen": 256, **fields, **costs}), Type.ID.value) == 0
    )
    return bytes(out)


def test_argon2_on_the_cpu_gives_the_rfcs_vector_and_cffis_tags():
    assert _leaves.hash_argon2(RFC_INPUT, [0]) == RFC_TAG
    numbers = [0, 1, 2**39 + 5]
    leaves = Argon2(nonce=NONCE, memory_kib=1024, hashes=2**40).leaves(numbers)
    assert list(leaves) == [keyed_by_cffi(number, 1024) for number in numbers]


@given(
    st.binary(min_size=8, max_size=40),
    st.integers(1, 4),
    st.integers(1, 3),
    st.integers(32, 700),
    st.integers(1, 8),
)
def test_argon2_on_the_cpu_agrees_with_cffi_at_any_shape(password, lanes, passes, kib, words):
    preimage = layout.argon2_preimage(password, b"saltsalt", b"", b"", lanes, 32 * words, kib, passes)
    expected = hash_secret_raw(password, b"saltsalt", passes, kib, lanes, 32 * words, Type.ID)
    assert _leaves.hash_argon2(preimage, [0]) == expected


def hash_on(device, preimage, first, count):
    with contextlib.closing(card_argon2.Hasher(device, preimage, count, 1, {})) as hasher:
        hasher.hash(preimage, first, count)
        return hasher.tags.read()


def test_argon2_on_a_card_gives_the_rfcs_vector_and_cffis_tags(device):
    assert hash_on(device, RFC_INPUT, 0, 4)[:32] == RFC_TAG
    first = 2**32 - 3
    tags = hash_on(device, layout.leaf_preimage(bytes.fromhex(NONCE), 1024), first, 8)
    assert tags == b"".join(keyed_by_cffi(first + at, 1024) for at in range(8))


def test_a_cards_argon2_round_opens_and_its_lottery_finds_every_winner(device):
    workload = Argon2(nonce=NONCE, memory_kib=16, hashes=768)
    leaves = list(workload.leaves(range(768)))
    with contextlib.ExitStack() as stack:
        feature = card_argon2.Argon2(device)
        stack.callback(feature.release)
        feature.prepare(16, 256)
        root = feature.commit(NONCE, 768)[1]
        assert root == merkle.root([*map(merkle.leaf_hash, leaves)])
        assert list(sampling.opened_leaves(root, 768, [3, 767], feature.open([3, 767])[1])) == [
            leaves[3],
            leaves[767],
        ]
        found = feature.search(NONCE, 768, difficulty=5, winners=100, window_s=None)[1]
        winners = [number for number, leaf in enumerate(leaves) if lottery.wins(leaf, 5)]
        assert sorted(memoryview(found).cast("Q")) == winners != []
        assert len(feature.search(NONCE, 768, difficulty=1, winners=7, window_s=None)[1]) == 56


def test_the_modulus_is_the_published_one(shared_data):
    assert int((shared_data / "vectors" / "rsa-2048.txt").read_text()) == MODULUS


def opening_order(workload, root):
    numbers = answers.picks(workload, root, SALT)
    return numbers, vdf.batch_for(root, bytes.fromhex(SALT), len(numbers))


def outcome(workload, reply, opening=b"", terms=None):
    attempt = answers.Attempt(
        card=0,
        workload=workload,
        terms=terms,
        elapsed_ns=1,
        control_ns=1,
        reported_s=0,
        reply_bytes=len(reply),
        salt=SALT,
        refusal=None,
    )
    return answers._check(attempt, reply + opening).outcome


def test_a_cards_vdf_round_agrees_with_gmpy2_and_its_proof_holds(device):
    workload = vdf.Vdf(nonce=NONCE, delay=40, chains=130)
    ends = [gmpy2.powmod(base, 2**workload.steps, MODULUS) for base in workload.bases(range(130))]
    leaves = [int(min(end, MODULUS - end)).to_bytes(256, "little") for end in ends]
    feature = card_vdf.Vdf(device)
    feature.prepare()
    root = feature.commit(NONCE, 130, workload.steps)[1]
    assert root == merkle.root([*map(merkle.leaf_hash, leaves)])
    numbers, batch = opening_order(workload, root)
    assert outcome(workload, root, feature.open(numbers, batch.prime, batch.coefficients)[1]) == "right"
    feature.release()


def negated(data):
    return (MODULUS - int.from_bytes(data, "little")).to_bytes(256, "little")


@pytest.mark.parametrize(
    ("alter_ends", "alter_proof", "expected"),
    [
        (list, bytes, "right"),
        (lambda ends: [negated(ends[0]), *ends[1:]], bytes, "wrong"),
        (lambda ends: [ends[1], ends[0], *ends[2:]], bytes, "wrong"),
        (lambda ends: [hashlib.shake_128().digest(255) + b"\0", *ends[1:]], bytes, "wrong"),
        (lambda ends: [bytes(256)] * 4, lambda proof: bytes(256), "wrong"),
        (list, negated, "wrong"),
        (list, lambda proof: (1).to_bytes(256, "little"), "wrong"),
        (list, lambda proof: b"", "uncommitted"),
    ],
)
def test_a_negated_swapped_or_forged_vdf_answer_is_wrong(alter_ends, alter_proof, expected):
    workload = vdf.Vdf(nonce=NONCE, delay=600, chains=4)
    tree = Tree(alter_ends(list(workload.leaves(range(4)))))
    numbers, batch = opening_order(workload, tree.root)
    proof = prove(workload.bases(numbers), batch.coefficients, workload.steps, batch.prime)
    assert outcome(workload, tree.root, b"".join(map(tree.open, numbers)) + alter_proof(proof)) == expected


def test_a_duplicated_ground_or_foreign_winner_is_wrong():
    workload, terms = Argon2(nonce=NONCE, memory_kib=8, hashes=64), lottery.Terms(2, 64, None)
    won = [lottery.wins(leaf, 2) for leaf in workload.leaves(range(128))]
    first, second, *_ = (number for number in range(64) if won[number])

    def named(*numbers):
        return outcome(workload, struct.pack(f"<{len(numbers)}Q", *numbers), terms=terms)

    assert named(second, first) == "right"
    assert (
        named(first, second, first) == named(first, won.index(False)) == named(won.index(True, 64)) == "wrong"
    )
    assert outcome(workload, b"odd", terms=terms) == "wrong"
