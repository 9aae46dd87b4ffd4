"""The leaf that every sampled workload has, and that the trees on a card hash.

A change to anything here changes the bits of old evidence, and so needs a new version.
"""

from __future__ import annotations

LEAF_BYTES = 256
TILE = 8
"""As part of a matrix, a leaf is a square of this many 32-bit words a side."""
