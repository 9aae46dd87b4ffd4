"""Runs a script under the stock settings, with no gpuwitness, and saves its `model`.

python plain.py WEIGHTS.safetensors SCRIPT [ARGUMENTS]
"""

import os
import runpy
import sys

import torch
from safetensors.torch import save_model

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.utils.deterministic.fill_uninitialized_memory = False
torch.backends.cuda.enable_cudnn_sdp(False)
torch.backends.cuda.preferred_blas_library("cublaslt")
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)

weights, sys.argv = sys.argv[1], sys.argv[2:]
model = runpy.run_path(sys.argv[0], run_name="__main__")["model"]
assert "gpuwitness" not in sys.modules
if weights:
    save_model(model, weights)
