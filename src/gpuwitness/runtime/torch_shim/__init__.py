"""Every private call into PyTorch. A new version of torch is admitted here, once its tests pass."""

import ctypes
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device, _python_dispatch, backend_registration

from gpuwitness.core.errors import WitnessError
from gpuwitness.features.receipts.receipt import TORCH_VERSIONS, minor_version
from gpuwitness.runtime import _steps

if minor_version(torch.__version__) not in TORCH_VERSIONS:
    raise WitnessError(
        "other-version",
        f"Receipts need torch {' or '.join(TORCH_VERSIONS)}, not {torch.__version__}.",
    )

NAME = "witness"
"""The virtual device's real name. A script knows it as `cuda`."""

_C: Any = torch._C
_aten = torch.ops.aten
_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)
_PRECISIONS = [
    ("generic", "all"),
    ("cuda", "all"),
    ("cuda", "matmul"),
    ("cuda", "conv"),
    ("cuda", "rnn"),
    ("mkldnn", "matmul"),
]
_SWITCHES = [
    *((torch.backends.cudnn, name) for name in ("enabled", "deterministic", "benchmark")),
    *((torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction") for name in ("bf16", "fp16")),
    (torch.backends.cuda.matmul, "allow_fp16_accumulation"),
]
_choose_device: Any = torch.set_default_device
_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)
_SET = _aten.set_.source_Storage_storage_offset
_DLPACK_TYPES = {
    dtype: (code, 8 * dtype.itemsize)
    for code, dtypes in {
        0: (torch.int8, torch.int16, torch.int32, torch.int64),
        1: (torch.uint8,),
        2: (torch.float16, torch.float32, torch.float64),
        4: (torch.bfloat16,),
        5: (torch.complex64, torch.complex128),
        6: (torch.bool,),
    }.items()
    for dtype in dtypes
}

Op = Any
DeviceContext: Any = _device.DeviceContext
no_dispatch_modes: Any = _python_dispatch._disable_current_modes
no_function_modes: Any = _C.DisableTorchFunction
adam_module: Any = importlib.import_module("torch.optim.adam")
# Registrations last as long as these objects.
_libraries: Any = [torch.library.Library(namespace, "IMPL") for namespace in ("aten", "_")]  # type: ignore[no-untyped-call,unused-ignore]
_own: Any = torch.library.Library("gpuwitness", "DEF")  # type: ignore[no-untyped-call,unused-ignore]

generator = torch.Generator()
"""The virtual device's generator. Each random operator takes one Philox key from it."""


_Mode: Any = _python_dispatch.TorchDispatchMode


class DispatchMode(_Mode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, so torch need not wrap each call in a guard against that."""
        return False


class _Module(backend_registration._DummyBackendModule):
    """What torch finds as `torch.witness`."""

    # Without this, activation checkpointing recomputes with other dropout masks, and says nothing.
    _initialized = True

    @staticmethod
    def manual_seed_all(seed: int) -> None:
        generator.manual_seed(int(seed))

    @staticmethod
    def get_rng_state(device: object = None) -> Tensor:
        return generator.get_state()

    @staticmethod
    def set_rng_state(new_state: Tensor, device: object = None) -> None:
        generator.set_state(new_state)

    @staticmethod
    def get_amp_supported_dtype() -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @staticmethod
    @contextmanager
    def device(device: object) -> Iterator[None]:
        yield


class _Guard(_C._acc.DeviceGuard):  # type: ignore[misc]
    """C++ destructors call this as an exception leaves a backward pass, and abort if it raises."""

    taken: BaseException | None = None
    # ctypes raises whatever error is pending after a call into Python's own library, and so clears it.
    _surface = ctypes.pythonapi.PyErr_Occurred
    _type = _C._autograd.DeviceType.PrivateUse1

    def type_(self) -> object:
        try:
            self._surface()
        except BaseException as error:
            _Guard.taken = error
        return self._type


module = _Module()
backend_registration._setup_privateuseone_for_python_backend(NAME, module, device_guard=_Guard())  # type: ignore[no-untyped-call,unused-ignore]
DEVICE = torch.device(NAME, 0)


def register(name: str, key: str, kernel: Callable[..., Any]) -> None:
    _libraries[0].impl(name, kernel, key)


def define(schema: str) -> Op:
    """An operator of our own. It has no kernel: the dispatcher finds it in the table of operators."""
    return getattr(torch.ops.gpuwitness, _own.define(schema)).default


def _only_metadata(op: Op) -> None:
    register(op, "PrivateUse1", functools.partial(op._handle.redispatch_boxed, _CPU))


for _op in (_aten.as_strided, _aten.view, _aten._reshape_alias, _aten.unfold):
    _only_metadata(_op.default)
_only_metadata(_SET)
_only_metadata(_aten.set_.source_Storage)
# Otherwise Module.to() makes new parameters, which unties tied weights.
register("_has_compatible_shallow_copy_type", "AutogradPrivateUse1", lambda a, b: True)
_libraries[1].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def keep_whole(name: str) -> None:
    """Stops autograd from decomposing an operator, as it does for a device with no kernel of that name."""
    register(name, "PrivateUse1", lambda *args: NotImplemented)


def tensor_in(
    block: tuple[int, Any], idle: list[Any], dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """A tensor of the virtual device, in this block. Its last view hands the block back to `idle`."""
    if known := _DLPACK_TYPES.get(dtype):
        tensor: Tensor = _C._from_dlpack(_steps.lend(idle, block, known, shape, strides))
        return tensor
    return tensor_in(block, idle, getattr(torch, f"int{8 * dtype.itemsize}"), shape, strides).view(dtype)


def version(x: Tensor) -> int | None:
    """Grows with each write. A tensor made in inference mode has none, and no part in a backward pass."""
    return None if x.is_inference() else int(x._version)


def names(op: Op) -> tuple[str, str]:
    """Such as ("max", "dim")."""
    return op._opname, op._overloadname


def positions(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def is_composite(op: Op) -> bool:
    return bool(op._can_decompose())


def allows_tf32(kind: str) -> bool:
    """`kind` is matmul or conv."""
    return bool(_C._get_fp32_precision_getter("cuda", kind) == "tf32")


def product_settings() -> tuple[object, ...]:
    """With the default type, all of torch's state on which an operator of ours depends."""
    precision = _C._get_fp32_precision_getter
    return precision("cuda", "matmul"), precision("cuda", "conv")


def outside_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_AUTOCAST)


def without_function_mode(kind: type, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    modes: Any = torch.overrides
    if not isinstance(modes._get_current_function_mode(), kind):
        return function(*args, **kwargs)
    with modes._pop_mode_temporarily():
        return function(*args, **kwargs)


def run_backward(engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _Guard.taken = None
    try:
        return engine(*args, **kwargs)
    except SystemError as error:
        raise _Guard.taken or error from None


BACKWARD = (torch.autograd, "_engine_run_backward")
PER_WEIGHT_LOOPS = [
    (torch.optim.Adam, "_init_group"),
    (torch.optim.Optimizer, "zero_grad"),
    (torch.nn.utils.clip_grad, "_get_total_norm"),
    (torch.nn.utils.clip_grad, "_clip_grads_with_norm_"),
]
"""torch's own Python, which asks several things of each weight at each step, and names no device."""
CUDA_READY = (torch.cuda, "_initialized")


def use_defaults() -> None:
    """A script's bits may not follow from its caller, or from TORCH_ALLOW_TF32_CUBLAS_OVERRIDE."""
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    torch.set_float32_matmul_precision("highest")
    _C._set_cudnn_allow_tf32(True)
    for kind in _PRECISIONS:
        _C._set_fp32_precision_setter(*kind, "tf32" if kind[1] in ("conv", "rnn") else "none")


@contextmanager
def settings() -> Iterator[None]:
    """What the virtual device needs of torch's settings. Those that a script may change are put back."""
    with ExitStack() as stack:
        for kind in reversed(_PRECISIONS):
            stack.callback(_C._set_fp32_precision_setter, *(*kind, _C._get_fp32_precision_getter(*kind)))
        try:
            older = torch.get_float32_matmul_precision()
        except RuntimeError:  # It refuses to say once the newer switches alone have been set.
            older = "highest"
        stack.callback(torch.set_float32_matmul_precision, older)
        stack.callback(_C._set_cudnn_allow_tf32, allows_tf32("conv"))
        for owner, name in _SWITCHES:
            stack.callback(setattr, owner, name, getattr(owner, name))
        stack.callback(
            _C._set_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(_C._set_grad_enabled, torch.is_grad_enabled())
        chosen = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        stack.callback(_choose_device, chosen and chosen.device)
        _choose_device(None)
        stack.callback(_C._set_only_lift_cpu_tensors, _C._only_lift_cpu_tensors())
        # Otherwise torch.tensor(..., device=) goes round the dispatcher.
        _C._set_only_lift_cpu_tensors(True)
        with torch.autograd.set_multithreading_enabled(False):
            yield


@contextmanager
def unwatched(views: Sequence[str]) -> Iterator[None]:
    """These operators pass by every dispatch mode, which saves a trip through Python."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call,unused-ignore]
    try:
        for name, key in itertools.product(views, ("Python", "PythonTLSSnapshot")):
            library.impl(name, torch.library.fallthrough_kernel, key)
        yield
    finally:
        library._destroy()


def writes(op: Op) -> bool:
    return bool(op._schema.is_mutable)


def load_compiler() -> None:
    importlib.import_module("torch._dynamo")


def with_restorer(restore: Callable[[Any, str], Any]) -> tuple[Any, str, Any]:
    """The change that has torch.save call the device `cuda:0`, and torch.load ask `restore` first."""
    entry = (0, lambda storage: "cuda:0" if storage.device == DEVICE else None, restore)
    return torch.serialization, "_package_registry", [entry, *torch.serialization._package_registry]
