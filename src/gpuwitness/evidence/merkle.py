"""RFC 6962 Merkle trees over SHA-256. Each `prove` has its `check` beside it."""

import hashlib
from collections.abc import Iterable, Sequence

HASH_BYTES = 32


def leaf_hash(data: bytes) -> bytes:
    return hashlib.sha256(b"\x00" + data).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\x01" + left + right).digest()


class Frontier:
    """A growing tree that keeps only the roots of its full subtrees: one for each set bit of `size`."""

    def __init__(self) -> None:
        self.size = 0
        self._peaks: list[bytes] = []

    def add(self, node: bytes) -> None:
        carries = self.size
        while carries & 1:
            node = node_hash(self._peaks.pop(), node)
            carries >>= 1
        self._peaks.append(node)
        self.size += 1

    def root(self) -> bytes:
        if not self._peaks:
            return hashlib.sha256().digest()
        node = self._peaks[-1]
        for peak in reversed(self._peaks[:-1]):
            node = node_hash(peak, node)
        return node


def root(leaf_hashes: Iterable[bytes]) -> bytes:
    tree = Frontier()
    for leaf in leaf_hashes:
        tree.add(leaf)
    return tree.root()


def _siblings(index: int, size: int) -> list[tuple[int, int]]:
    """The span of leaves under each sibling on the way from a leaf up to the root."""
    spans = []
    start, stop = 0, size
    while stop - start > 1:
        middle = start + (1 << (stop - start - 1).bit_length() - 1)
        if index < middle:
            spans.append((middle, stop))
            stop = middle
        else:
            spans.append((start, middle))
            start = middle
    return spans[::-1]


def prove_inclusion(leaf_hashes: Sequence[bytes], index: int) -> list[bytes]:
    if not 0 <= index < len(leaf_hashes):
        raise ValueError(f"a tree of {len(leaf_hashes)} leaves has no leaf {index}")
    return [root(leaf_hashes[start:stop]) for start, stop in _siblings(index, len(leaf_hashes))]


def check_inclusion(leaf_hash: bytes, index: int, size: int, path: Sequence[bytes], root: bytes) -> bool:
    if not 0 <= index < size < 1 << 64:
        return False
    spans = _siblings(index, size)
    if len(path) != len(spans) or any(len(node) != HASH_BYTES for node in (leaf_hash, *path)):
        return False
    node = leaf_hash
    for (start, _), sibling in zip(spans, path, strict=True):
        node = node_hash(sibling, node) if start < index else node_hash(node, sibling)
    return node == root
