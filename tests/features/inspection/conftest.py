import textwrap

import pytest

import gpuwitness

pytest.importorskip("torch")

HEAD = "import torch, math; from torch import nn; from torch.nn import functional as F"
TAIL = "w = torch.ones(1, device='cuda', requires_grad=True); w.sum().backward(); torch.optim.SGD([w]).step()"


@pytest.fixture
def write(tmp_path):
    """A body's first line is line 2 of train.py, and an optimizer takes a step after it."""

    def write(body):
        path = tmp_path / "train.py"
        path.write_text("\n".join([HEAD, textwrap.dedent(body).strip(), TAIL]))
        return path

    return write


@pytest.fixture
def look(write):
    return lambda body: gpuwitness.inspect(write(body))
