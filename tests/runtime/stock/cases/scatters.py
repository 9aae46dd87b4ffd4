"""Embeddings' gradients and scatters, with few and with many writes to one place."""

import numpy as np
import torch
from torch.nn import functional

CASES = {}
TYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def embedding(count, rows, width, dtype, **options):
    def case(i):
        weight = i(rows, width, dtype=dtype, grad=True)
        return i.and_gradients(functional.embedding(i.integers(0, rows, count), weight, **options), weight)

    return case


def odd(i, *shape, dtype):
    """With zeros of both signs, infinities and NaNs."""
    values = i.random.standard_normal(shape).astype(np.float32)
    chosen = i.random.rand(*shape) < 0.3
    values[chosen] = i.random.choice([0.0, -0.0, -0.0, np.inf, -np.inf, np.nan, 1e-39], chosen.sum())
    return i.of(values, dtype)


def turned(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def scatters(make, count, rows, width):
    def at(i, *shape):
        return i.integers(0, rows, *shape)

    def both(f):
        return lambda i: [f(i, lay(make(i, 3, rows, width))) for lay in (torch.clone, turned)]

    def by_places(operator):
        return both(
            lambda i, x: [
                operator(x, 1, at(i, 3, count, width), make(i, 3, count, width)),
                operator(x, -2, at(i, 2, count, 1), make(i, 3, count + 1, width)),
                operator(x[0], 0, at(i, count, 1).expand(count, width), make(i, count, width)),
                operator(x[1, :, 0], 0, at(i, count), make(i, count)),
            ]
        )

    def put(accumulate):
        return both(
            lambda i, x: [
                x.index_put((i.integers(-3, 3, count), at(i, count)), make(i, count, width), accumulate),
                x.index_put((i.integers(0, 3, count),), make(i, rows, width), accumulate),
                x.index_put((i.of(i.random.rand(3, rows) < 0.5),), make(i, width), accumulate),
                x.index_put((i.of(i.random.rand(3, rows, width) < 0.5),), make(i, 1)[0], accumulate),
                torch.ops.aten.index_put(x, [None, at(i, count)], make(i, 3, count, width), accumulate),
                torch.ops.aten.index_put(
                    x,
                    [i.integers(0, 3, count), None, i.integers(0, width, count)],
                    make(i, count, rows),
                    accumulate,
                ),
            ]
        )

    def gradient(f):
        return lambda i: i.and_gradients(f(i, x := make(i, 3, rows, width).requires_grad_()), x)

    return {
        "index_put": put(False),
        "index_put-accumulate": put(True),
        "index_add": both(lambda i, x: x.index_add(1, at(i, count), make(i, 3, count, width))),
        "index_add-alpha": both(
            lambda i, x: x.index_add_(1, at(i, count).int(), make(i, 3, count, width), alpha=0.3)
        ),
        "index_copy": both(lambda i, x: x.index_copy(1, at(i, count), make(i, 3, count, width))),
        "scatter": by_places(torch.scatter),
        "scatter_add": by_places(torch.scatter_add),
        "scatter_reduce-sum": by_places(lambda *given: torch.scatter_reduce(*given, "sum")),
        "scatter_reduce-mean": by_places(
            lambda *given: torch.scatter_reduce(*given, "mean", include_self=False)
        ),
        "gather-gradient": gradient(lambda i, x: x.gather(1, at(i, 3, count, width))),
        "index_select-gradient": gradient(lambda i, x: x.index_select(1, at(i, count))),
        "index-gradient": gradient(lambda i, x: x[:, at(i, count, 2)]),
    }


for name, dtype in TYPES.items():
    for count, rows, width in [(1, 3, 5), (70, 4, 33), (3072, 50, 8), (3073, 50, 8), (5000, 900, 20)]:
        CASES[f"embedding/{name}/{count}"] = embedding(count, rows, width, dtype)
        CASES[f"embedding-padded/{name}/{count}"] = embedding(count, rows, width, dtype, padding_idx=1)
        CASES[f"embedding-by-frequency/{name}/{count}"] = embedding(
            count, rows, width, dtype, scale_grad_by_freq=True
        )
    CASES[f"embedding-odd/{name}"] = lambda i, dtype=dtype: [
        torch.ops.aten.embedding_dense_backward(odd(i, n, 9, dtype=dtype), i.integers(0, n, n), n, -1, False)
        for n in (40, 3100)
    ]
    for shape in [(150, 2, 1), (9, 6, 5), (90, 2, 32), (40, 5, 33)][:: 3 if name == "fp16" else 1]:
        for kind, case in scatters(lambda i, *shape, dtype=dtype: i(*shape, dtype=dtype), *shape).items():
            CASES[f"{kind}/{name}/{shape}"] = case
    for shape in [(6, 9, 1), (6, 9, 4), (6, 9, 40)][: 1 if name == "fp16" else 3]:
        for kind, case in scatters(
            lambda i, *shape, dtype=dtype: odd(i, *shape, dtype=dtype), *shape
        ).items():
            CASES[f"{kind}-odd/{name}/{shape}"] = case
for kind, case in scatters(lambda i, *shape: i.integers(-99, 2**40, *shape), 20, 4, 3).items():
    if "gradient" not in kind and "alpha" not in kind:
        CASES[f"{kind}/int64"] = case
CASES["large/embedding/2048"] = embedding(2048, 50257, 768, torch.float32)
CASES["large/embedding/16384"] = embedding(16384, 65, 384, torch.float32)
