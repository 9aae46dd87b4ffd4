"""Stock PyTorch's random numbers on a card: ATen/native/cuda/DistributionTemplates.h, over cuRAND's Philox.

A kernel has a thread for each element, up to as many as the card holds at once. Each thread has a stream
of its own, so past that size an element's number depends on the card.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_BLOCK = 256
_WORD = 0xFFFFFFFF
# SMs, from NVIDIA's architecture papers, times an SM's resident threads, from the CUDA programming guide.
THREADS = {
    "B200": 148 * 2048,
    "H100 SXM/H200": 132 * 2048,
    "RTX 5090": 170 * 1536,
    "H100 PCIe": 114 * 2048,
    "A100": 108 * 2048,
    "L40S": 142 * 1536,
    "RTX 4090": 128 * 1536,
    "V100": 80 * 2048,
    "A40": 84 * 1536,
    "RTX 3090": 82 * 1536,
    "L4": 58 * 1536,
    "T4": 40 * 1024,
}


class Launch(NamedTuple):
    elements: int
    per_call: int = 4
    """The numbers that a thread makes of one output of Philox."""
    in_a_row: int = 1
    """The neighbouring elements that one thread takes."""

    def width(self, threads: int) -> int:
        return min(threads, -(-self.elements // _BLOCK) * _BLOCK)

    def layout(self, threads: int) -> int:
        """Equal on two cards if they give each element to the same thread."""
        return min(threads * self.in_a_row, self.elements)

    def advance(self, threads: int) -> int:
        """What the draw adds to the generator's offset."""
        return 4 * -(-self.elements // (self.width(threads) * self.per_call))


def _philox(seed: int, stream: NDArray[np.uint64], place: NDArray[np.uint64]) -> NDArray[np.uint64]:
    a, b, c, d = place & _WORD, place >> 32, stream & _WORD, stream >> 32
    for turn in range(10):
        low, high = (seed + turn * 0x9E3779B9) & _WORD, ((seed >> 32) + turn * 0xBB67AE85) & _WORD
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (q >> 32) ^ b ^ low, q & _WORD, (p >> 32) ^ d ^ high, p & _WORD
    return np.stack([a, b, c, d])


def uniform(seed: int, offset: int, elements: int, threads: int, at: ArrayLike) -> NDArray[np.float32]:
    """`torch.rand(elements, device="cuda")[at]` on a card that holds so many threads."""
    turn, thread = np.divmod(np.asarray(at, np.uint64), np.uint64(Launch(elements).width(threads)))
    words = np.choose((turn % 4).astype(np.intp), _philox(seed, thread, offset // 4 + turn // 4))
    values = words.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)
    return np.where(values == 1, np.float32(0), values)
