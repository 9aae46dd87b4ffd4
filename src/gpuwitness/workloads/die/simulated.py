"""A simulated card's die: offsets that its number fixes, and fresh noise in every reading.

The spreads and the noise are about those of six real H100s under another probe. But every offset here is
independent, where a real die's move together, so modelled dies are far easier to tell apart than real ones.
"""

import numpy as np

from gpuwitness.workloads.die.layout import BLOCKS, FRACTION, KEPT_ADDRESSES, LATENCY_BINS, MARKS
from gpuwitness.workloads.simulation import Answer, Card


def modelled_body(die: int, sms: int, noise: np.random.Generator) -> bytes:
    own = np.random.default_rng(die)
    by_block = np.linspace(100, BLOCKS - 100, BLOCKS) + np.repeat(own.normal(0, 10, BLOCKS // 8), 8)
    by_sm = own.normal(BLOCKS / 2, 18, sms)
    cycles = own.normal(410, 3.4, (sms, 1)) + noise.normal(0, 0.09, (sms, 1))
    means = (
        by_block + noise.normal(0, 3, (2, BLOCKS)),
        by_sm + noise.normal(0, 1.6, (2, sms)),
        np.full((2, sms), BLOCKS / sms),
        cycles + np.linspace(-130, 130, LATENCY_BINS),
        cycles + np.linspace(-130, 130, KEPT_ADDRESSES),
        np.arange(sms) / FRACTION,
        own.normal(1000, 200, sms) + noise.normal(0, 5, (2, 1, sms)).repeat(MARKS, 1),
    )
    return b"".join(np.rint(part * FRACTION).clip(0, 0xFFFF).astype("<u2").tobytes() for part in means)


class Die:
    def __init__(self, card: Card) -> None:
        self._card = card

    def prepare(self) -> Answer:
        return {"modelled_s": 0.3}, b""

    def read(self) -> Answer:
        card = self._card
        assert card.die is not None
        value = {"sms": card.sm_count, "paused": card.paused, "modelled_s": 1 / (1 - card.paused)}
        return value, modelled_body(card.die, card.sm_count, np.random.default_rng())


FEATURE = Die
