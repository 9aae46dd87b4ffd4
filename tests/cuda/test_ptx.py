"""Inline PTX gives the same on the software card, which runs its text, as on a real one."""

import itertools
from array import array

import numpy as np
import pytest

import gpuwitness
from gpuwitness import catalog
from gpuwitness.core.refusal import Refusal
from gpuwitness.cuda.sources import kernel_sources

CARRIES = """
extern "C" __global__ void run(unsigned* x) {
  x += 5 * threadIdx.x;
  asm("mad.lo.cc.u32 %0, %3, %4, %0;\\n\\t"
      "madc.hi.cc.u32 %1, %3, %4, %1; addc.u32 %2, %2, 0;"
      : "+&r"(x[0]), "+r"(x[1]), "+r"(x[2])
      : "r"(x[3]), "r"(x[4]));
}"""
STEP = """
#include "training/mma.h"
using namespace gw;
extern "C" __global__ void run(const u32* a, const u32* b, float* c) {
  const int g = threadIdx.x / 4, q = threadIdx.x % 4;
  u32 left[4], right[2] = {b[8 * g + q], b[8 * g + q + 4]};
  float sums[4];
  const auto place = [&](int i) { return 8 * (g + 8 * (i / 2)) + 2 * q + i % 2; };
  for (int i = 0; i < 4; i++) left[i] = a[8 * (g + 8 * (i % 2)) + q + 4 * (i / 2)], sums[i] = c[place(i)];
  pinned::mma(pinned::FORMAT(), sums, left, right);
  for (int i = 0; i < 4; i++) c[place(i)] = sums[i];
}"""


def kernel(device, text):
    return device.load("ptx.cu", {**kernel_sources(), "ptx.cu": text}).kernel("run")


def test_a_carry_passes_through_a_statement(device):
    cases = list(itertools.product((0, 1, 2**32 - 1), repeat=5))
    with device.alloc(20 * len(cases)) as words:
        words.write(array("I", itertools.chain(*cases)).tobytes())
        kernel(device, CARRIES)(1, len(cases), words)
        for at, (bottom, middle, top, a, b) in enumerate(cases):
            total = (bottom + (middle << 32) + (top << 64) + a * b) % 2**96
            assert words.read(20 * at, 12) == total.to_bytes(12, "little")


@pytest.mark.parametrize("format", ["bf16", "fp16", "tf32"])
def test_a_tensor_core_step_has_the_emulators_bits(device, format):
    if device.capability < (8, 0):
        pytest.skip("the card has no such instruction")
    random, depth = np.random.default_rng(0), 8 if format == "tf32" else 16
    a, b, c = (
        np.float32(random.integers(-255, 256, shape) * 2.0 ** random.integers(-12, 4, shape))
        for shape in ((16, depth), (8, depth), (16, 8))
    )
    encode = {"bf16": lambda x: x.view(np.uint16)[:, 1::2], "fp16": np.float16, "tf32": np.float32}[format]
    with device.alloc(512) as left, device.alloc(256) as right, device.alloc(512) as sums:
        for buffer, values in ((left, encode(a)), (right, encode(b)), (sums, c)):
            buffer.write(values.tobytes())
        kernel(device, STEP.replace("FORMAT", format.title()))(1, 32, left, right, sums)
        profile = catalog.profile_for(device.capability)
        assert sums.read() == gpuwitness.matmul(a, b.T, profile=profile, format=format, c=c).tobytes()


def test_a_tensor_core_step_by_half_a_warp_faults(install_card):
    (device,) = install_card()
    data = device.alloc(512)
    kernel(device, STEP.replace("FORMAT", "Bf16"))(1, 16, data, data, data)
    with pytest.raises(Refusal, match="all 32 lanes"):
        device.synchronize()
    data.free()


def test_each_mistake_that_a_real_compiler_lets_by_is_refused(install_card):
    mistakes = {
        CARRIES.replace("+&r", "+r"): "an output with no &",
        CARRIES.replace("mad.lo.cc", "mad.lo"): "a carry that this statement did not set",
        CARRIES.replace("%2, 0", "%2, %%smid"): "must be volatile",
        CARRIES.replace("addc", "subc"): "lacks subc.u32",
    }
    with pytest.raises(Refusal) as refusal:
        kernel(
            install_card()[0], "".join(text.replace("run", f"run{at}") for at, text in enumerate(mistakes))
        )
    for complaint in mistakes.values():
        assert complaint in refusal.value.message
