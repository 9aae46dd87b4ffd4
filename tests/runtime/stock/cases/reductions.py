"""Sums, norms, moments, extremes and scans, on seeded shapes and layouts."""

import math

import numpy as np
import torch

CASES = {}
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "f64": torch.float64}
SIZES = [
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    12,
    16,
    31,
    32,
    33,
    64,
    100,
    127,
    128,
    130,
    256,
    515,
    768,
    1024,
    2050,
    5001,
    16384,
]
ODD = [0.0, -0.0, 0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 3e38]


def scattered(i, dtype, make, most=40_000):
    """A tensor with any order of strides, and perhaps gaps, an offset or repeated elements."""
    random = i.random
    while math.prod(shape := [int(n) for n in random.choice(SIZES, random.randint(1, 5))]) > most:
        pass
    cuts = [(random.randint(4), random.randint(1, 3)) if random.rand() < 0.2 else (0, 1) for _ in shape]
    whole = [skip + size * step for size, (skip, step) in zip(shape, cuts, strict=True)]
    offset = random.randint(9) * (random.rand() < 0.4)
    x = i.of(make(random, math.prod(whole) + offset), dtype)[offset:].view(whole)
    x = x[tuple(slice(skip, None, step) for skip, step in cuts)]
    if random.rand() < 0.1:
        x = x.narrow(random.randint(x.dim()), 0, 1).expand(shape)
    return x.permute(*random.permutation(x.dim()).tolist()) if random.rand() < 0.5 else x


def normal(random, count):
    return random.standard_normal(count).astype(np.float32)


def near_one(random, count):
    return 1 + normal(random, count) / 128


def with_nans(random, count):
    return np.where(random.rand(count) < 0.2, np.float32("nan"), normal(random, count))


def ties(random, count):
    return random.choice(np.float32([0.0, -0.0, 0.0, -0.0, random.choice([-1, 1])]), count)


def odd(random, count):
    return np.where(random.rand(count) < 0.02, random.choice(np.float32(ODD), count), normal(random, count))


def norms(*powers):
    return lambda x, dims, keep: [torch.linalg.vector_norm(x, power, dims, keep) for power in powers]


def places(x, dims, keep):
    along = [f(x, dims[0], keep) for f in (torch.max, torch.min, torch.argmax, torch.argmin)]
    return along, x.argmax(), x.argmin()


def moments(x, dims, keep):
    return [
        torch.var_mean(x, dims, keepdim=keep),
        torch.std_mean(x, dims, keepdim=keep, correction=0),
        x.var(dims, keepdim=keep, correction=1.5),
        x.std(dims, keepdim=keep),
    ]


REDUCTIONS = {
    "sum": (60, normal, lambda x, dims, keep: [x.sum(dims, keep), x.sum()]),
    "sum-as": (8, normal, lambda x, dims, keep: [x.sum(dims, keep, dtype=t) for t in TYPES.values()]),
    "mean": (12, normal, lambda x, dims, keep: [x.mean(dims, keep), x.mean()]),
    "mean-as": (6, normal, lambda x, dims, keep: [x.mean(dims, keep, dtype=t) for t in TYPES.values()]),
    "nansum": (8, with_nans, lambda x, dims, keep: [x.nansum(dims, keep), x.nansum(dtype=torch.float32)]),
    "prod": (10, near_one, lambda x, dims, keep: [x.prod(dims[0], keep), x.prod(dtype=torch.float32)]),
    "norm": (14, normal, norms(2, 1, 0, math.inf, -math.inf)),
    "var": (16, near_one, moments),
    "amax": (8, ties, lambda x, dims, keep: [x.amax(dims, keep), x.amin(dims, keep), x.max(), x.min()]),
    "aminmax": (6, ties, lambda x, dims, keep: [x.aminmax(dim=dims[0], keepdim=keep), x.aminmax()]),
    "argmax": (4, ties, places),
    "any": (2, ties, lambda x, dims, keep: [x.any(dims, keep), x.all(dims, keep), x.count_nonzero(dims)]),
    "odd-sum": (
        3,
        odd,
        lambda x, dims, keep: [f(x, dims, keep) for f in (torch.sum, torch.mean, torch.nansum)],
    ),
    "odd-norm": (3, odd, norms(2, 1, 0, math.inf, -math.inf)),
    "odd-var": (3, odd, moments),
    "odd-amax": (3, odd, lambda x, dims, keep: [x.amax(dims), x.amin(dims), x.aminmax(dim=dims[0])]),
    "odd-argmax": (3, odd, places),
    "cumsum": (12, normal, lambda x, dims, keep: x.cumsum(dims[0])),
    "cumprod": (6, near_one, lambda x, dims, keep: torch.stack([x, x]).cumprod(dims[0] + 1)),
    "cummax": (3, odd, lambda x, dims, keep: [x.cummax(dims[0]), x.cummin(dims[0])]),
    "cummax-ties": (2, ties, lambda x, dims, keep: [x.cummax(dims[0]), x.cummin(dims[0])]),
}
WITHOUT_DOUBLES = {
    "power-norm": (6, normal, norms(3, 0.5, -1.5, -2)),
    "logsumexp": (4, odd, lambda x, dims, keep: x.logsumexp(dims, keep)),
    "logcumsumexp": (5, odd, lambda x, dims, keep: torch.stack([x, x]).logcumsumexp(dims[0] + 1)),
}


def seeded(make, reduce, dtype):
    def case(i):
        x = scattered(i, dtype, make)
        dims = i.random.permutation(x.dim())[: i.random.randint(1, x.dim() + 1)].tolist()
        return reduce(x, dims, bool(i.random.randint(2)))

    return case


def shaped(shape, dims, dtype, offset=0, only_sum=False):
    def case(i):
        x = i(math.prod(shape) + offset, dtype=dtype)[offset:].view(shape)
        more = [] if only_sum else [x.mean(dims), torch.var_mean(x, dims), norms(2)(x, dims, False)]
        return x.sum(dims), more

    return case


def each_norm(i, dtype, sizes):
    xs = [i(size, dtype=dtype) for size in sizes] + [i(6, 50, dtype=dtype).T, i(4001, dtype=dtype)[1:]]
    found = [torch._foreach_norm(xs, power) for power in (2, 1, 0, math.inf, -math.inf)]
    gaps = [*xs, i(600, dtype=dtype)[::2]]
    wide = [] if dtype == torch.float64 else torch._foreach_norm(xs, 2, torch.float32)
    return found, wide, torch._foreach_max(xs), torch._foreach_norm(gaps), torch._foreach_max(gaps)


def empty(i, dtype):
    x = i(0, 3, dtype=dtype)
    found = [
        f(x, dim) for f in (torch.sum, torch.mean, torch.prod, torch.nansum, torch.cumsum) for dim in (0, 1)
    ]
    return (
        found,
        x.norm(),
        torch.var_mean(x, 0),
        x.amax(1),
        x.max(1),
        torch._foreach_norm([x, i(4, dtype=dtype)]),
    )


def single(i, dtype):
    x = i(dtype=dtype)
    found = [
        f(x, 0) for f in (torch.sum, torch.mean, torch.prod, torch.var, torch.amax, torch.max, torch.cumsum)
    ]
    return found, x.cumprod(0), x.norm(), torch.linalg.vector_norm(i(5, 1, dtype=dtype, scale=1e-25), 2, 1)


for name, dtype in TYPES.items():
    for kind, (count, make, reduce) in (REDUCTIONS | ({} if name == "f64" else WITHOUT_DOUBLES)).items():
        for number in range(count if name == "f32" else -(-count // 3)):
            CASES[f"{kind}/{name}/{number}"] = seeded(make, reduce, dtype)
    # Sums across blocks.
    for shape, dims in [
        ((300_001,), 0),
        ((2, 140_000), 1),
        ((9000, 12), 0),
        ((70_000, 3), 0),
        ((3, 2100, 32), 1),
    ]:
        CASES[f"blocks/{name}/{shape}"] = shaped(shape, dims, dtype, offset=len(shape) % 2)
    CASES[f"foreach/{name}"] = lambda i, t=dtype: each_norm(i, t, [1, 7, 2048, 2050, 65536, 70_001, 140_000])
    CASES[f"empty/{name}"] = lambda i, t=dtype: empty(i, t)
    CASES[f"single/{name}"] = lambda i, t=dtype: single(i, t)
    CASES[f"trace/{name}"] = lambda i, t=dtype: i(200, 150, dtype=t).trace()
    for size in (2, 5, 17, 600, 8192, 50_257):
        CASES[f"cumsum-row/{name}/{size}"] = lambda i, t=dtype, n=size: i(n, dtype=t).cumsum(0)
    for size in (2, 3, 5, 7):
        CASES[f"cumprod-row/{name}/{size}"] = lambda i, t=dtype, n=size: i(n, dtype=t).cumprod(0)
    CASES[f"cumsum-tall/{name}"] = lambda i, t=dtype: i(9000, 3, dtype=t).cumsum(1)
    CASES[f"odd-foreach/{name}"] = lambda i, t=dtype: [
        (torch._foreach_max(xs), [torch._foreach_norm(xs, power) for power in (1, 2, math.inf)])
        for xs in [[i.of(make(i.random, n), t) for make in (odd, ties) for n in (3, 50, 400, 3000, 3001)]]
    ]

for name in ("f32", "bf16"):
    for shape, dims in [
        ((2048, 768), 0),
        ((2048, 3072), 0),
        ((2, 1024, 768), (0, 1)),
        ((16384, 768), 0),
        ((2048, 768), 1),
        ((64, 50_257), 1),
        ((64, 50_257), 0),
        ((32, 64, 28, 28), (0, 2, 3)),
        ((9_000_001,), 0),
    ]:
        CASES[f"large/{name}/{shape}/{dims}"] = shaped(shape, dims, TYPES[name])
CASES["large/foreach"] = lambda i: each_norm(i, torch.float32, [768, 768 * 3072, 50_257 * 768])
CASES["large/cumsum"] = lambda i: i(2_500_000).cumsum(0)
# Offsets past 2^31 bytes make the card reduce in pieces.
for dims in [(0,), (1,), (0, 1)]:
    CASES[f"large/pieces/{dims}"] = lambda i, dims=dims: [
        (x.sum(dims), x.mean(dims), x.var(dims))
        for x in [torch.empty(601, 1 << 20, device="cuda")[:, :1000].copy_(i(601, 1000))]
    ]
CASES["integers"] = lambda i: [
    (
        x.sum(1, dtype=torch.float32),
        x.mean(0, dtype=torch.float32),
        x.sum(),
        x.argmax(1),
        x.cumsum(1),
        x.nansum(),
    )
    for x in [i.integers(-(10**8), 10**8, 30, 300)]
]
CASES["refused/cumprod-row"] = lambda i: i(100_000).cumprod(0)
CASES["refused/complex"] = lambda i: torch.view_as_complex(i(9, 2)).sum()
