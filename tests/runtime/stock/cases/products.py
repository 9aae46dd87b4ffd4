"""Products in each type and layout, with the single-row and the unaligned ones."""

import itertools

import torch
from torch.nn import functional

CASES = {}
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "f32": torch.float32}
LAYERS = [
    (64, 64, 64),
    (256, 384, 128),
    (40, 16, 24),
    (128, 8, 256),
    (16, 2, 768),
    (33, 65, 47),
    (64, 1001, 96),
]
LAYERS += [(1, 256, 256), (1, 1536, 576), (1, 100, 2048), (4, 64, 512), (2048, 64, 64), (9, 1, 300)]


def layer(i, name, rows, outputs, inputs, biased):
    torch.backends.cuda.matmul.allow_tf32 = name == "tf32"
    shapes = [(rows, inputs), (outputs, inputs), *[(outputs,)] * biased]
    given = [i(*shape, dtype=TYPES[name], grad=True) for shape in shapes]
    return i.and_gradients(functional.linear(*given), *given)


def others(i, name, kind):
    torch.backends.cuda.matmul.allow_tf32 = name == "tf32"
    a, b, c = (i(*shape, dtype=TYPES[name]) for shape in [(3, 24, 40), (3, 40, 32), (3, 24, 32)])
    return {
        "bmm": lambda: [a @ b, b.mT @ a.mT, a @ b[:1].expand_as(b)],
        "baddbmm": lambda: [torch.baddbmm(c, a, b), torch.baddbmm(c, a, b, alpha=0.3, beta=0.7)],
        "addmm": lambda: [torch.addmm(c[0], a[0], b[0], alpha=0.3, beta=beta) for beta in (0, 0.7)],
        "mv": lambda: [a[0] @ b[0, :, 0], torch.addmv(c[0, :, 0], a[0], a[1, 0])],
        "dot": lambda: a[0, 0] @ a[0, 1],
        "outer": lambda: [a[..., :1] @ b[:, :1], a[..., :1] @ (0 * b[:, :1]), a[0, :, :1] @ (0 * b[0, :1])],
        "shifted": lambda: a[0, :, 1:33] @ b[0, 3:35],
        "empty": lambda: [
            a[0, :, :0] @ b[0, :0],
            a[0, :0] @ b[0],
            torch.addmm(c[0], a[0, :, :0], b[0, :0], beta=0.3),
        ],
    }[kind]()


for name in TYPES:
    for shape, biased in itertools.product(LAYERS, (False, True)):
        CASES[f"layer/{name}/{shape}/{biased}"] = lambda i, n=name, s=shape, b=biased: layer(i, n, *s, b)
    for kind in ("bmm", "baddbmm", "addmm", "mv", "dot", "outer", "shifted", "empty"):
        CASES[f"{kind}/{name}"] = lambda i, n=name, k=kind: others(i, n, k)
CASES["large/vocabulary"] = lambda i: layer(i, "bf16", 256, 50_257, 768, False)
CASES["refused/double"] = lambda i: i(4, 4, dtype=torch.float64) @ i(4, 4, dtype=torch.float64)
