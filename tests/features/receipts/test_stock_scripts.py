"""Stock kernels under scripts unlike the examples, and under orders that a stranger chose."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from features.receipts.user import command, outcome, said, signed_again
from msgspec.structs import replace

from gpuwitness.runtime.operators.stock import orders
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.table import Unfollowed
from gpuwitness.runtime.stock.follow import follow
from gpuwitness.runtime.stock.notes import Kernels

pytestmark = pytest.mark.usefixtures("empty_folder")

PRODUCT = """
import torch
torch.manual_seed(0)
weight = torch.nn.Parameter(torch.randn(32, 32).cuda())
optimizer = torch.optim.SGD([weight], 0.1)
weight.grad = weight.detach() @ weight.detach()
optimizer.step()
"""
# The host's tensors stand for a card's, and `kernel` for its kernel.
WATCHED = """
import torch
from gpuwitness.runtime.operators.stock.card import Card, Philox
from gpuwitness.runtime.stock.confirm import Confirmer
from gpuwitness.runtime.stock.follow import follow
from gpuwitness.runtime.stock.notes import Ledger

op, ledger, generator = torch.ops.aten.native_batch_norm.default, Ledger({}), Philox()
card, means = Card("hopper", 132, (2, 11)), torch.zeros(4)

def watched(x, kernel):
    args = x, None, None, means, torch.ones(4), True, 0.5, 1e-5
    Confirmer(card, ledger, lambda: generator).run(op, args, {}, lambda: kernel(*args))
    return ledger.news()
"""


def printed(text):
    done = subprocess.run([sys.executable, "-c", WATCHED + text], capture_output=True, text=True, check=True)
    return done.stdout.split()


def test_watching_a_batch_norm_that_is_not_followed_moves_its_statistics_once():
    assert printed("print(len(watched(torch.ones(8, 4), op).unfollowed), means[0].item())") == ["1", "0.5"]


def test_a_batch_norm_is_confirmed_only_if_its_statistics_agree():
    text = """
def kernel(*args):
    result = follow(card, op, args, {})
    means.add_(len(args[0]) == 3)
    return result
print(*(len(watched(torch.randn(n, 4, 8), kernel).calls) for n in (2, 3)))
"""
    assert printed(text) == ["1", "0"]


def test_a_receipt_cannot_pass_tf32_off_as_float32():
    def with_order(order):
        call = "mm float32 1x32x32x32 0,32,1 0,32,1"
        return lambda event: [replace(event, orders={call: order}) if isinstance(event, Kernels) else event]

    Path("train.py").write_text(PRODUCT.replace(" @ ", " * "))
    command("predict", "train.py", "--stock", "--for", "h100", "--torch", "2.11", "--out", "card.gwr")
    Path("train.py").write_text(PRODUCT)
    signed_again(with_order("mma8"), "card.gwr", "false.gwr")
    result = command("predict", "train.py", "--stock", "--for", "false.gwr", "--out", "said.gwr")
    assert (outcome(result), "mma8" in said(result)) == (("error", "not-followed"), True)


def test_a_product_of_a_new_shape_is_refused_at_its_line_with_both_ways_on():
    Path("model.py").write_text("def square(x):\n    return x @ x\n")
    Path("train.py").write_text("import model, torch\nprint(model.square(torch.ones(33, 33).cuda()))\n")
    told = said(command("predict", "train.py", "--stock", "--for", "h100", "--torch", "2.11"))
    assert told.startswith("model.py, line 2: A CPU cannot follow the float32 product of 33 x 33 by 33 x 33")
    assert ("on a card once" in told, "leave out --stock" in told) == (True, True)


def product(order, dtype):
    kind = "float32" if dtype == torch.float32 else "bf16"
    card = Card("hopper", 132, (2, 11), {f"mm {kind} 1x8x8x32 0,32,1 0,8,1": order})
    factors = torch.ones(8, 32, dtype=dtype), torch.ones(32, 8, dtype=dtype)
    return follow(card, torch.ops.aten.mm.default, factors, {})


@pytest.mark.parametrize(
    ("order", "dtype"),
    [
        ("mma8", torch.float32),
        ("fma cut", torch.float32),
        ("fma ways9999x9", torch.bfloat16),
        ("fma split8 ways32x1", torch.bfloat16),
        ("mma16 split1", torch.bfloat16),
    ],
)
def test_an_order_that_no_card_is_found_to_have_is_refused(order, dtype):
    assert product("fma ways4x8", dtype).eq(32).all()
    with pytest.raises(Unfollowed, match=order):
        product(order, dtype)


def test_a_convolution_in_float32_is_not_taken_in_tf32(monkeypatch):
    card = Card("hopper", 132, (2, 11), {"conv float32 1,8,4,4 8,8,1,1 1,1 0,0": "group8 mma8"})
    args = torch.ones(1, 8, 4, 4), torch.ones(8, 8, 1, 1), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    monkeypatch.setattr("gpuwitness.runtime.torch_shim.allows_tf32", lambda kind: False)
    with pytest.raises(Unfollowed, match="mma8"):
        follow(card, torch.ops.aten.convolution.default, args, {})


def test_many_ways_are_summed_a_few_rows_at_a_time(monkeypatch):
    order, a, bt = orders.order_named("fma ways16x2 halves"), torch.randn(2, 9, 32), torch.randn(2, 8, 32)
    whole, sizes, met = orders.summed("hopper", order, a, bt), [], orders._met
    monkeypatch.setattr(orders, "_PARTIAL_SUMS", 512)
    monkeypatch.setattr(orders, "_met", lambda parts, tree: sizes.append(parts.numel()) or met(parts, tree))
    assert torch.equal(orders.summed("hopper", order, a, bt), whole)
    assert max(sizes) == 512
