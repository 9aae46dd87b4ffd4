"""The precision that stock PyTorch lets a card of Ampere's design or later give each product."""

import collections
from typing import Any

import torch
from torch import Tensor

from gpuwitness.features.inspection.origins import Cause, Origin, Origins
from gpuwitness.features.inspection.result import Share

_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}
_FACTORS = ("q", "weight", "mat2", "batch2", "self")


def is_depthwise(given: dict[str, Any]) -> bool:
    """ConvParams in ATen/native/Convolution.cpp: cuDNN gets these only with their channels last."""
    x, weight = given["input"], given["weight"]
    channels_last = any(each.stride(1) == 1 and not each.is_contiguous() for each in (x, weight))
    return bool(1 < given["groups"] == x.shape[1] and not given["transposed"] and not channels_last)


def _family(name: str, given: dict[str, Any], origin: Origin) -> str:
    if name.startswith("attention"):
        return "attention"
    if name.startswith("convolution"):
        return "depthwise convolution" if is_depthwise(given) else "convolution"
    if origin.recurrent:
        return "recurrent layer"
    return "matrix-vector product" if name in ("mv", "addmv") else "matrix product"


class Precisions:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self.products: collections.Counter[Any] = collections.Counter()
        self.reduced: collections.Counter[Any] = collections.Counter()

    def note(self, name: str, given: dict[str, Any], origin: Origin, multiply_adds: int) -> None:
        dtype = next(given[key].dtype for key in (*_FACTORS, *given) if isinstance(given.get(key), Tensor))
        precision, family = _NAMES.get(dtype, str(dtype).removeprefix("torch.")), _family(name, given, origin)
        library = {"matrix product": "matmul", "convolution": "conv", "recurrent layer": "rnn"}.get(family)
        if library and not torch.backends.cudnn.enabled:
            library = "matmul"
        cause = Cause(f"tensors of {dtype}")
        if precision == "fp32" and library:
            allowed, cause = self._origins.switch(library)
            precision = "tf32" if allowed else "fp32"
        elif precision in ("bf16", "fp16"):
            cause = origin.autocast or cause
            switches = ["fp16 accumulation"] * (precision == "fp16") + [f"{precision} sums"]
            reasons = [reason for allowed, reason in map(self._origins.switch, switches) if allowed]
            if library == "matmul" and reasons:
                self.reduced[precision, family, origin.line, *reasons[0]] += multiply_adds
        self.products[precision, family, origin.line, *cause] += multiply_adds

    def rows(self, counts: collections.Counter[Any]) -> tuple[Share, ...]:
        total = self.products.total()
        return tuple(Share(*key, count, count / total) for key, count in counts.most_common())  # type: ignore[call-arg]
