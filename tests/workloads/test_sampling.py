from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwitness.evidence import merkle
from gpuwitness.workloads import sampling


def tree(size):
    leaves = [index.to_bytes(256, "little") for index in range(size)]
    hashes = [merkle.leaf_hash(leaf) for leaf in leaves]
    openings = [leaf + b"".join(merkle.prove_inclusion(hashes, at)) for at, leaf in enumerate(leaves)]
    return leaves, merkle.root(hashes), openings


@given(st.integers(1, 800))
def test_the_proven_share_is_the_largest_that_a_cheat_cannot_reach(draws):
    share = sampling.proven_share(draws)
    assert share**draws <= Fraction(1, 2**20) < (share + Fraction(1, 10**6)) ** draws


def test_the_discounts_are_the_documented_ones():
    assert [round(float(sampling.proven_share(draws)), 4) for draws in (704, 256)] == [0.9805, 0.9473]


@given(st.binary(max_size=64), st.binary(min_size=32, max_size=32), st.integers(1, 2**40))
def test_picks_are_sorted_distinct_and_in_range(commitment, salt, total):
    picks = sampling.picks(commitment, salt, 50, total)
    assert picks == sorted(set(picks))
    assert 0 <= picks[0] <= picks[-1] < total


def test_picks_turn_on_both_the_commitment_and_the_salt_and_spread_evenly():
    picks = sampling.picks(b"root", b"salt", 2000, 10**9)
    assert not set(picks) & {*sampling.picks(b"r00t", b"salt", 2000, 10**9)}
    assert not set(picks) & {*sampling.picks(b"root", b"sa1t", 2000, 10**9)}
    assert all(150 < sum(pick // 10**8 == tenth for pick in picks) < 250 for tenth in range(10))


@pytest.mark.parametrize("size", range(1, 20))
def test_every_leaf_of_a_small_tree_opens(size):
    leaves, root, openings = tree(size)
    assert list(sampling.opened_leaves(root, size, range(size), b"".join(openings))) == leaves
    assert len(b"".join(openings)) <= sampling.most_opening_bytes(size, size)


@given(st.data())
def test_any_change_to_an_opening_is_refused(data):
    _, root, openings = tree(11)
    opening = bytearray(openings[3] + openings[10])
    at = data.draw(st.integers(0, len(opening) - 1))
    changed = data.draw(st.sampled_from([bytes([opening[at] ^ 1]), b"", opening[at : at + 1] * 2]))
    opening[at : at + 1] = changed
    with pytest.raises(ValueError, match=r"committed|more than"):
        list(sampling.opened_leaves(root, 11, [3, 10], bytes(opening)))
