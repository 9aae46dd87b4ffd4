"""CUDA's autocast policy (ATen/autocast_mode.h), fixed here so that torch cannot move it."""

import functools
from collections.abc import Container
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor

from gpuwitness.runtime import torch_shim

_POLICY = {
    "lower": """_convolution.deprecated _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
        conv_transpose2d.input conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv
        linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
        _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
        _scaled_dot_product_flash_attention scaled_dot_product_attention""",
    "float32": """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
        pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm
        group_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
        cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
        huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
        multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
        upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d
        upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
        _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa""",
    "float32 unless told": """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
        linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList norm.Scalar norm.ScalarOpt_dim""",
    "widest": "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add",
    # From autocast_mode.cpp.
    "refused": "binary_cross_entropy",
}
_SINCE = {"rms_norm": (2, 12)}
_CAST = {torch.float32, torch.bfloat16, torch.float16}


def policies(version: tuple[int, int] = (2, 13)) -> dict[str, str]:
    """Each operator's policy in this version of torch."""
    every = {name: policy for policy, names in _POLICY.items() for name in names.split()}
    return {
        name: policy
        for name, policy in every.items()
        if version >= _SINCE.get(name, version) and hasattr(torch.ops.aten, name.partition(".")[0])
    }


def refuse() -> NoReturn:
    raise RuntimeError("binary_cross_entropy is unsafe to autocast; use binary_cross_entropy_with_logits.")


def _eligible(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in _CAST and not x.is_cpu


def _as(dtype: torch.dtype, values: Any) -> Any:
    return [x.to(dtype) if _eligible(x) else _as(dtype, x) if type(x) in (list, tuple) else x for x in values]


def _cast(op: torch_shim.Op, policy: str, told_at: int, *args: Any, **kwargs: Any) -> Any:
    if policy == "refused":
        refuse()
    with torch_shim.no_function_modes(), torch_shim.outside_autocast():
        dtype = torch.get_autocast_dtype(torch_shim.NAME) if policy == "lower" else torch.float32
        told = policy == "float32 unless told" and (len(args) > told_at or kwargs.get("dtype"))
        narrow = policy == "widest" and not any(_eligible(x) and x.dtype is dtype for x in args)
        if not told and not narrow:
            args = _as(dtype, args)
        return op(*args, **kwargs)


def _kernel(name: str, policy: str) -> torch_shim.Kernel:
    op = functools.reduce(getattr, f"{name}.default".split(".")[:2], torch.ops.aten)
    told_at = [*torch_shim.positions(op), "dtype"].index("dtype")
    return name, "AutocastPrivateUse1", functools.partial(_cast, op, policy, told_at)


def cuda_policy(only: Container[str] | None = None) -> AbstractContextManager[None]:
    """While entered, autocast treats the virtual device as it does a card, for `only` these operators."""
    return torch_shim.registered(
        _kernel(name, policy) for name, policy in policies().items() if only is None or name in only
    )
