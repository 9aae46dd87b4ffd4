"""A card gives the CPU's bits: the software card always, and a real one where there is one."""

import re

import pytest
import torch
from runtime import library
from runtime.cases import CASES, RANDOM_CASES, attention, bits, numbers, on
from torch.nn import functional as f

from gpuwitness import WitnessError
from gpuwitness.core import limits
from gpuwitness.cuda import cublaslt, nvrtc
from gpuwitness.runtime.backends import cuda as card
from gpuwitness.runtime.backends import plans
from gpuwitness.runtime.backends.cpu import Cpu
from gpuwitness.runtime.backends.cuda import Card
from gpuwitness.runtime.device import virtual_device
from gpuwitness.runtime.script.pinned import digests_of

EVERY = CASES | RANDOM_CASES
BF16, F32 = torch.bfloat16, torch.float32


def agree(device, case, dtype):
    machine = Card(device)
    assert bits(on(machine, case, dtype)) == bits(on(Cpu(machine.profile), case, dtype))
    return machine


@pytest.mark.parametrize("name", EVERY)
def test_operator_has_the_cpus_bits(device, name):
    agree(device, EVERY[name], BF16)
    # In float32 a sum in another order would not be rounded away. Attention is then tiled, and slow here.
    if "attention" not in name or name == "odd attention":
        agree(device, EVERY[name], F32)


@pytest.mark.parametrize("options", [{"is_causal": True, "dropout_p": 0.2}, {"scale": 9}], ids=str)
def test_attention_over_whole_tiles_has_the_cpus_bits(device, options):
    """At that scale the weights run down through the subnormal numbers."""
    agree(device, (lambda *given: attention(*given, **options), *[(1, 1, 130, 16)] * 3), BF16)


def test_fp16_has_the_cpus_bits(device):
    agree(device, EVERY["linear"], torch.float16)


@pytest.mark.parametrize("name", ["softmax", "column sums"])
def test_kernels_compiled_for_one_call_have_the_cpus_bits(device, name, monkeypatch):
    monkeypatch.setattr(card, "SPECIALISED_ELEMENTS", 3600)
    function, _ = EVERY[name]
    machine = agree(device, (function, (15, 240)), BF16)
    assert any("GW_KNOWN" in str(key) for key in machine._kernels)


def test_small_call_that_recurs_gets_its_own_kernel(device):
    machine, compiled = Card(device), []
    with virtual_device(machine):
        x = torch.arange(8.0).cuda()
        for _ in range(card.SPECIALISED_LAUNCHES + 2):
            x += 1
            compiled.append(len(machine._kernels))
        assert x.tolist() == [len(compiled) + i for i in range(8)]
    assert compiled[card.SPECIALISED_LAUNCHES - 1 :] == [1, 2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float16, F32], ids=str)
@pytest.mark.parametrize("name", EVERY)
def test_every_specialised_kernel_has_the_cpus_bits(real_device, name, dtype, monkeypatch):
    monkeypatch.setattr(card, "SPECIALISED_ELEMENTS", 1000)
    agree(real_device, EVERY[name], dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [40, 64, 128])
def test_wide_attention_has_the_cpus_bits(real_device, width, dtype):
    shapes = (2, 3, 200, width), *[(2, 3, 333, width)] * 2
    agree(real_device, (lambda *given: attention(*given, dropout_p=0.1, is_causal=True), *shapes), dtype)


@pytest.mark.gpu
def test_real_cublas_is_confirmed_at_a_training_shape(real_device):
    assert agree(real_device, (f.linear, (512, 384), (1152, 384), (1152,)), BF16).multiply_adds["stock"]


def test_state_is_hashed_as_on_the_cpu(device):
    sizes = (0, 1, 55, 56, 64, 119, 16384, 40_001)
    tensors = [(numbers([size], size, F32) * 40).to(torch.int8) for size in sizes]
    found = []
    for machine in (Card(device), Cpu("hopper")):
        with virtual_device(machine) as dispatcher:
            moved = [x.cuda() for x in tensors]
            with dispatcher.aside():
                found.append(digests_of(moved))
    assert found[0] == found[1]
    assert len(set(found[0])) == len(sizes)


@pytest.fixture
def card_with(install_card, monkeypatch):
    def install(*orders):
        monkeypatch.setattr(cublaslt, "_open", lambda *_: library.Library(*orders))
        return install_card()[0]

    return install


@pytest.mark.parametrize("name", ["linear", "batched product", "convolution"])
def test_stock_kernel_is_used_in_every_layout_once_confirmed(card_with, name):
    work = agree(
        card_with(library.one_chain), EVERY[name], F32 if name == "convolution" else BF16
    ).multiply_adds
    assert work["stock"] > work["pinned"] == 0


def test_confirming_stops_when_its_time_is_spent(card_with, monkeypatch):
    monkeypatch.setattr(limits, "CONFIRMING_S", 0)
    monkeypatch.setattr(limits, "CONFIRMING_SHARE", 0)
    machine = agree(card_with(library.one_chain), EVERY["linear"], BF16)
    assert len(machine.confirmed) == 1
    assert machine.multiply_adds["pinned"] == 2 * machine.multiply_adds["stock"]


@pytest.mark.parametrize(
    "order", [library.split_k, library.shorter_blocks, library.bias_first, library.bias_after_rounding, None]
)
def test_stock_kernel_that_adds_otherwise_is_passed_over(card_with, order):
    def share(*orders):
        machine = Card(card_with(*orders))
        with virtual_device(machine):
            f.linear(*(numbers(shape, 0, BF16).cuda() for shape in ((16, 160), (16, 160), (16,))))
        return machine.multiply_adds["stock"] / machine.multiply_adds.total()

    assert (share(order), share(order, library.one_chain)) == (0, 1)


def test_card_of_another_design_is_named(install_card):
    with pytest.raises(WitnessError, match="does not add bf16 as the hopper profile says"):
        on(Card(install_card(profile="ampere")[0]), (f.linear, (16, 160), (16, 160)), BF16)


def test_card_without_the_instructions_is_refused(install_card):
    with pytest.raises(WitnessError, match="Tesla T4 is not"):
        Card(install_card(name="Tesla T4", capability=(7, 5), profile="turing")[0])


def test_real_compiler_takes_the_tensor_core_kernels():
    for file, definitions in (
        ("chain.cu", {"GW_FORMAT": "Tf32"}),
        ("attention.cu", {"GW_FORMAT": "Bf16", "GW_WIDTH": 16}),
    ):
        image = nvrtc.compiler_for(90, 13, ()).compile("main.cu", card.source(file, **definitions), 90)
        assert image.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("family", "number", "op"),
    [
        *(("pointwise", number, "abs") for number in ("float", "double", "i64")),
        ("rowwise", "float", "softmax"),
    ],
)
def test_real_compiler_keeps_a_kernels_stores_whole(family, number, op):
    layouts = ((BF16, (64,), (1,)), *[(None, (), ())] * 4, (BF16, (64,), (1,)), *[(None, (), ())] * 2)
    special = card.special_definitions(plans.plan(family, number, op, (64,), layouts, True, 8))
    compiler = nvrtc.compiler_for(90, 13, ())
    text = compiler._compile("main.cu", card.source("operators.cu", **special), "compute_90", "PTX").decode()
    assert set(re.findall(r"\bst\.\S+", text)) == {"st.global.wb.v4.u32"}
