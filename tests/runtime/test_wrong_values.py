"""Corners in which the pinned operators give PyTorch's value, and autocast's table against its header."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as f

from gpuwitness.runtime.backends.cpu import Cpu
from gpuwitness.runtime.device import autocast, virtual_device


def softplus_gradient(t):
    x = t([1.0, 0.25]).requires_grad_()
    return torch.autograd.grad(f.softplus(x, threshold=0.5).sum(), x)[0]


VALUES = {
    "softplus in fp16": lambda t: f.softplus(t([12.0, 15.0]).half()),
    "softplus gradient": softplus_gradient,
    "sin of large": lambda t: t([1e10, 1e12, 1e15, 1e20]).sin(),
    "cos of large": lambda t: t([1e10, 1e12, 1e15, 1e20]).cos(),
    "cumsum to long": lambda t: t([0.6, 0.6, 0.6]).cumsum(0, dtype=torch.long),
    "sum to long": lambda t: t([0.6, 0.6, 0.6]).sum(dtype=torch.long),
    "any over no dims": lambda t: t([1, 0]).any(dim=()),
    "all over no dims": lambda t: t([1, 0]).all(dim=()),
    "transposed conv": lambda t: f.conv_transpose1d(
        t([[[1.0, 2.0]]]), t([[[1.0, 1.0]]]), dilation=2, output_padding=1
    ),
    "gather of a scalar": lambda t: t(3.0).gather(0, t(0)),
}
POLICY_OF = {
    "LOWER_PRECISION_FP": "lower",
    "FP32": "float32",
    "FP32_SET_OPT_DTYPE": "float32 unless told",
    "DIFFERENT_REDISPATCH_SIGNATURE": "float32 unless told",
    "PROMOTE": "widest",
}


@pytest.mark.parametrize("name", VALUES)
def test_a_corner_has_pytorchs_value(name):
    with virtual_device(Cpu("hopper")):
        ours = VALUES[name](lambda values: torch.tensor(values, device="cuda")).cpu()
    torch.testing.assert_close(ours, VALUES[name](torch.tensor))


@pytest.mark.parametrize(
    ("weights", "count", "message"), [([float("nan"), 1.0], 1, "nan"), ([0.5, 0.5], 5, "cannot sample")]
)
def test_multinomial_refuses_what_pytorch_does(weights, count, message):
    with virtual_device(Cpu("hopper")), pytest.raises(RuntimeError, match=message):
        torch.multinomial(torch.tensor(weights, device="cuda"), count)


def test_autocasts_table_is_that_of_pytorchs_header():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    due = {"binary_cross_entropy": "refused"}
    for macro, body in re.findall(r"#define AT_FORALL_(?!DEPRECATED_)(\w+)\(_\)(.*)", header):
        plain = [".".join(filter(None, each)) for each in re.findall(r"\b_\((\w+)(?:, (\w+))?\)", body)]
        due |= dict.fromkeys([*plain, *re.findall(r'"([\w.]+)"', body)], POLICY_OF[macro])
    major, minor = map(int, torch.__version__.split(".")[:2])
    assert autocast.policies((major, minor)) == due
