"""CUDA's autocast policy (ATen/autocast_mode.h), fixed here so that torch cannot move it."""

import functools
from typing import Any

import torch
from torch import Tensor

from gpuwitness.runtime import torch_shim

_POLICY = {
    "lower": """conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input conv_transpose3d.input
        convolution addmm matmul einsum mm mv linalg_vecdot linear baddbmm bmm
        scaled_dot_product_attention""",
    "float32": """erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt pow.Tensor_Scalar pow.Tensor_Tensor
        pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm cosine_similarity nll_loss
        nll_loss2d kl_div l1_loss smooth_l1_loss huber_loss mse_loss binary_cross_entropy_with_logits
        logsumexp""",
    "float32 unless told": """prod prod.dim_int softmax.int log_softmax.int cumsum linalg_vector_norm sum
        sum.dim_IntList""",
    "widest": """addcdiv addcmul dot index_put tensordot scatter_add""",
}
_CAST = {torch.float32, torch.bfloat16, torch.float16}


def _eligible(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in _CAST and not x.is_cpu


def _as(dtype: torch.dtype, values: Any) -> Any:
    return [x.to(dtype) if _eligible(x) else _as(dtype, x) if type(x) in (list, tuple) else x for x in values]


def _cast(op: torch_shim.Op, policy: str, told_at: int, *args: Any, **kwargs: Any) -> Any:
    with torch_shim.no_function_modes(), torch_shim.outside_autocast():
        dtype = torch.get_autocast_dtype(torch_shim.NAME) if policy == "lower" else torch.float32
        told = policy == "float32 unless told" and (len(args) > told_at or kwargs.get("dtype"))
        narrow = policy == "widest" and not any(_eligible(x) and x.dtype is dtype for x in args)
        if not told and not narrow:
            args = _as(dtype, args)
        return op(*args, **kwargs)


for _policy, _names in _POLICY.items():
    for _name in _names.split():
        _op = functools.reduce(getattr, f"{_name}.default".split(".")[:2], torch.ops.aten)
        _told_at = [*torch_shim.positions(_op), "dtype"].index("dtype")
        torch_shim.register(_name, "AutocastPrivateUse1", functools.partial(_cast, _op, _policy, _told_at))
