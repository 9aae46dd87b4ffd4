"""A deep product with few outputs is cut along K, by its shape alone."""

import pytest
import torch
from runtime import library
from runtime.cases import bits, numbers, on
from torch.nn import functional as f

from gpuwitness.cuda import cublaslt
from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.backends.cpu import Cpu
from gpuwitness.runtime.backends.cuda import Card
from gpuwitness.runtime.device import virtual_device
from gpuwitness.runtime.operators.pinned import products

BF16, F32 = torch.bfloat16, torch.float32


@pytest.fixture
def tf32():
    with torch_shim.settings():
        torch.backends.cuda.matmul.allow_tf32 = True
        yield


def product(a, b):
    with virtual_device(Cpu("hopper")):
        return (a.cuda() @ b.cuda()).cpu()


@pytest.mark.parametrize("depth", [9 * 4096, 32769, 50304])
def test_slices_of_4096_are_chains_whose_sums_are_added_in_order(tf32, depth):
    a, b = numbers((5, depth), 0, F32), numbers((depth, 7), 1, F32)
    first, *others = map(product, a.split(4096, 1), b.split(4096))
    assert bits([product(a, b)]) == bits([sum(others, first)])


def test_a_split_keeps_a_long_chains_drift_out(tf32, monkeypatch):
    a, b = (numbers(shape, 0, BF16).abs().float() for shape in ((4, 800_000), (800_000, 4)))

    def error():
        return (product(a, b) / (a.double() @ b.double()) - 1).abs().max()

    assert error() < 2e-5
    monkeypatch.setattr(products, "_DEEP", 1 << 30)
    assert error() > 1e-3


@pytest.mark.parametrize(
    ("case", "dtype"),
    [((f.linear, (3, 100), (5, 100), (5,)), BF16), ((f.conv2d, (2, 3, 10, 10), (4, 3, 3, 3)), F32)],
    ids=["linear", "convolution"],
)
def test_a_split_runs_on_stock_kernels_with_the_cpus_bits(install_card, monkeypatch, case, dtype):
    monkeypatch.setattr(products, "_DEEP", 64)
    monkeypatch.setattr(products, "_SLICE", 32)
    monkeypatch.setattr(cublaslt, "_open", lambda *_: library.Library(library.one_chain))
    card = Card(install_card()[0])
    assert bits(on(card, case, dtype)) == bits(on(Cpu("hopper"), case, dtype))
    assert card.multiply_adds["stock"] > card.multiply_adds["pinned"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ((f.linear, (64, 50304), (96, 50304), (96,)), BF16),
        ((f.conv2d, (8, 16, 114, 114), (64, 16, 3, 3)), F32),
    ],
    ids=["linear", "convolution"],
)
def test_a_real_card_splits_on_stock_kernels_with_the_cpus_bits(real_device, case, dtype):
    card = Card(real_device)
    assert bits(on(card, case, dtype)) == bits(on(Cpu(card.profile), case, dtype))
    assert card.multiply_adds["stock"] > card.multiply_adds["pinned"] == 0
