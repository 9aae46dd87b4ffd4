"""Records a card's tensor cores on seeded inputs: `python tests/arithmetic/recorder.py FILE.npz`.

Only outputs are stored. Inputs come from SHAKE-256 and exact steps, so that no NumPy can change them.
"""

import hashlib
import sys

import numpy as np

from gpuwitness.arithmetic.designs import FORMATS
from gpuwitness.cuda import driver

SIDE, DEPTH = 16, 288
# With so many rows the library has no reason to split K.
LIBRARY_SIDE = 2048
KINDS = ("ordinary", "wide", "positive", "sparse", "tiny", "subnormal", "overflow", "cancelling", "special")
# `promoted` is the library's default for fp8: chains of 128, added in float32.
CALLS = (
    *(("chain", format) for format in ("bf16", "fp16", "tf32", "e4m3")),
    ("promoted", "e4m3"),
    *(("mma-fp32", format) for format in FORMATS),
    *(("mma-fp16", format) for format in ("fp16", "e4m3", "e5m2")),
)
# One warp a tile of 16 x 8, in the fragments of kernels/training/mma.h. A sum's word may hold two halves.
KERNEL = """
extern "C" __global__ void chain(const unsigned* a, const unsigned* bt, SUM* c) {
  const int g = threadIdx.x / 4, q = threadIdx.x % 4, each = REGISTERS / 2;
  SUM *upper = c + (g * 8 + blockIdx.x * 4 + q) * each, *lower = upper + 64 * each;
  for (int k = q; k < WORDS; k += 8) {
    const unsigned *x = a + g * WORDS + k, *y = bt + (blockIdx.x * 8 + g) * WORDS + k;
    asm volatile(INSTRUCTION : OUTPUTS
                 : "r"(x[0]), "r"(x[8 * WORDS]), "r"(x[4]), "r"(x[8 * WORDS + 4]), "r"(y[0]), "r"(y[4]));
  }
}
"""


def _words(name, *shape):
    stream = hashlib.shake_256(name.encode()).digest(4 * int(np.prod(shape)))
    return np.frombuffer(stream, "<u4").reshape(shape).astype(np.int64)


def _exponents(format, kind):
    """The least and greatest exponent of each factor. Below a format's least, numbers are subnormal."""
    least, wide = FORMATS[format].least_exponent, FORMATS[format].exponent_bits == 8
    most = 1 - least
    return {
        "wide": [(max(least, -40), min(most, 40))] * 2,
        "positive": [(0, 0)] * 2,
        "tiny": [(-74, -66) if wide else (least - 2, least + 2)] * 2,
        "subnormal": [(least - FORMATS[format].mantissa_bits, least), (min(most, 60) - 3, min(most, 60))],
        "overflow": [(58, 62) if wide else (most - 3, most)] * 2,
    }.get(kind, [(-3, 3)] * 2)


def _numbers(name, shape, exponents, mantissa_bits, least_exponent):
    signs, powers, fractions = _words(name, 3, *shape)
    powers = exponents[0] + powers % (exponents[1] - exponents[0] + 1)
    whole = (1 << mantissa_bits) + fractions % (1 << mantissa_bits)
    lost = np.maximum(least_exponent - powers, 0)
    return np.float32((1 - signs % 2 * 2) * np.ldexp(whole >> lost, powers + lost - mantissa_bits))


def inputs(call, format, kind):
    """A, B transposed and the sum to start from, in float32. All but the library's tf32 fit the format."""
    layout, name, exponents = FORMATS[format], f"{call}.{format}.{kind}", _exponents(format, kind)
    bits = 23 if (call, format) == ("chain", "tf32") else layout.mantissa_bits
    a, bt = (
        _numbers(f"{name}.{place}", (SIDE, DEPTH), each, bits, layout.least_exponent)
        for place, each in enumerate(exponents)
    )
    dice = _words(f"{name}.dice", 2, SIDE, DEPTH)
    if kind == "positive":
        a, bt = abs(a), abs(bt)
    if kind == "sparse":
        a[dice[0] % 4 > 0], bt[dice[1] % 4 > 0] = 0.0, -0.0
    if kind == "cancelling":
        a[:, 1::2], bt[:, 1::2] = a[:, ::2], np.where(dice[0, :, ::2] % 64, -bt[:, ::2], bt[:, 1::2])
    if kind == "special":
        a[dice[0] % 1500 == 0], bt[dice[1] % 16 == 0] = np.nan, 0.0
        if layout.has_infinity:
            a[dice[0] % 500 == 1] *= np.inf
    if not call.startswith("mma"):
        return a, bt, None
    bits, least, most = (10, -14, 15) if call == "mma-fp16" else (23, -126, 127)
    sums = np.clip(np.add(*exponents), least - bits, most)
    return a, bt, _numbers(f"{name}.c", (SIDE, SIDE), sums, bits, least)


def _tensor(values, format):
    import torch

    names = {"bf16": "bfloat16", "fp16": "half", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
    return torch.from_numpy(values).to(getattr(torch, names.get(format, "float32")))


def _in_library(call, format, a, bt):
    import torch

    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_tf32 = True
    a, bt = (_tensor(np.tile(x, (LIBRARY_SIDE // SIDE, 1)), format).cuda() for x in (a, bt))
    if format == "e4m3":
        one = torch.ones((), device="cuda")
        sums = torch._scaled_mm(a, bt.T, one, one, out_dtype=torch.float32, use_fast_accum=call == "chain")
    else:
        sums = a @ bt.T if format == "tf32" else torch.mm(a, bt.T, out_dtype=torch.float32)
    return sums[:SIDE, :SIDE].cpu().numpy()


def kernel_source(call, format):
    depth, name = {"tf32": 8, "e4m3": 32, "e5m2": 32}.get(format, 16), format.replace("fp16", "f16")
    if call == "mma-fp16":
        result, word, outputs = "f16", "unsigned", ['"+r"(upper[0])', '"+r"(lower[0])']
    else:
        result, word = "f32", "float"
        outputs = [f'"+f"({row}[{column}])' for row in ("upper", "lower") for column in (0, 1)]
    registers = [f"%{number}" for number in range(len(outputs) + 6)]
    sums, a, b = ("{" + ",".join(part) + "}" for part in (registers[:-6], registers[-6:-2], registers[-2:]))
    instruction = f"mma.sync.aligned.m16n8k{depth}.row.col.{result}.{name}.{name}.{result}"
    known = {
        "SUM": word,
        "REGISTERS": str(len(outputs)),
        "WORDS": str(DEPTH * 8 // depth),
        "INSTRUCTION": f'"{instruction} {sums}, {a}, {b}, {sums};"',
        "OUTPUTS": ", ".join(outputs),
    }
    source = KERNEL
    for word, text in known.items():
        source = source.replace(word, text)
    return source


def in_instructions(device, call, format, a, bt, c):
    import torch

    kernel = device.load("chain.cu", {"chain.cu": kernel_source(call, format)}).kernel("chain")
    a, bt = (_tensor(x, format).view(torch.uint8).numpy().tobytes() for x in (a, bt))
    c = c.astype(np.float16 if call == "mma-fp16" else np.float32)
    with device.alloc(len(a)) as left, device.alloc(len(bt)) as right, device.alloc(c.nbytes) as sums:
        for buffer, data in ((left, a), (right, bt), (sums, c.tobytes())):
            buffer.write(data)
        kernel(SIDE // 8, 32, left, right, sums)
        return np.frombuffer(sums.read(), c.dtype).reshape(c.shape)


def outputs(device, call, format, kind):
    a, bt, c = inputs(call, format, kind)
    return _in_library(call, format, a, bt) if c is None else in_instructions(device, call, format, a, bt, c)


if __name__ == "__main__":
    card = driver.devices()[0]
    found = {".".join((*call, kind)): outputs(card, *call, kind) for call in CALLS for kind in KINDS}
    np.savez_compressed(sys.argv[1], **found)
    print(f"{len(found)} cases on {card.name}")
