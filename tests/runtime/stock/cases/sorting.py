"""Sorts and selections among many ties, at sizes on both sides of each change of kernel."""

import numpy as np
import torch

CASES = {}


def tied(i, *shape, dtype):
    values = i.random.randint(-3, 4, shape).astype(np.float32)
    if dtype.is_floating_point:
        chosen = i.random.rand(*shape) < 0.1
        values[chosen] = i.random.choice([-0.0, np.inf, -np.inf, np.nan], chosen.sum())
    return i.of(values, dtype)


def sorts(size, dtype, stable):
    def case(i):
        x = tied(i, 3, size, dtype=dtype)
        return [
            [y.sort(dim=dim, descending=down, stable=stable) for down in (False, True)]
            for y, dim in ((x, 1), (x.T, 0), (x.T.contiguous(), 0), (x[0, ::2], 0))
        ]

    return case


def greatest(rows, size, k, dtype, ordered):
    def case(i):
        x = tied(i, rows, size, dtype=dtype)
        return [x.topk(k, 1, True, ordered), x.topk(k, 1, False, ordered), x.T.topk(k, 0, True, ordered)]

    return case


for name, dtype in {"float32": torch.float32, "bf16": torch.bfloat16, "int64": torch.int64}.items():
    for size in (1, 5, 17, 32, 33, 128, 129, 1025, 4096, 4097):
        for stable in (False, True):
            CASES[f"sort/{name}/{size}/{'stable' if stable else 'any'}"] = sorts(size, dtype, stable)
    for shape in [
        (9, 8, 1),
        (9, 8, 2),
        (4, 64, 8),
        (3, 300, 32),
        (3, 300, 50),
        (2, 5000, 200),
        (1, 50257, 50),
    ]:
        for ordered in (False, True):
            CASES[f"topk/{name}/{shape}/{'sorted' if ordered else 'any'}"] = greatest(*shape, dtype, ordered)
    CASES[f"topk/{name}/many"] = greatest(900, 900, 5, dtype, True)
    CASES[f"topk/{name}/long"] = greatest(1, 120000, 5000, dtype, True)
