"""Pooling, with ties, infinities and windows that overlap or overhang."""

import numpy as np
import torch
from torch.nn import functional

CASES = {}
LAYOUTS = {"rows": torch.contiguous_format, "channels-last": torch.channels_last}
POOLS = {
    "max": lambda x: functional.max_pool2d(x, 3, 2, 1, return_indices=True),
    "max-apart": lambda x: functional.max_pool2d(x, 2, return_indices=True),
    "max-dense": lambda x: functional.max_pool2d(x, (4, 3), (1, 2), (2, 0), (1, 2), True, True),
    "max-line": lambda x: functional.max_pool1d(x[0], 3, 1, return_indices=True),
    "max-plane": lambda x: functional.max_pool2d(x[0], 3, 1, return_indices=True),
    "average": lambda x: [functional.avg_pool2d(x, 3, 2, 1)],
    "average-apart": lambda x: [functional.avg_pool2d(x, 2)],
    "average-inside": lambda x: [functional.avg_pool2d(x, (5, 3), (1, 2), (2, 1), True, False)],
    "average-overhang": lambda x: [functional.avg_pool2d(x, 4, 3, 1, True)],
    "average-divisor": lambda x: [functional.avg_pool2d(x[0], 3, 1, divisor_override=7)],
    "average-line": lambda x: [functional.avg_pool1d(x[0], 3, 1)],
}
# Their gradients use atomics, so PyTorch refuses them under deterministic algorithms.
FORWARD = {
    "adaptive-average": lambda x: [functional.adaptive_avg_pool2d(x, size) for size in [(3, 4), (13, 2)]],
    "adaptive-max": lambda x: functional.adaptive_max_pool2d(x, (3, 4), return_indices=True),
    "max-volume": lambda x: functional.max_pool3d(x[None].contiguous(), 3, 2, 1, return_indices=True),
}


def numbers(i, shape, dtype, odd):
    values = i.random.standard_normal(shape).astype(np.float32)
    if odd:
        values = i.random.choice([-np.inf, -0.0, 0.0, 1.0, np.nan], shape, p=[0.6, 0.2, 0.1, 0.08, 0.02])
    return i.of(values.astype(np.float32), dtype)


def case(pool, dtype, layout, odd, backward):
    def run(i):
        x = numbers(i, (2, 5, 11, 14), dtype, odd).contiguous(memory_format=layout).requires_grad_(backward)
        found = pool(x)
        return found, backward and torch.autograd.grad(found[0], x, numbers(i, found[0].shape, dtype, odd))

    return run


for name, pool in (POOLS | FORWARD).items():
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for laid, layout in LAYOUTS.items():
            for odd in (False, True):
                title = f"{name}/{str(dtype)[6:]}/{laid}{'/odd' * odd}"
                CASES[title] = case(pool, dtype, layout, odd, name in POOLS)
