import base64
import hashlib
import json

import pytest

from gpuwitness.evidence import merkle

LEAVES = [merkle.leaf_hash(bytes([index])) for index in range(20)]
SIZES = range(1, len(LEAVES) + 1)


def cases(shared_data, name):
    for line in (shared_data / "vectors" / f"rfc6962-{name}.jsonl").read_text().splitlines():
        case = json.loads(line)
        for field in {"root", "leafHash"} & case.keys():
            case[field] = base64.b64decode(case[field] or "")
        case["proof"] = [base64.b64decode(node or "") for node in case["proof"] or ()]
        yield case


def test_published_inclusion_vectors(shared_data):
    found = [
        (c, merkle.check_inclusion(c["leafHash"], c["leafIdx"], c["treeSize"], c["proof"], c["root"]))
        for c in cases(shared_data, "inclusion")
    ]
    assert {holds for _, holds in found} == {True, False}
    assert [case for case, holds in found if holds == case["wantErr"]] == []


def recursive_root(leaves):
    if len(leaves) == 1:
        return leaves[0]
    split = max(2**power for power in range(8) if 2**power < len(leaves))
    return hashlib.sha256(b"\1" + recursive_root(leaves[:split]) + recursive_root(leaves[split:])).digest()


def test_the_root_is_that_of_the_definition():
    assert merkle.root([]) == hashlib.sha256().digest()
    for size in SIZES:
        assert merkle.root(LEAVES[:size]) == recursive_root(LEAVES[:size])


def flipped(node):
    return bytes([node[0] ^ 1]) + node[1:]


def corruptions(path):
    for at, node in enumerate(path):
        for replacement in ([flipped(node)], [node[:-1]], [], [node, node]):
            yield [*path[:at], *replacement, *path[at + 1 :]]
    for at in range(len(path) - 1):
        yield [*path[:at], path[at + 1], path[at], *path[at + 2 :]]
    yield [*path, LEAVES[0]]


def test_every_leaf_of_every_small_tree_is_proven_and_no_corruption_is():
    for size in SIZES:
        root = merkle.root(LEAVES[:size])
        for index, leaf in enumerate(LEAVES[:size]):
            path = merkle.prove_inclusion(LEAVES[:size], index)
            assert merkle.check_inclusion(leaf, index, size, path, root)
            assert not merkle.check_inclusion(flipped(leaf), index, size, path, root)
            assert not merkle.check_inclusion(leaf, index, size, path, flipped(root))
            for other in set(range(-1, size + 1)) - {index}:
                assert not merkle.check_inclusion(leaf, other, size, path, root)
            for bad in corruptions(path):
                assert not merkle.check_inclusion(leaf, index, size, bad, root)


def test_nothing_outside_the_tree_is_proven():
    with pytest.raises(ValueError, match="no leaf 3"):
        merkle.prove_inclusion(LEAVES[:3], 3)
