"""The probes that are about PyTorch's own calls, under its default settings."""

from __future__ import annotations

from array import array

import torch
from torch.nn import functional

from ..core.refusal import Refusal
from .probe import Job, Operands, spread

_IMAGE_SIDE = 16


def on_card(job: Job, batch: list[Operands], index: int) -> bytes:
    if not torch.cuda.is_available():
        raise Refusal("no-torch", "The host's PyTorch cannot use the card.")
    try:
        return multiply(job, batch, torch.device("cuda", index))
    except RuntimeError as error:
        raise Refusal("cuda-error", f"PyTorch failed: {str(error)[:200]}") from None


def multiply(job: Job, batch: list[Operands], device: torch.device) -> bytes:
    call = _linear if job.engine == "linear" else _convolution
    sums = torch.stack([call(job, operands, device) for operands in batch])
    return array("f", sums.float().flatten().tolist()).tobytes()


def _linear(job: Job, operands: Operands, device: torch.device) -> torch.Tensor:
    inputs = _among_zeros(_tensor(job, operands.a, job.rows, device), job.m)
    weight = _among_zeros(_tensor(job, operands.bt, job.columns, device), job.n)
    bias = _among_zeros(_tensor(job, operands.bias, job.columns, device), job.n).flatten()
    return functional.linear(inputs, weight, bias)[spread(job.rows, job.m)][:, spread(job.columns, job.n)]


def _convolution(job: Job, operands: Operands, device: torch.device) -> torch.Tensor:
    """A row of A is the 3 x 3 patch, channel by channel, around one pixel of an image of its own."""
    channels, count = job.k // 9, job.m // _IMAGE_SIDE**2
    patches = _tensor(job, operands.a, job.rows, device).view(job.rows, channels, 3, 3)
    filters = _among_zeros(_tensor(job, operands.bt, job.columns, device), job.n).view(job.n, channels, 3, 3)
    images = patches.new_zeros(count, channels, _IMAGE_SIDE, _IMAGE_SIDE)
    corners = list(zip(spread(job.rows, count), spread(job.rows, _IMAGE_SIDE - 2)))
    for patch, (image, at) in zip(patches, corners):
        images[image, :, at : at + 3, at : at + 3] = patch
    maps = functional.conv2d(images, filters, padding=1)
    return torch.stack([maps[image, spread(job.columns, job.n), at + 1, at + 1] for image, at in corners])


def _tensor(job: Job, codes: bytes, rows: int, device: torch.device) -> torch.Tensor:
    dtype = {"bf16": torch.bfloat16, "tf32": torch.float32}[job.format]
    return torch.frombuffer(bytearray(codes), dtype=dtype).view(rows, -1).to(device)


def _among_zeros(rows: torch.Tensor, count: int) -> torch.Tensor:
    whole = rows.new_zeros(count, rows.shape[1])
    whole[spread(len(rows), count)] = rows
    return whole
