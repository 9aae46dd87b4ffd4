"""Which stock CUDA kernels can give other bits on a second run on the same card.

The list follows the documentation of `torch.use_deterministic_algorithms`, by the ATen operators that its
entries reach, and adds the backward pass of fused attention (transformers/cuda/attention_backward.cu).
"""

from typing import Any

import torch
from torch import Tensor

from gpuwitness.features.inspection.precision import is_depthwise

_ORDER = "adds in the order that threads arrive"
_RACE = "keeps whichever write comes last, where indices repeat"
_CURABLE = {
    **dict.fromkeys(("convolution", "convolution_backward"), "cuDNN may choose an algorithm that " + _ORDER),
    **dict.fromkeys(("index_put", "_index_put_impl", "index_copy", "scatter"), _RACE),
    **dict.fromkeys(("index_add", "scatter_add", "scatter_reduce", "attention_backward"), _ORDER),
    **{f"replication_pad{rank}d_backward": _ORDER for rank in (1, 2, 3)},
    "max_pool3d_with_indices_backward": _ORDER,
}
_INCURABLE = {
    **dict.fromkeys(("put", "max_unpool2d", "max_unpool3d"), _RACE),
    **dict.fromkeys(("histc", "bincount", "cumsum", "nll_loss2d_forward", "index_reduce"), _ORDER),
    "median": "gives any index among equal values",
    **{
        f"{name}_backward": _ORDER
        for name in """
            avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d fractional_max_pool2d
            fractional_max_pool3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
            upsample_trilinear3d reflection_pad1d reflection_pad2d reflection_pad3d _ctc_loss _embedding_bag
            grid_sampler_2d grid_sampler_3d""".split()  # noqa: SIM905
    },
}
_MAX_MODE = 2


def _applies(name: str, given: dict[str, Any], out: Tensor) -> bool:
    match name:
        case "convolution" | "convolution_backward":
            if out.dtype is torch.float32 and is_depthwise(given):
                return False
            # A transposed convolution's forward pass is a plain one's backward pass.
            backward = name == "convolution_backward" or given["transposed"]
            return bool(backward and torch.backends.cudnn.enabled and not torch.backends.cudnn.deterministic)
        case "index_put" | "_index_put_impl":
            repeats = any(x is not None and x.dtype is not torch.bool for x in given["indices"])
            return repeats and not given.get("accumulate") and given["values"].numel() > 1
        case "scatter":
            return "src" in given and given["index"].shape[given["dim"] :][:1] not in ((), (1,))
        case "index_add" | "scatter_add" | "cumsum":
            return out.is_floating_point() or out.is_complex()
        case "scatter_reduce" | "index_reduce":
            return out.is_floating_point() and given["reduce"] not in ("amax", "amin")
        case "nll_loss2d_forward":
            return bool(given["reduction"])
        case "bincount":
            return given.get("weights") is not None
        case "median":
            return "dim" in given
        case "_embedding_bag_backward":
            return bool(given["mode"] == _MAX_MODE)
    return True


def why_it_varies(name: str, given: dict[str, Any], out: Tensor) -> str | None:
    name = name.removesuffix("_")
    if (name not in _CURABLE and name not in _INCURABLE) or not _applies(name, given, out):
        return None
    if name in _INCURABLE or given.get("reduce") == "prod":
        return f"{_INCURABLE.get(name, _ORDER)}; PyTorch documents no deterministic form"
    only_warned = name == "attention_backward" and torch.is_deterministic_algorithms_warn_only_enabled()
    if torch.are_deterministic_algorithms_enabled() and not only_warned:
        return None
    return f"{_CURABLE[name]}; torch.use_deterministic_algorithms(True) prevents that"
