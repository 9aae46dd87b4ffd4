"""Softmax in each of its kernels, and the losses that follow it."""

import math

import numpy as np
import torch
from torch.nn import functional

CASES = {}
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
WIDTHS = [1, 2, 5, 17, 32, 65, 256, 1000, 1024, 1025, 1028, 2048, 2049, 2056, 4099, 8200, 9216, 9217, 9224]
WIDTHS += [12_248, 12_256, 12_272, 24_504, 24_512, 24_544, 30_522, 50_257, 50_304]
SPATIAL = [
    (2, 10, 7),
    (2, 63, 5),
    (1, 64, 64),
    (2, 100, 3),
    (1, 700, 2),
    (1, 3000, 10),
    (1, 70, 65),
    (3, 4, 1100),
]


def shifted(i, shape, dtype, offset, scale=1.0):
    return i(math.prod(shape) + offset, dtype=dtype, scale=scale)[offset:].view(shape)


def both(i, shape, dim, dtype, offset=0, to=None):
    x = shifted(i, shape, dtype, offset, 3.0).requires_grad_()
    ys = [f(x, dim, dtype=to) for f in (torch.softmax, torch.log_softmax)]
    return [(y, torch.autograd.grad(y, x, shifted(i, shape, y.dtype, offset))) for y in ys]


def extreme(i, width, dtype):
    x = i.random.standard_normal((6, width)).astype(np.float32) * 40
    x[0], x[1, 1:], x[2, 3], x[3, 2], x[4, ::2] = -np.inf, -np.inf, np.nan, np.inf, -np.inf
    x = i.of(x, dtype, grad=True)
    found = [f(x, 1) for f in (torch.softmax, torch.log_softmax, torch.ops.aten._safe_softmax)]
    return [i.and_gradients(y, x) for y in found]


def loss(i, shape, dtype, function=functional.nll_loss, ignored=0.2, **options):
    classes, dims = shape[min(1, len(shape) - 1)], shape[:1] + shape[2:] if len(shape) > 1 else ()
    x, weight = i(*shape, dtype=dtype, grad=True), i.of(i.random.rand(classes).astype(np.float32), dtype)
    target = i.of(
        np.where(i.random.rand(*dims) < ignored, -100, i.random.randint(0, classes, dims, np.int64))
    )
    return [
        i.and_gradients(function(x, target, each, reduction=reduction, **options), x)
        for reduction in (("none", "mean", "sum") if len(shape) < 3 else ("none",))
        for each in (None, weight)
    ]


def language(i, rows, width):
    x = i(rows, width, dtype=torch.bfloat16, scale=2.0, grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        y = functional.cross_entropy(x, i.integers(-1, width, rows), ignore_index=-1)
    return y, torch.autograd.grad(y, x)


for name, dtype in TYPES.items():
    for width in WIDTHS:
        rows = max(3, min(40, 30_000 // width))
        CASES[f"rows/{name}/{width}"] = lambda i, s=(rows, width), t=dtype: both(i, s, 1, t)
    for width in (1500, 4096, 10_000):
        CASES[f"shifted/{name}/{width}"] = lambda i, n=width, t=dtype: both(i, (3, n), -1, t, offset=3)
    for shape in SPATIAL:
        CASES[f"spatial/{name}/{shape}"] = lambda i, s=shape, t=dtype: both(i, s, 1, t)
    for width in (9, 3000, 10_001):
        CASES[f"extreme/{name}/{width}"] = lambda i, n=width, t=dtype: extreme(i, n, t)
    CASES[f"turned/{name}"] = lambda i, t=dtype: [
        i.and_gradients(f(x.permute(2, 0, 1), dim), x)
        for x in [i(5, 70, 9, dtype=t, grad=True)]
        for f in (torch.softmax, torch.log_softmax)
        for dim in range(3)
    ]
    CASES[f"single/{name}"] = lambda i, t=dtype: [
        both(i, (), 0, t),
        both(i, (0, 3), 1, t),
        both(i, (3, 0), 1, t),
    ]
    for shape in [
        (7,),
        (0, 4),
        (1, 5),
        (15, 5),
        (100, 9),
        (730, 3),
        (1460, 3),
        (2048, 4),
        (20_000, 2),
        (3, 4, 5, 6),
    ]:
        CASES[f"nll/{name}/{shape}"] = lambda i, s=shape, t=dtype: loss(i, s, t)
    for shape in [(7,), (9, 4)]:
        CASES[f"nll-ignored/{name}/{shape}"] = lambda i, s=shape, t=dtype: loss(i, s, t, ignored=1)
    for shape in [(300, 10), (4, 6, 9)]:
        for smoothing in (0.0, 0.1):
            CASES[f"cross-entropy/{name}/{shape}/{smoothing}"] = lambda i, s=shape, t=dtype, e=smoothing: (
                loss(i, s, t, functional.cross_entropy, label_smoothing=e)
            )
    CASES[f"cross-entropy-soft/{name}"] = lambda i, t=dtype: [
        i.and_gradients(functional.cross_entropy(x, i(50, 10, dtype=t).softmax(1), label_smoothing=0.1), x)
        for x in [i(50, 10, dtype=t, grad=True)]
    ]

for name in ("f16", "bf16"):
    for shape in [
        (9, 100),
        (5, 1024),
        (5, 1025),
        (5, 1536),
        (4, 2048),
        (3, 4096),
        (3, 4099),
        (2, 30_000),
        (2, 90, 4),
    ]:
        CASES[f"widened/{name}/{shape}"] = lambda i, s=shape, t=TYPES[name]: both(
            i, s, 1, t, to=torch.float32
        )
CASES["widened/f16/shifted"] = lambda i: both(i, (3, 4096), 1, torch.float16, 3, torch.float32)
CASES["language"] = lambda i: language(i, 512, 256)
CASES["large/language"] = lambda i: language(i, 256, 50_257)
CASES["large/attention"] = lambda i: both(i, (12, 512, 512), -1, torch.float32)
CASES["refused/double"] = lambda i: i(3, 4, dtype=torch.float64).softmax(1)
