"""The memory-efficient attention in each of its compiled forms, and PyTorch's choice among the back ends."""

import itertools
import random

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

CASES = {}
TYPES = FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def bias_for(inputs, kind, shape, dtype):
    """Its rows are aligned, as the kernel needs."""
    wide = (*shape[:3], -(-shape[3] // 8) * 8)
    if kind == "learnt":
        return inputs(*wide, dtype=dtype)[..., : shape[3]].requires_grad_()
    if kind == "holes":
        hidden = (inputs.random.rand(*wide) < 0.3) | (np.arange(wide[3]) < 70)
        hidden[:, :, 1::5] = True
    else:
        hidden = np.arange(wide[3]) >= inputs.random.randint(1, shape[3] + 1, (shape[0], 1, 1, 1))
    least = torch.finfo(dtype).min if kind == "least" else -np.inf
    return inputs.of(np.where(hidden, least, 0), dtype)[..., : shape[3]].expand(shape)


def add(name, batch, heads, queries, keys, width, dtype, bias=None, spread=1.0, spoil=None, **options):
    def case(inputs):
        q = inputs(batch, queries, heads, width, dtype=dtype, scale=spread)
        k = inputs(batch, keys, heads, width, dtype=dtype)
        v = inputs(batch, keys, heads, options.get("value_width", width), dtype=dtype)
        dy = inputs(*q.shape[:3], v.shape[3], dtype=dtype, scale=options.get("pull", 1.0))
        if spoil:
            which, row, value = spoil
            {"q": q, "k": k, "v": v, "dy": dy}[which][0, row, 0, 3] = value
        learnt = [x.transpose(1, 2).requires_grad_() for x in (q, k, v)]
        added = bias_for(inputs, bias, (batch, heads, queries, keys), dtype) if bias else None
        y, log_sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            *learnt,
            added,
            True,
            options.get("p", 0.0),
            options.get("causal", False),
            scale=options.get("scale"),
        )
        return log_sums, y, torch.autograd.grad(y, learnt + [added] * (bias == "learnt"), dy.transpose(1, 2))

    CASES[name] = case


for dtype in TYPES:
    for keys in (1, 8, 32, 64):
        add(f"small/{dtype}/{keys}", 1, 1, 8, keys, 8, dtype, "learnt")
    for width, p in itertools.product((32, 64, 96, 128, 200), (0.0, 0.1)):
        add(f"even/{dtype}/{width}/{p}", 1, 1, 256, 256, width, dtype, p=p)
        add(f"bias/{dtype}/{width}/{p}", 1, 2, 45, 141, width - 8, dtype, "learnt", p=p)
        add(f"causal/{dtype}/{width}/{p}", 1, 1, 150, 150, width, dtype, causal=True, p=p)
    for bias in ("padding", "least", "holes"):
        add(f"{bias}/{dtype}", 3, 2, 100, 100, 64, dtype, bias, p=0.1)
    add(f"holes/wide/{dtype}", 1, 1, 40, 300, 136, dtype, "holes")
    add(f"sharp/{dtype}", 1, 1, 200, 200, 64, dtype, spread=30.0, causal=True)
    add(f"scale/{dtype}", 1, 1, 70, 70, 16, dtype, causal=True, scale=-0.3)
    for which, value, causal in itertools.product(("q", "k", "v", "dy"), ("inf", "nan"), (False, True)):
        spoil = (which, 100, float(value))
        add(f"spoilt/{dtype}/{which}/{value}/{causal}", 1, 1, 150, 150, 24, dtype, spoil=spoil, causal=causal)
    add(f"large/bert/{dtype}", 8, 12, 128, 128, 64, dtype, "padding", p=0.1, pull=1e-3)
    add(f"large/long/{dtype}", 1, 4, 1024, 1024, 128, dtype, causal=True)
add("overflow", 2, 2, 100, 100, 32, FP16, "padding", pull=15000.0, p=0.1)
add("tiny-gradients", 1, 1, 70, 70, 32, FP32, pull=1e-36)

seeded = random.Random(2)
for number in range(60):
    dtype, queries = TYPES[number % 3], seeded.choice((seeded.randint(1, 40), seeded.randint(1, 200)))
    widths = [16 // dtype.itemsize * seeded.randint(1, seeded.choice((10, 40))) for _ in range(2)]
    add(
        f"random/{number}",
        seeded.randint(1, 2),
        seeded.randint(1, 2),
        queries,
        seeded.choice((queries, seeded.randint(1, 300))),
        widths[0],
        dtype,
        seeded.choice((None, "learnt", "padding")),
        value_width=seeded.choice(widths),
        causal=seeded.random() < 0.4,
        p=seeded.choice((0.0, seeded.random())),
    )


def chosen(name, q, k=None, v=None, mask=None, backends=None, lay=lambda x: x, **options):
    """The shapes of the inputs, and a function that makes the mask."""

    def case(inputs, dtype):
        learnt = [lay(inputs(*shape, dtype=dtype)).requires_grad_() for shape in (q, k or q, v or k or q)]
        given = mask and mask(inputs, dtype)
        usual = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(backends or usual, set_priority=bool(backends)):
            y = attention(*learnt, given, **options)
            with torch.no_grad():
                unlearnt = attention(*learnt, given, **options)
        return unlearnt, inputs.and_gradients(
            y, *learnt, *[given] * (mask is not None and given.requires_grad)
        )

    for dtype in (FP32, BF16):
        CASES[f"choice/{name}/{dtype}"] = lambda inputs, dtype=dtype: case(inputs, dtype)


def seen(*shape):
    return lambda inputs, dtype: inputs.of(inputs.random.rand(*shape) < 0.7)


PLAIN = (2, 3, 20, 16)
chosen("plain", PLAIN, dropout_p=0.2, is_causal=True)
chosen("odd-width", (2, 3, 20, 12), is_causal=True)
chosen("odder-width", (2, 3, 20, 5), scale=0.3)
chosen("unit-width", (2, 3, 20, 1))
chosen("very-wide", (1, 2, 20, 264))
chosen("other-values", PLAIN, PLAIN, (2, 3, 20, 24))
chosen("causal-oblong", PLAIN, (2, 3, 33, 16), is_causal=True)
chosen("one-query", (2, 6, 1, 16), PLAIN, enable_gqa=True)
chosen("grouped", (2, 6, 20, 16), PLAIN, enable_gqa=True, is_causal=True)
chosen("grouped-mask", (2, 6, 20, 16), PLAIN, mask=seen(2, 1, 20, 20), enable_gqa=True)
chosen("ungrouped-mask", PLAIN, mask=seen(2, 1, 20, 20), enable_gqa=True)
chosen("one-key-head", PLAIN, (2, 1, 20, 16))
chosen("one-key-batch", PLAIN, (1, 3, 20, 16))
chosen("three-axes", (3, 20, 16), dropout_p=0.1, is_causal=True)
chosen("no-keys", PLAIN, (2, 3, 0, 16))
chosen("columns", PLAIN, lay=lambda x: x.mT.contiguous().mT)
chosen("slices", (2, 20, 3, 48), lay=lambda x: x[..., 16:32].transpose(1, 2))
chosen("mask-rows", PLAIN, mask=seen(20, 20), dropout_p=0.1)
chosen("mask-keys", PLAIN, (2, 3, 24, 16), mask=seen(2, 1, 1, 24))
chosen("mask-heads", PLAIN, mask=seen(3, 20, 20))
chosen("mask-turned", PLAIN, mask=lambda inputs, dtype: inputs(20, 20, dtype=dtype).T)
chosen("mask-learnt", PLAIN, mask=lambda inputs, dtype: inputs(1, 3, 20, 20, dtype=dtype, grad=True))
chosen("mask-and-causal", PLAIN, mask=seen(20, 20), is_causal=True)
chosen("only-math", PLAIN, backends=[SDPBackend.MATH], dropout_p=0.1)
chosen("efficient-first", PLAIN, backends=[SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION])
