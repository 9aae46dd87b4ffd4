"""Pointwise operators and their gradients, casts, ranges and the optimizers."""

import itertools

import numpy as np
import torch
from torch.nn import functional

CASES = {}
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -0.5, 2, 3, -3, 1e-40, 3e38, -88, 90, 2.5, 1e-20]
UNARY = """
    abs neg sign floor ceil trunc round frac sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf erfc erfinv
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh reciprocal sigmoid sinc logit
    square nan_to_num
"""
ACTIVATIONS = """
    relu relu6 gelu silu mish elu selu celu softplus softsign leaky_relu hardtanh hardsigmoid hardswish
    hardshrink softshrink logsigmoid tanhshrink glu
"""
BINARY = """
    add sub rsub mul div remainder fmod copysign fmax fmin maximum minimum atan2 hypot xlogy logaddexp
    logaddexp2 pow
"""
OTHERS = {
    "gelu-tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "elu-scaled": lambda x: functional.elu(x, 0.7),
    "softplus-scaled": lambda x: functional.softplus(x, 0.7, 5),
    "threshold": lambda x: functional.threshold(x, 0.3, 0.7),
    "clamp": lambda x: x.clamp(-0.3, 0.7),
    "round-decimals": lambda x: x.round(decimals=2),
    "logit-eps": lambda x: x.logit(0.01),
    "scalars": lambda x: (0.3 - x) * 0.7 / 1.3 + 0.1,
    "reflected": lambda x: 0.3 / x + 1.7**x,
    **{f"power-{n}": lambda x, n=n: x**n for n in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.7, 5)},
}
OF_TWO = {
    "alpha": lambda x, y: torch.add(x, y, alpha=0.3),
    "lerp": lambda x, y: torch.lerp(x, y, 0.3) + torch.lerp(x, y, 0.8),
    "lerp-each": lambda x, y: torch.lerp(x, y, y.flip(0)),
    "addcmul": lambda x, y: torch.addcmul(x, y, y.flip(0), value=0.3),
    "addcmul-plain": lambda x, y: torch.addcmul(x, y, y.flip(0)),
    "addcdiv": lambda x, y: torch.addcdiv(x, y, y.flip(0), value=0.3),
    "where": lambda x, y: torch.where(x > y, x, y * 2),
    "clamp-each": lambda x, y: x.clamp(-y.abs(), y.abs()),
    "prelu": lambda x, y: functional.prelu(x[None], y),
    "bce": lambda x, y: functional.binary_cross_entropy(x.nan_to_num().sigmoid(), y.nan_to_num().sigmoid()),
    "bce-logits": lambda x, y: functional.binary_cross_entropy_with_logits(x, y, reduction="none"),
    **{
        name: lambda x, y, name=name: getattr(functional, name)(x, y, reduction="none")
        for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div")
    },
}
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"weight_decay": 0.01}),
    "momentum": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.1, "maximize": True}),
    "nesterov": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    "adam": (torch.optim.Adam, {"weight_decay": 0.01}),
    "amsgrad": (torch.optim.Adam, {"amsgrad": True, "maximize": True}),
    "adamw": (torch.optim.AdamW, {"betas": (0.9, 0.95), "weight_decay": 0.1}),
}


def numbers(i, dtype, count=1500):
    """Ordinary ones, then ones of every size, then special ones."""
    wide = np.ldexp(i.random.standard_normal(count // 3), i.random.randint(-30, 30, count // 3))
    values = np.concatenate([i.random.standard_normal(count) * 2, wide, i.random.choice(SPECIAL, 200)])
    return i.of(values.astype(np.float32), dtype, grad=True)


def graded(i, function, dtype, count):
    given = [numbers(i, dtype) for _ in range(count)]
    return i.and_gradients(function(*given), *given)


def trained(i, kind, dtype, scaled=False, **form):
    weights = [i(*shape, dtype=dtype, grad=True) for shape in [(700,), (9, 33), ()]]
    optimizer = OPTIMIZERS[kind][0](weights, 0.03, **OPTIMIZERS[kind][1], **form)
    scaler = torch.amp.GradScaler("cuda", 1000.0, growth_interval=2, enabled=scaled)
    for step in range(5):
        optimizer.zero_grad()
        spoilt = np.inf if scaled and step == 2 else 1
        scaler.scale(sum((x * i(*x.shape, dtype=dtype) * spoilt).sum() for x in weights)).backward()
        if not scaled:
            torch.nn.utils.clip_grad_norm_(weights, 9.0)
        scaler.step(optimizer)
        scaler.update()
    return weights, [x for state in optimizer.state.values() for x in state.values() if x.dim()]


def casts(i, dtype):
    x, whole = numbers(i, dtype).detach(), (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)
    return [x.to(t) for t in (*TYPES.values(), *whole)], i.integers(-(2**40), 2**40, 500).to(dtype)


def ranges(dtype):
    options = {"dtype": dtype, "device": "cuda"}
    return [
        torch.arange(0.3, 70, 0.17, **options),
        torch.arange(300, **options),
        torch.linspace(-0.3, 7.1, 201, **options),
        torch.logspace(-1, 2.1, 100, **options),
    ]


ONE = {name: getattr(torch, name) for name in UNARY.split()}
ONE |= {name: getattr(functional, name) for name in ACTIVATIONS.split()} | OTHERS
TWO = {name: getattr(torch, name) for name in BINARY.split()} | OF_TWO
for name, dtype in TYPES.items():
    for count, functions in enumerate([ONE, TWO], 1):
        for kind, function in functions.items():
            CASES[f"{kind}/{name}"] = lambda i, f=function, t=dtype, n=count: graded(i, f, t, n)
    CASES[f"lgamma/{name}"] = lambda i, t=dtype: numbers(i, t).lgamma()
    CASES[f"whole-quotients/{name}"] = lambda i, t=dtype: [
        torch.div(numbers(i, t), other, rounding_mode=mode)
        for mode in ("floor", "trunc")
        for other in (0.3, numbers(i, t))
    ]
    CASES[f"mixed/{name}"] = lambda i, t=dtype: [
        i(9, 8, dtype=t).T * i(9),
        i(9, 8, dtype=t) + i(),
        i(9, 8, dtype=t) / torch.tensor(0.3),
        i(9, 1, dtype=t) - i.integers(-999, 999, 8),
    ]
    CASES[f"casts/{name}"] = lambda i, t=dtype: casts(i, t)
    CASES[f"ranges/{name}"] = lambda i, t=dtype: ranges(t)
    for kind in OPTIMIZERS:
        for form in ({}, {"foreach": False}, {"fused": True}):
            CASES[f"{kind}/{name}/{form}"] = lambda i, k=kind, t=dtype, form=form: trained(i, k, t, **form)
for kind in ("momentum", "adamw"):
    for form in ({}, {"fused": True}):
        CASES[f"scaler/{kind}/{form}"] = lambda i, k=kind, form=form: trained(
            i, k, torch.float32, True, **form
        )
for number, flags in enumerate(itertools.product((False, True), repeat=4)):
    scaled, maximize, decay, nesterov = flags
    settings = {"maximize": maximize, "weight_decay": 0.01 * decay, "nesterov": nesterov, "momentum": 0.9}
    OPTIMIZERS[f"sgd-{number}"] = torch.optim.SGD, settings | {"dampening": 0 if nesterov else 0.1}
    CASES[f"fused-sgd/{flags}"] = lambda i, n=number, s=scaled: trained(
        i, f"sgd-{n}", torch.float32, s, fused=True
    )
CASES["refused/double"] = lambda i: i(5, dtype=torch.float64).exp()
