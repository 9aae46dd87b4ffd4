from types import SimpleNamespace

import pytest

from gpuwitness.cuda import timing


class Card:
    """On a modelled clock. Its kernel takes a second to load, and earlier work is still queued."""

    def __init__(self, kernel_s):
        self.kernel_s, self.now_s, self.queued_s, self.launches = kernel_s, 0.0, 5.0, 0

    def launch(self):
        self.now_s += not self.launches
        self.queued_s += self.kernel_s
        self.launches += 1

    def synchronize(self):
        self.now_s, self.queued_s = self.now_s + self.queued_s, 0


@pytest.mark.parametrize(("kernel_s", "trial_s", "launches"), [(0.03, 0, 1), (0.001, 0, 2), (0.03, 0.1, 8)])
def test_a_launch_is_timed_without_its_loading_or_earlier_work(monkeypatch, kernel_s, trial_s, launches):
    card = Card(kernel_s)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: card.now_s))
    assert timing.launch_s(card, card.launch, trial_s) == pytest.approx(kernel_s)
    assert card.launches == launches
