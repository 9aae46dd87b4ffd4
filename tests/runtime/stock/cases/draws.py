"""Dropout and the card's draws. Past 270,336 numbers an H100's threads each take several."""

import itertools

import torch
from torch.nn import functional

CASES = {}
TYPES = (torch.float32, torch.bfloat16, torch.float16)
LAYOUTS = {
    "rows": lambda x: x,
    "turned": lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "gaps": lambda x: x[:, 1:, ::2],
    "turned-gaps": lambda x: x.permute(2, 0, 1)[::2],
    **{f"offset-{n}": lambda x, n=n: x.flatten()[n : n + 256].view(4, 8, 8) for n in (1, 2, 4)},
}


def dropped(inputs, x, p=0.1):
    return inputs.and_gradients(functional.dropout(x.requires_grad_(), p), x)


def empty(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def own_generator():
    return torch.Generator("cuda").manual_seed(2**63 + 12345)


FILLS = {
    "uniform": lambda x: x.uniform_(),
    "uniform-range": lambda x: x.uniform_(-0.3, 1.7),
    "normal": lambda x: x.normal_(),
    "normal-moved": lambda x: x.normal_(0.3, 0.02),
    "log-normal": lambda x: x.log_normal_(0.1, 0.7),
    "exponential": lambda x: x.exponential_(0.3),
    "geometric": lambda x: x.geometric_(0.03),
    "cauchy": lambda x: x.cauchy_(0.2, 1.3),
    "bernoulli": lambda x: x.bernoulli_(0.3),
    "bernoulli-each": lambda x: x.bernoulli_(torch.rand(x.shape[-1], device="cuda")),
    "bernoulli-alike": lambda x: x.bernoulli_(torch.rand_like(x)),
    "random": lambda x: x.random_(),
    "random-range": lambda x: x.random_(-5, 100),
    "random-from": lambda x: x.random_(3, None),
}

for dtype in TYPES:
    for layout, lay in LAYOUTS.items():
        CASES[f"dropout/{layout}/{dtype}"] = lambda i, lay=lay, t=dtype: dropped(
            i, lay(i(4, 10, 12, dtype=t))
        )
    for n in (1, 6, 1001, 1002, 1004, 600_002, 1_200_001, 1_200_004, 2_400_000):
        CASES[f"dropout/{n}/{dtype}"] = lambda i, n=n, t=dtype: dropped(i, i(n, dtype=t), 1 / (2 + n % 7))
    CASES[f"dropout/special/{dtype}"] = lambda i, t=dtype: dropped(
        i, i.of([float("inf"), float("nan"), -0.0, 1e-40, -3e38, 6e4] * 8, t), 0.5
    )
    CASES[f"dropout/gradient-layouts/{dtype}"] = lambda i, t=dtype: [
        torch.ops.aten.native_dropout_backward(dy, i.of(i.random.rand(2, 3, 4, 5) < 0.5), 1.3)
        for dy in (
            i(2, 4, 5, 3, dtype=t).permute(0, 3, 1, 2),
            i(2, 3, 5, 4, dtype=t).mT,
            i(5, dtype=t).expand(2, 3, 4, 5),
        )
    ]
    CASES[f"dropout/ends/{dtype}"] = lambda i, t=dtype: [
        [dropped(i, i(9, dtype=t), p) for p in (0, 1)],
        [torch.native_dropout(i(9, dtype=t), p, train) for p, train in ((1, True), (0.5, False), (0, None))],
        functional.dropout(i(9, dtype=t), 0.5, training=False),
        functional.dropout(empty(0, 3, dtype=t), 0.5),
    ]
    CASES[f"dropout/others/{dtype}"] = lambda i, t=dtype: [
        functional.dropout(i(50, dtype=t), 0.3, inplace=True),
        functional.dropout2d(i(4, 6, 3, 3, dtype=t), 0.3),
        functional.alpha_dropout(i(50, dtype=t), 0.3, training=True),
    ]
    CASES[f"factories/{dtype}"] = lambda i, t=dtype: [
        torch.rand(3, 5, dtype=t, device="cuda"),
        torch.randn(3, 5, dtype=t, device="cuda", generator=own_generator()),
        torch.randn_like(i(3, 5, dtype=t).T),
        torch.randint_like(i(3, 5, dtype=t), 9),
        torch.bernoulli(i.of(i.random.rand(5, 7), t).T),
        torch.bernoulli(i(5, 7, dtype=t).T, 0.4),
        torch.rand(0, dtype=t, device="cuda"),
    ]
    CASES[f"normal-each/{dtype}"] = lambda i, t=dtype: [
        torch.normal(i(5, 7, dtype=t).T, 0.3),
        torch.normal(0.3, i.of(i.random.rand(5, 7), t).T),
        torch.normal(i(5, 1, dtype=t), i.of(i.random.rand(7), t)),
        torch.normal(0.3, 2.0, (4, 4), dtype=t, device="cuda"),
    ]
    CASES[f"multinomial/{dtype}"] = lambda i, t=dtype: [
        torch.multinomial(i.of(i.random.rand(*shape), t), 1) for shape in ((9,), (4, 50257))
    ]
    CASES[f"multinomial/several/{dtype}"] = lambda i, t=dtype: torch.multinomial(
        i.of(i.random.rand(3, 40), t), 5
    )
    for (name, fill), layout in itertools.product(FILLS.items(), list(LAYOUTS)[:4]):
        CASES[f"{name}/{layout}/{dtype}"] = lambda i, f=fill, lay=LAYOUTS[layout], t=dtype: f(
            lay(empty(4, 10, 12, dtype=t))
        )

for name, fill in FILLS.items():
    CASES[f"{name}/long"] = lambda i, fill=fill: fill(empty(1_200_001))
    CASES[f"large/{name}"] = lambda i, fill=fill: fill(empty(30_000_000))
for dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
    CASES[f"whole/{dtype}"] = lambda i, t=dtype: [
        empty(700, dtype=t).random_(),
        empty(700, dtype=t).random_(2),
        empty(700, dtype=t).random_(0, None),
        empty(700, dtype=t).bernoulli_(0.6),
    ]
for low, high in ((0, 50257), (-9, 2**28 - 10), (0, 2**28), (-(2**62), 2**63 - 1), (-(2**63), None)):
    CASES[f"whole/{low}/{high}"] = lambda i, a=low, b=high: empty(600_001, dtype=torch.int64).random_(a, b)
for n in (0, 1, 2, 5, 100, 1000, 20_000, 30_083, 30_084, 100_000):
    CASES[f"randperm/{n}"] = lambda i, n=n: [
        torch.randperm(n, device="cuda") for _ in range(60 if n < 200 else 4)
    ]
CASES["randperm/int32"] = lambda i: torch.randperm(
    99, dtype=torch.int32, device="cuda", generator=own_generator()
)
CASES["far-offset"] = lambda i: [
    torch.rand(1_200_001, device="cuda", generator=own_generator().set_offset(2**34 - 4)),
]
CASES["refused/float64"] = lambda i: empty(5, dtype=torch.float64).normal_()
