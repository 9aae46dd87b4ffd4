"""Operators that move numbers, on odd layouts and on every kind of special value."""

import numpy as np
import torch
from torch.nn import functional

CASES = {}
SPECIAL = [0, 0x80000000, 0x7F800000, 0xFF800000, 0x7FC00000, 0xFFC10000, 0x7F810000, 0x00010000]
LAYOUTS = {
    "rows": lambda x: x,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "turned": lambda x: x.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0),
    "gaps": lambda x: torch.stack([x, x], -1)[..., 1],
}


def numbers(inputs, dtype):
    bits = inputs.random.standard_normal((3, 8, 4, 6)).astype(np.float32).view(np.uint32)
    bits.flat[inputs.random.choice(bits.size, 32, replace=False)] = SPECIAL * 4
    codes = bits.view(np.int32) if dtype == torch.float32 else (bits >> 16).astype(np.uint16).view(np.int16)
    return inputs.of(codes).view(dtype)


def mask(inputs, *shape):
    return inputs.of(inputs.random.rand(*shape) < 0.5)


MOVES = {
    "cat": lambda i, x: [torch.cat([x, x], dim) for dim in range(4)] + [torch.stack([x, x], 2)],
    "cat-mixed": lambda i, x: torch.cat([x, numbers(i, torch.float16), x.new_empty(0)], 1),
    "fill": lambda i, x: [x.clone().fill_(v) for v in (0.1, -0.0, float("nan"), x[0, 0, 0, 0], i())],
    "factories": lambda i, x: [torch.full_like(x, 0.3), x.new_ones(3), torch.eye(3, 4, device="cuda")],
    "flip": lambda i, x: [x.flip(0), x.flip(1, 3), x.rot90(1, (2, 3))],
    "roll": lambda i, x: [x.roll(2), x.roll(1, 1), x.roll((1, -2), (0, 3))],
    "triangles": lambda i, x: [
        x.tril(),
        x.triu(1),
        x.clone().tril_(-1),
        torch.tril_indices(4, 5, device="cuda"),
    ],
    "gather": lambda i, x: [x.gather(1, i.integers(0, 8, 3, 5, 4, 2)), x.take(i.integers(-9, 99, 4, 3).T)],
    "index": lambda i, x: [
        x[i.integers(-3, 3, 5)],
        x[:, i.integers(0, 8, 2, 3).T],
        x[mask(i, 3, 8)],
        x[[0, 2], :, 1],
    ],
    "index-select": lambda i, x: [x.index_select(dim, i.integers(0, 3, 20)) for dim in range(4)],
    "masked": lambda i, x: [x.masked_select(mask(i, 4, 6)), x.masked_scatter(mask(i, 4, 6), x)],
    "nonzero": lambda i, x: [x.nonzero(), torch.nonzero_static(x, size=600)],
    "index-fill": lambda i, x: [x.index_fill(1, i.integers(0, 8, 3), v) for v in (0.3, i())],
    "scatter-value": lambda i, x: x.scatter(1, i.integers(0, 8, 3, 2, 4, 6), 0.7),
    "repeat": lambda i, x: [x.repeat(1, 2, 1, 1), x.repeat_interleave(i.integers(0, 3, 8), 1)],
    "pad": lambda i, x: [
        functional.pad(y, [1, 2] * dims, mode)
        for mode in ("constant", "reflect", "replicate", "circular")
        for y, dims in ((x[0], 1), (x, 2), (x, 3))
    ],
    "unfold": lambda i, x: [functional.unfold(x, 3, padding=1), x.unfold(1, 3, 2).contiguous()],
    "pixel-shuffle": lambda i, x: functional.pixel_shuffle(x, 2),
    "pixel-unshuffle": lambda i, x: functional.pixel_unshuffle(x, 2),
    "channel-shuffle": lambda i, x: functional.channel_shuffle(x, 2) if x.stride(0) > x.stride(3) else x,
    "search": lambda i, x: [
        search(x.contiguous(), i.of([-np.inf, -1, 0, 0, 1, np.inf], x.dtype), right=right)
        for search in (torch.bucketize, lambda x, edges, right: torch.searchsorted(edges, x, right=right))
        for right in (False, True)
    ],
}

for name, move in MOVES.items():
    for layout, lay in LAYOUTS.items():
        for dtype in (torch.float32, torch.bfloat16):
            CASES[f"{name}/{layout}/{dtype}"] = lambda i, m=move, lay=lay, t=dtype: m(i, lay(numbers(i, t)))

for dtype in (torch.float32, torch.bfloat16, torch.int64):
    for name in ("unique", "unique_consecutive"):
        for more in (False, True):
            CASES[f"{name}/{more}/{dtype}"] = lambda i, name=name, more=more, t=dtype: getattr(torch, name)(
                i.of(i.random.randint(-3, 4, (9, 7)), t).T, return_inverse=more, return_counts=more
            )
CASES["refused/unique-nan"] = lambda i: i.of([float("nan"), 1.0, float("nan")]).unique()
