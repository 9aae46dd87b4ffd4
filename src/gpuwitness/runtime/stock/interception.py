"""Sees each operator just above its kernel, without changing which ones PyTorch calls.

A dispatch mode would: composites and gradients take other paths while one is on. So this uses a dispatch key
that PyTorch leaves spare, below autograd, which nothing in PyTorch asks about.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Op = Any
Handler = Callable[[Op, Any, dict[str, Any]], Any]

IMPLICIT = "CompositeImplicitAutograd"
_C: Any = torch._C
_KEY = _C._dispatch_key_parse("Fake")
_KEYS = _C.DispatchKeySet(_KEY)
# Half of a step's operators are these, and they touch no numbers.
_COMMON_VIEWS = """
    alias as_strided detach expand permute select.int slice.Tensor split.Tensor squeeze.dim t
    transpose.int unsqueeze view _reshape_alias _unsafe_view
"""
_UNTAGGED_VIEWS = {"_unsafe_view", "set_", "unsafe_split", "unsafe_split_with_sizes", "is_same_size"}
_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU) | _C.DispatchKeySet(_C.DispatchKey.AutocastCUDA)


class _Handlers(threading.local):
    """Autograd's threads inherit the key, and must find the outer handler too."""

    outer: Handler
    inner: Handler | None = None


_handlers = _Handlers()


def _see(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    with _C._ExcludeDispatchKeyGuard(_KEYS), _C.DisableTorchFunction():
        return (_handlers.inner or _Handlers.outer)(op, args, kwargs)


_libraries: Any = [torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten")]  # type: ignore[no-untyped-call,unused-ignore]
_libraries[0].fallback(_see, "Fake")
for _name in _COMMON_VIEWS.split():
    _libraries[1].impl(_name, torch.library.fallthrough_kernel, "Fake")


def watch(handler: Handler | None) -> None:
    """From now on `handler` runs each operator of this thread and its backward passes; None ends that."""
    if handler:
        _Handlers.outer = handler
    _C._dispatch_tls_set_dispatch_key_included(_KEY, handler is not None)


def opened(op: Op, key: str, handler: Handler | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator's composite kernel, from a handler. `handler`, or the outer one, runs its parts."""
    before, _handlers.inner = _handlers.inner, handler
    try:
        with resumed():
            return op._op_dk(getattr(_C.DispatchKey, key), *args, **kwargs)
    finally:
        _handlers.inner = before


@contextmanager
def resumed() -> Iterator[None]:
    """Within a handler, operators are seen again."""
    with _C._IncludeDispatchKeyGuard(_KEY), _C._SetExcludeDispatchKeyGuard(_KEY, False):
        yield


@contextmanager
def aside() -> Iterator[None]:
    """For our own work between a script's operators."""
    with _C._ExcludeDispatchKeyGuard(_KEYS | _AUTOCAST), _C.DisableTorchFunction(), torch.no_grad():
        yield


def has_kernel(op: Op, key: str) -> bool:
    return bool(
        _C._dispatch_has_kernel(op.name()) and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    )


def name_of(op: Op) -> str:
    """Such as `add`."""
    return str(op._opname)


def overload_of(op: Op) -> str:
    return str(op._overloadname)


def named(name: str) -> Op:
    """ATen's operator, such as `add.Tensor` or `mm`."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def parameters(op: Op) -> Any:
    return op._schema.arguments


def touches_no_numbers(op: Op) -> bool:
    if name_of(op) in ("resize_", "resize_as_") or has_kernel(op, IMPLICIT):
        return False
    untagged = name_of(op) in _UNTAGGED_VIEWS or op.namespace == "profiler"
    return bool(op.is_view or untagged or torch.Tag.inplace_view in op.tags)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))


def mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same nest of lists, tuples and dicts, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [mapped(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(mapped(function, item) for item in value)
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return value


def written(op: Op, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that it changes."""
    if not op._schema.is_mutable:
        return []
    given = dict(zip((each.name for each in parameters(op)), args, strict=False)) | kwargs
    changed = [each.name for each in parameters(op) if each.alias_info and each.alias_info.is_write]
    return list(tensors_in([given.get(name) for name in changed]))
