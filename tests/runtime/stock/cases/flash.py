"""FlashAttention-2 in each of its compiled forms. The float32 log-sums show orders that outputs hide."""

import itertools
import random

import torch

CASES = {}
BF16, FP16 = torch.bfloat16, torch.float16


def add(name, batch, heads, queries, keys, width, dtype=BF16, groups=1, spread=1.0, spoil=None, **options):
    def case(inputs):
        q = inputs(batch, queries, heads * groups, width, dtype=dtype, scale=spread)
        k, v = (inputs(batch, keys, heads, width, dtype=dtype) for _ in range(2))
        dy = inputs(*q.shape, dtype=dtype, scale=options.get("pull", 1.0))
        if spoil:
            which, row, value = spoil
            {"q": q, "k": k, "v": v, "dy": dy}[which][0, row, 0, 3] = value
        q, k, v = (x.transpose(1, 2).requires_grad_() for x in (q, k, v))
        y, log_sums, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
            q, k, v, options.get("p", 0.0), options.get("causal", False), scale=options.get("scale")
        )
        return log_sums, y, torch.autograd.grad(y, (q, k, v), dy.transpose(1, 2))

    CASES[name] = case


for width, dtype, causal, p in itertools.product(
    (32, 64, 96, 128, 160, 192, 224, 256), (BF16, FP16), (False, True), (0.0, 0.1)
):
    # Up to these lengths no split is worth while.
    n = 256 if width <= 64 or p else 128 if width <= 128 else 64
    for form, cut, narrower in (("even", 0, 0), ("ragged", 19, 0), ("narrow", 7, 8)):
        shape = (1, 1, n - cut, n - cut, width - narrower, dtype)
        add(f"{form}/{width}/{dtype}/{causal}/{p}", *shape, causal=causal, p=p)
        if not p:
            n_split = 512 if width <= 64 else 256
            shape = (1, 1, n_split - cut if causal else 64 - cut, n_split - cut, width - narrower, dtype)
            add(f"split/{form}/{width}/{dtype}/{causal}", *shape, causal=causal)
            shape = (2, 36, 256 - cut, 256 - cut, width - narrower, dtype)
            if width > 64:
                add(f"large/unsplit/{form}/{width}/{dtype}/{causal}", *shape, causal=causal)

for width, keys in itertools.product((32, 64, 96, 128, 256), (700, 3000, 9000)):
    add(f"decode/{width}/{keys}", 1, 2, 1, keys, width, groups=1 + keys % 7, causal=keys == 700)
add("decode/many-splits", 1, 1, 3, 30000, 32, FP16)
add("decode/short", 3, 2, 1, 50, 64, groups=4)
add("decode/dropout", 3, 2, 1, 50, 64, groups=4, p=0.5)
add("shared-buffers", 11, 6, 40, 520, 16)
add("one-buffer", 12, 11, 20, 300, 8, p=0.3)
add("sharp", 1, 2, 300, 300, 64, spread=30.0, causal=True)
add("sharp/dropout", 1, 2, 300, 300, 64, spread=30.0, causal=True, p=0.2)
add("sharp/fp16", 1, 2, 300, 300, 64, FP16, spread=8.0, causal=True, pull=1e-4)
add("tiny-gradients", 1, 2, 150, 150, 32, causal=True, pull=1e-37)
add("overflow", 1, 2, 150, 150, 32, FP16, causal=True, pull=15000.0, p=0.1)
for scale, causal in itertools.product((0.0, -0.2, 3.0), (False, True)):
    add(f"scale/{scale}/{causal}", 1, 1, 150, 150, 32, causal=causal, scale=scale)
for which, value, causal in itertools.product(("q", "k", "v", "dy"), ("inf", "nan"), (False, True)):
    for n, p in ((200, 0.1), (300, 0.0)):
        spoil = (which, 100, float(value))
        add(f"spoilt/{which}/{value}/{causal}/{n}", 1, 1, n, n, 40, FP16, spoil=spoil, causal=causal, p=p)

seeded = random.Random(1)
for number in range(50):
    queries = seeded.choice((seeded.randint(1, 40), seeded.randint(1, 300)))
    add(
        f"random/{number}",
        seeded.randint(1, 3),
        seeded.randint(1, 2),
        queries,
        seeded.choice((queries, seeded.randint(1, 400))),
        8 * seeded.choice((seeded.randint(1, 8), seeded.randint(1, 32))),
        seeded.choice((BF16, FP16)),
        groups=seeded.choice((1, 1, 2, 5)),
        causal=seeded.random() < 0.5,
        p=seeded.choice((0.0, seeded.random())),
    )

add("large/gpt-2", 2, 12, 1024, 1024, 64, causal=True, pull=1e-4)
add("large/gpt-2/dropout", 2, 12, 1024, 1024, 64, causal=True, p=0.1, pull=1e-4)
add("large/llama", 1, 2, 2048, 2048, 128, groups=4, causal=True)
add("large/uneven-splits", 1, 3, 1500, 1500, 64, causal=True)
add("large/one-key-head", 1, 1, 200, 200, 64, groups=71, causal=True)
