"""Each of the 59 calls in a step of examples/training/resnet.py, a ResNet-18, and a few of other kinds."""

import torch
from torch.nn import functional

CASES = {}
LAYERS = [(3, 64, 64, 7, 2), *[(64, 64, 16, 3, 1)] * 4]
for width, side in ((128, 8), (256, 4), (512, 2)):
    LAYERS += [(width // 2, width, 2 * side, size, 2) for size in (3, 1)] + [(width, width, side, 3, 1)] * 3


def call(i, way, inputs, outputs, side, size, stride, dtype=torch.float32, layout=torch.contiguous_format):
    x = i(16, inputs, side, side, dtype=dtype).contiguous(memory_format=layout).requires_grad_(way == "input")
    weight = i(outputs, inputs, size, size, dtype=dtype, grad=way == "weight")
    if way == "forward":
        return functional.conv2d(x, weight, None, stride, size // 2)
    dy, wanted = (
        i(16, outputs, side // stride, side // stride, dtype=dtype),
        [way == "input", way == "weight", False],
    )
    how = [stride] * 2, [size // 2] * 2, [1, 1], False, [0, 0], 1
    return torch.ops.aten.convolution_backward(dy, x.detach(), weight.detach(), None, *how, wanted)


def biased(i, dtype):
    given = [i(*shape, dtype=dtype, grad=True) for shape in [(4, 3, 32, 32), (64, 3, 8, 8), (64,)]]
    return i.and_gradients(functional.conv2d(*given, stride=8), given[2])


for number, layer in enumerate(LAYERS):
    for way in ("forward", "weight", "input")[: 3 if number else 2]:
        again = "large/" * (layer in LAYERS[:number])
        CASES[f"{again}resnet/{number}/{way}"] = lambda i, way=way, layer=layer: call(i, way, *layer)
for way in ("forward", "weight", "input"):
    for layout in (torch.contiguous_format, torch.channels_last):
        CASES[f"bf16/{layout}/{way}"] = lambda i, w=way, f=layout: call(
            i, w, 32, 64, 8, 3, 1, torch.bfloat16, f
        )
for dtype in (torch.float32, torch.bfloat16):
    CASES[f"patches/{dtype}"] = lambda i, t=dtype: biased(i, t)
