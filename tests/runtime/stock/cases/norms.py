"""Layer, RMS, group and batch norm, forward and backward."""

import math

import numpy as np
import torch
from torch.nn import functional

CASES = {}
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
ROWS = [(1, 1), (3, 4), (5, 7), (40, 36), (63, 128), (64, 130), (127, 64), (128, 33), (255, 32), (256, 96)]
ROWS += [(700, 20), (9, 515), (12, 768), (4, 1027), (3, 4096), (2, 5001), (66_000, 4)]
GROUPS = [
    ((2, 6, 5), 3),
    ((3, 8, 7, 9), 2),
    ((2, 4, 24, 25), 4),
    ((5, 12), 3),
    ((130, 6), 2),
    ((140, 4, 3), 2),
]
GROUPS += [((2, 1100), 2), ((2, 1040, 2), 2), ((4, 64, 8, 8), 32)]
BATCHES = [(2, 3), (50, 7), (300, 40), (9000, 4), (5, 4, 6), (20, 3, 7, 7), (9, 4, 12, 12), (3, 2, 30, 30)]
BATCHES += [(16, 8, 16, 16), (4, 5, 1, 1), (6, 1, 9), (2, 3, 4, 5, 6)]
LAYOUTS = {
    "rows": lambda x: x,
    "last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "gaps": lambda x: torch.stack([x, x], -1)[..., 1],
}


def around(i, shape, dtype, offset=0):
    values = (i.random.standard_normal(math.prod(shape) + offset) * 2 + 1).astype(np.float32)
    return i.of(values, dtype)[offset:].view(shape)


def affine(i, shape, dtype):
    """Each choice of weight and bias, with those that take gradients."""
    weight, bias = i(*shape, dtype=dtype, grad=True), i(*shape, dtype=dtype, grad=True)
    return [(weight, bias, [weight, bias]), (weight, None, [weight]), (None, bias, [bias]), (None, None, [])]


def layer(i, shape, dtype, offset=0, dims=1, choices=4):
    x, found = around(i, shape, dtype, offset).requires_grad_(), []
    for weight, bias, learned in affine(i, shape[-dims:], dtype)[:choices]:
        y, *statistics = torch.native_layer_norm(x, shape[-dims:], weight, bias, 1e-5)
        found += [statistics, i.and_gradients(y, x, *learned)]
    return found


def rms(i, shape, dtype, offset=0, weight_type=None):
    x = around(i, shape, dtype, offset).requires_grad_()
    weight = i(shape[-1], dtype=weight_type or dtype, grad=True)
    return [
        i.and_gradients(functional.rms_norm(x, shape[-1:], weight, 1e-6), x, weight),
        i.and_gradients(functional.rms_norm(x, shape[-1:]), x),
    ]


def group(i, shape, groups, dtype, lay=LAYOUTS["rows"]):
    x, found = lay(around(i, shape, dtype)).requires_grad_(), []
    for weight, bias, learned in affine(i, shape[1:2], dtype):
        y = functional.group_norm(x, groups, weight, bias)
        found.append(i.and_gradients(y, x, *learned) if weight is not None or bias is None else y)
    return torch.native_group_norm(
        x.contiguous(), None, None, *shape[:2], math.prod(shape[2:]), groups, 1e-5
    ), found


def batch(i, shape, dtype, lay, training, own_type=torch.float32, cudnn=False):
    x, found = lay(around(i, shape, dtype)).requires_grad_(), []
    (weight, bias, learned), dy = affine(i, shape[1:2], own_type)[0], i(*shape, dtype=dtype)
    running = [i(shape[1], dtype=own_type), i.of(i.random.rand(shape[1]).astype(np.float32), own_type)]
    with torch.backends.cudnn.flags(enabled=cudnn, deterministic=True):
        y = functional.batch_norm(x, *running, weight, bias, training)
        for gradient, wanted in [
            (lay(dy), [x, *learned]),
            (dy, [x, *learned]),
            (lay(dy), learned),
            (lay(dy), [x]),
        ]:
            found.append(torch.autograd.grad(y, wanted, gradient, retain_graph=True))
        bare = functional.batch_norm(x, *([None, None] if training else running), training=training)
    return y, running, found, i.and_gradients(bare, x)


def extreme(i, dtype):
    x = i.random.standard_normal((6, 6, 8)).astype(np.float32)
    x[0, 0], x[1, 1, 3], x[2, 2, 0], x[3, 3], x[4, 4], x[5, 5] = 0, np.nan, np.inf, 1e-30, 3e20, -0.0
    x = i.of(x, dtype, grad=True)
    ys = [f(x, shape) for f in (functional.layer_norm, functional.rms_norm) for shape in [(8,), (6, 8)]]
    ys += [functional.layer_norm(x[..., 1:], (7,)), functional.group_norm(x, 6), functional.instance_norm(x)]
    return [i.and_gradients(y, x) for y in ys]


for name, dtype in TYPES.items():
    some = slice(None, None, 1 if name == "f32" else 2)
    for shape in ROWS[some]:
        CASES[f"layer/{name}/{shape}"] = lambda i, s=shape, t=dtype: layer(
            i, s, t, choices=1 if s[0] > 999 else 4
        )
        CASES[f"rms/{name}/{shape}"] = lambda i, s=shape, t=dtype: rms(i, s, t)
    CASES[f"layer/{name}/shifted"] = lambda i, t=dtype: layer(i, (9, 768), t, offset=1)
    CASES[f"layer/{name}/planes"] = lambda i, t=dtype: layer(i, (2, 3, 6, 10), t, dims=2)
    CASES[f"layer/{name}/empty"] = lambda i, t=dtype: layer(i, (0, 8), t)
    CASES[f"rms/{name}/shifted"] = lambda i, t=dtype: rms(i, (9, 768), t, offset=1)
    CASES[f"extreme/{name}"] = lambda i, t=dtype: extreme(i, t)
    for shape, groups in GROUPS[some]:
        CASES[f"group/{name}/{shape}"] = lambda i, s=shape, g=groups, t=dtype: group(i, s, g, t)
    for layout in ("last", "gaps"):
        CASES[f"group/{name}/{layout}"] = lambda i, t=dtype, lay=LAYOUTS[layout]: group(
            i, (2, 8, 5, 6), 4, t, lay
        )
    for shape in BATCHES[some]:
        for layout, lay in LAYOUTS.items():
            for training in (True, False)[: 2 if shape[0] < 30 else 1]:
                CASES[f"batch/{name}/{shape}/{layout}/{training}"] = (
                    lambda i, s=shape, t=dtype, lay=lay, training=training: batch(i, s, t, lay, training)
                )
    CASES[f"batch/{name}/narrow"] = lambda i, t=dtype: [
        batch(i, (6, 4, 5, 5), t, lay, training, t) for lay in LAYOUTS.values() for training in (True, False)
    ]
    for shape in [(50, 7), (5, 4, 6), (9, 4, 12, 12), (2, 3, 4, 5, 6)]:
        for layout in ("rows", "last"):
            for training in (True, False):
                CASES[f"default/{name}/{shape}/{layout}/{training}"] = (
                    lambda i, s=shape, t=dtype, lay=LAYOUTS[layout], training=training: batch(
                        i, s, t, lay, training, cudnn=True
                    )
                )

CASES["rms/mixed"] = lambda i: rms(i, (20, 256), torch.bfloat16, weight_type=torch.float32)
for name in ("f32", "bf16"):
    CASES[f"large/layer/{name}"] = lambda i, t=TYPES[name]: layer(i, (2, 1024, 768), t, choices=2)
    CASES[f"large/rms/{name}"] = lambda i, t=TYPES[name]: rms(i, (2048, 2048), t)
    CASES[f"large/group/{name}"] = lambda i, t=TYPES[name]: group(i, (4, 128, 32, 32), 32, t)
    for layout in ("rows", "last"):
        CASES[f"large/batch/{name}/{layout}"] = lambda i, t=TYPES[name], lay=LAYOUTS[layout]: batch(
            i, (32, 64, 28, 28), t, lay, True
        )
CASES["refused/double"] = lambda i: functional.layer_norm(i(3, 4, dtype=torch.float64), (4,))
