"""Fits native/stock/special_tables.h to a card's special-function unit.

With a card and CuPy: python benchmarks/special_tables.py > native/stock/special_tables.h
With --check, it holds the CPU's model to the card on all 2^32 inputs of each function.

Each function is a quadratic in each of 64 or 128 rows. Its result is cut, not rounded, so every output
bounds the row's constant from both sides. Only one pair of slope and curve leaves room between the bounds.
"""

import itertools
import sys
from typing import NamedTuple

import numpy as np

FRACTION_BITS = 40
BIAS_BITS = 14


class Shape(NamedTuple):
    rows: int
    slope_shift: int
    curve_shift: int
    first: float
    """The least argument of one period."""
    periods: int = 1


SHAPES = {
    "ex2": Shape(64, 2, 2, 0),
    "lg2": Shape(64, 2, 3, 1),
    "rcp": Shape(128, 1, 1, 1),
    "rsqrt": Shape(128, 0, 2, 1, periods=2),
    "sin": Shape(64, 3, 3, 0),
}


def short_square(x):
    """A 17-bit number's square, without the partial products below 2^19."""
    high = x >> 9
    return (high * high >> 1) + sum((x >> i & 1) * (high >> 9 - i) for i in range(2, 9))


def fit_row(outputs, shape, skip):
    """The slope, the curve, and the least and greatest constant."""
    offset = np.arange(len(outputs))
    square = short_square(offset * (2**17 // len(outputs)))[skip:]
    offset, outputs = offset[skip:] << shape.slope_shift, outputs[skip:]
    square = square << shape.curve_shift
    least = (outputs.astype(float) * 2**FRACTION_BITS).astype(np.int64)
    step = np.maximum(
        np.spacing(outputs).astype(float) * 2**FRACTION_BITS, 16 if shape == SHAPES["lg2"] else 1
    )
    most = least + step.astype(np.int64) - 1
    terms = np.stack([np.ones(len(offset)), offset, square], 1)
    _, slope, curve = np.rint(np.linalg.lstsq(terms[::7], (least + most)[::7] / 2, rcond=None)[0]).astype(int)
    for i, j in itertools.product((0, -1, 1), repeat=2):
        rest = (slope + i) * offset + (curve + j) * square
        if (low := (least - rest).max()) <= (high := (most - rest).min()):
            return int(slope + i), int(curve + j), int(low), int(high)
    raise SystemExit("No quadratic gives this row.")


def table(name, outputs):
    shape = SHAPES[name]
    # The unit treats the first argument of a period apart: its result is a power of two, or zero.
    rows = [fit_row(row, shape, int(i == 0)) for i, row in enumerate(outputs.reshape(shape.rows, -1))]
    biases = np.arange(2**BIAS_BITS)
    for _, _, low, high in rows:
        biases = biases[(biases - low) % 2**BIAS_BITS <= high - low]
    bias = int(biases[len(biases) // 2])
    starts = [((high - bias) >> BIAS_BITS << BIAS_BITS >> 8) % 2**32 for _, _, _, high in rows]
    assert all(-(2**18) <= slope < 2**18 and -(2**12) <= curve < 2**12 for slope, curve, _, _ in rows)
    bends = [(slope << 13 | curve % 2**13) % 2**32 for slope, curve, _, _ in rows]

    def listed(words):
        lines = (", ".join(f"0x{word:08X}" for word in words[i : i + 8]) for i in range(0, len(words), 8))
        return "    {" + ",\n     ".join(lines) + "},\n"

    head = f"constexpr Quadratics<{shape.rows}> {name}_table = {{\n"
    return f"{head}{listed(starts)}{listed(bends)}    {bias}, {shape.slope_shift}, {shape.curve_shift}}};\n"


def header(outputs):
    return (
        "// Written by benchmarks/special_tables.py from an H100's outputs. See special_unit.h.\n\n"
        + "\n".join(table(name, each) for name, each in outputs.items())
    )


def one_period(name):
    import cupy

    shape = SHAPES[name]
    steps = cupy.arange(shape.periods << 23, dtype=cupy.int32)
    x = (steps + 0x3F800000).view(cupy.float32) if shape.first else steps.astype(cupy.float32) / 2**23
    code = f'asm("{name}.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));'
    if name == "sin":
        # The card first multiplies by 1 / 2 pi, towards zero. This is the least angle that reaches the step.
        code = "x = __fdiv_ru(x / 4, 0.15915493667125701904f);" + code
    return cupy.ElementwiseKernel("float32 a", "float32 y", "float x = a;" + code)(x).get()


def wrong_outputs(name):
    import cupy
    import torch

    from gpuwitness.runtime.operators.stock.folds import value
    from gpuwitness.runtime.operators.stock.formulas import function

    code = f"""float y; asm("{name}.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(__int_as_float(first + i)));
        wrong = __float_as_int(y) != ours;"""
    differs = cupy.ElementwiseKernel("int32 ours, int32 first", "bool wrong", code)
    words, wrong = torch.arange(1 << 24, dtype=torch.int32), 0
    for first in range(-(2**31), 2**31, len(words)):
        ours = value(function(f"u_{name}"), (words + first).view(torch.float32))
        wrong += int(differs(cupy.asarray(ours.view(torch.int32).numpy()), first).sum())
    return wrong


if __name__ == "__main__" and sys.argv[1:] == ["--check"]:
    counts = {name: wrong_outputs(name) for name in SHAPES}
    print(f"Wrong outputs of 2^32: {counts}")
    sys.exit(any(counts.values()))
elif __name__ == "__main__":
    print(header({name: one_period(name) for name in SHAPES}), end="")
