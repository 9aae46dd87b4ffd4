"""A card repeats an operator's launches from its third call on. The CPU, which never does, checks it."""

import pytest
import torch
from runtime.cases import CASES, bits, evaluate, numbers
from torch.nn import functional as f

from gpuwitness.runtime.backends import cuda as card
from gpuwitness.runtime.backends.cpu import Cpu
from gpuwitness.runtime.backends.cuda import Card
from gpuwitness.runtime.backends.recipes import _Recipe
from gpuwitness.runtime.device import virtual_device

F32 = torch.float32


@pytest.fixture
def followed(monkeypatch):
    calls, follow = [], _Recipe.follow
    monkeypatch.setattr(_Recipe, "follow", lambda *given: calls.append(1) or follow(*given))
    monkeypatch.setattr(card, "SPECIALISED_LAUNCHES", 10**9)
    return calls


def agree(device, script):
    """Results are kept and inputs vary, so that a stale address or number shows."""
    found, work = [], []
    for machine in (Card(device), Cpu("hopper")):
        with virtual_device(machine):
            torch.manual_seed(0)
            kept = [x for turn in range(4) for x in script(turn)]
            found.append([(x.dtype, x.shape, x.stride(), bits([x.detach().cpu()])) for x in kept])
        work.append(machine.multiply_adds.total())
    assert found[0] == found[1]
    assert work[0] == work[1]


@pytest.mark.parametrize(
    "name", ["in place", "layer norm", "batch norm", "linear", "convolution", "cross entropy", "movement"]
)
def test_repeated_operators_have_the_cpus_bits(device, followed, name):
    function, *shapes = CASES[name]

    def script(turn):
        return evaluate((lambda x, *rest: function(x + turn, *rest), *shapes), torch.bfloat16, "cuda")

    agree(device, script)
    assert followed


def test_repeated_attention_has_the_cpus_bits(device, followed):
    function, shapes = CASES["causal attention"][0], [(1, 1, 9, 16)] * 3
    agree(
        device,
        lambda turn: evaluate((lambda q, k, v: function(q, k + turn, v), *shapes), torch.bfloat16, "cuda"),
    )
    assert followed


def test_draws_and_reads_are_not_repeated(device, followed):
    def script(turn):
        x = numbers((4, 8), turn, F32).cuda()
        return f.dropout(x, 0.5), torch.randn_like(x), x[x[:, 0].argsort()], x * x[0, 0].cpu()

    agree(device, script)


def test_scalars_that_python_calls_equal_are_told_apart(device, followed):
    def script(turn):
        x = numbers((8,), turn, F32).cuda()
        return [each * scalar for each in (x, x > 0) for scalar in (0.0, -0.0, 1, 1.0, True)]

    agree(device, script)
    assert followed


def test_arguments_that_share_memory_are_told_from_others(device, followed):
    def script(turn):
        x, y = (numbers((300,), turn + seed, F32).cuda() for seed in (0, 9))
        return x * x, x * y, x[1:].copy_(y[:-1]), y[1:].copy_(y[:-1]), x[8:16] + 1, x[1:9] + 1

    agree(device, script)
    assert followed


def test_an_embedding_sees_indices_that_changed_since_it_looked_them_up(device):
    with virtual_device(Card(device)):
        table, index = torch.zeros(4, 8, device="cuda", requires_grad=True), torch.tensor([0, 0]).cuda()
        for change, rows in ((0, [2, 0, 0, 0]), (3, [0, 0, 0, 2])):
            slope = torch.ones_like(f.embedding(index, table))
            if change:
                index += change
            found = torch.ops.aten.embedding_dense_backward(slope, index, 4, -1, False)
            assert found[:, 0].tolist() == rows


def test_a_change_of_tf32_alone_is_seen(device, followed):
    def script(turn):
        torch.backends.cuda.matmul.allow_tf32 = turn < 3
        x = numbers((8, 8), turn, F32).cuda()
        return [x @ x]

    agree(device, script)
    assert followed


def test_a_change_of_settings_is_seen(device, followed):
    def script(turn):
        torch.backends.cuda.matmul.allow_tf32 = turn < 3
        x = numbers((8, 8), turn, F32).cuda()
        torch.set_default_dtype(F32 if turn < 3 else torch.float64)
        return x @ x, x.long() / 3

    agree(device, script)
    assert followed
