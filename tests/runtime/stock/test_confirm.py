"""What `record --stock` makes of a kernel's first call. A CPU's model stands in for the card."""

import pytest

torch = pytest.importorskip("torch")

from gpuwitness.runtime.operators.stock.card import Card, Philox  # noqa: E402
from gpuwitness.runtime.stock.confirm import Confirmer  # noqa: E402
from gpuwitness.runtime.stock.follow import follow  # noqa: E402
from gpuwitness.runtime.stock.notes import Ledger  # noqa: E402

SINE = torch.ops.aten.sin.default


def noted(*inputs, spoil=lambda y: y):
    card, ledger, generator = Card("hopper", 132, (2, 11)), Ledger({}), Philox()
    confirmer = Confirmer(card, ledger, lambda: generator)
    for x in inputs:
        confirmer.run(SINE, (x,), {}, lambda x=x: spoil(follow(card, SINE, (x,), {})))
    return ledger.news()


def one_bit_off(y):
    y.view(torch.int32)[3] ^= 1
    return y


def test_a_kernel_is_confirmed_only_if_every_bit_agrees():
    assert list(noted(torch.arange(9.0)).calls) == ["aten.sin.default"]
    spoilt = noted(torch.arange(9.0), spoil=one_bit_off)
    assert (spoilt.calls, "other bits" in spoilt.unfollowed[0]) == ({}, True)


def test_zeros_confirm_nothing_and_the_next_call_is_held():
    assert noted(torch.zeros(9)) is None
    assert list(noted(torch.zeros(9), torch.arange(9.0)).calls) == ["aten.sin.default"]
