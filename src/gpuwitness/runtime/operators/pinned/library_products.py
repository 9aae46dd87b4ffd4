"""Lets a library do a product once its kernel has given the pinned kernel's bits at that very layout."""

import math
import time
from contextlib import suppress

import torch
from torch import Tensor

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.runtime.backends.machine import Array, Stock, View
from gpuwitness.runtime.backends.pinned_calls import (
    Here,
    apply,
    dense,
    empty,
    full,
    on,
    require_here,
    seen_as,
    to_host,
)
from gpuwitness.runtime.operators.pinned.draws import normal
from gpuwitness.runtime.operators.pinned.movement import pad
from gpuwitness.runtime.operators.pinned.reductions import fold


def pinned_product(a: Array, bt: Array, format: str, bias: Tensor | None, out: Tensor) -> Tensor:
    sums = full(out.shape, 0, torch.float32)
    if sums.numel() and a.shape[2]:
        Here.machine.chain(a, bt, format, sums)
    return apply("copy", sums, out=out) if bias is None else apply("add", sums, bias, k=[1], out=out)


def _up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _is_by_rows(x: View) -> bool:
    return x.strides[2] == 1 or x.strides[1] != 1


def _tidy(x: View, rows: int, depth: int) -> View:
    """Grown to this size with zeros, and with every row, or every column, on 16 bytes."""
    (batch, own_rows, own_depth), (between, down, along) = x.shape, x.strides
    pitch, length = (down, depth) if along == 1 else (along, rows)
    apart = batch == 1 or (between > 0 and between % 8 == 0)
    aligned = 1 in (down, along) and pitch >= length and pitch % 8 == 0 and apart and x.data_ptr() % 16 == 0
    if aligned and (own_rows, own_depth) == (rows, depth):
        return x
    strides = (rows * depth, depth, 1) if _is_by_rows(x) else (rows * depth, 1, rows)
    copy = empty((batch, rows, depth), x.dtype, strides)
    apply("copy", x, out=View(copy, x.shape, strides))
    for margin in (copy[:, own_rows:], copy[:, :own_rows, own_depth:]):
        apply("copy", 0, out=margin)
    return View(copy, (batch, rows, depth), strides)


def stock_product(a: View, bt: View, format: str, bias: Tensor | None, out: Tensor) -> bool:
    """False if no kernel of the library's is confirmed.

    Its kernels for unaligned sizes add otherwise, so it is shown none. A term of zero takes no part in a sum.
    """
    (batch, m, k), n = a.shape, bt.shape[1]
    # A kernel may take the odd end of K first, which must then be whole blocks too.
    rows, columns, depth = m if _is_by_rows(a) else _up(m, 8), _up(n, 8), _up(k, 16)
    a, bt, shape = _tidy(a, rows, depth), _tidy(bt, columns, depth), (batch, rows, columns)
    target = seen_as(out if (rows, columns) == (m, n) else empty(shape, out.dtype), *shape)
    if (kernel := _kernel_for(a, bt, format, bias is not None, target)) is None:
        return False
    if bias is not None:
        require_here(bias)
        bias = dense(bias) if columns == n else pad(bias, [0, columns - n])
    kernel(a.data_ptr(), bt.data_ptr(), 0 if bias is None else bias.data_ptr(), target.data_ptr())
    if target.of is not out:
        apply("copy", target._replace(shape=(batch, m, n)), out=seen_as(out, batch, m, n))
    return True


def _kernel_for(a: View, bt: View, format: str, biased: bool, like: View) -> Stock | None:
    """A script whose shapes never repeat would do little but confirm, so that has a share of the time."""
    machine, key = Here.machine, (a[1:], bt[1:], format, biased, like.dtype)
    if key not in machine.confirmed:
        machine.vary()
        now_s = time.monotonic()
        if machine.confirming_s > limits.CONFIRMING_S + limits.CONFIRMING_SHARE * (now_s - machine.began_s):
            return None
        machine.confirmed[key] = _confirmed(a, bt, format, biased, like)
        machine.confirming_s += time.monotonic() - now_s
    return machine.confirmed[key]


def _trial(like: View, format: str, mirror: int, generator: torch.Generator) -> Tensor:
    """Numbers of many sizes. With `mirror`, the second half of K repeats the first, times that sign."""
    values = apply("cube", normal(empty(like.shape, torch.float32), generator=generator))
    half = like.shape[2] // 2
    if mirror:
        apply("mul", values[..., :half], mirror, out=values[..., half : 2 * half])
        apply("copy", 0, out=values[..., 2 * half :])
    return apply(
        "tf32" if format == "tf32" else "copy", values, out=empty(like.shape, like.dtype, like.strides)
    )


def _confirmed(a: View, bt: View, format: str, biased: bool, like: View) -> Stock | None:
    """Random inputs hide a wrong order behind the last rounding. So in the first trial the products cancel,
    which leaves in each output only what its order of adding lost; the second tries the last rounding."""
    generator = torch.Generator().manual_seed(math.prod(a.shape))

    def trial(mirror: int, bias_size: float) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        x, y = _trial(a, format, -mirror, generator), _trial(bt, format, mirror, generator)
        bias = normal(empty(like.shape[2:], like.dtype), 0, bias_size, generator) if biased else None
        right = pinned_product(x, y, format, bias, empty(like.shape, like.dtype))
        _require_profile(x, y, format, bias, right)
        return x, y, bias, right

    def agrees(kernel: Stock) -> bool:
        return all(_same(_tried(kernel, x, y, bias, like), right) for x, y, bias, right in trials)

    trials = [trial(1, 2.0**-14)]
    if not (kernels := Here.machine.stock_products(a, bt, format, biased, like)):
        return None
    trials.append(trial(0, 1.0))
    if agrees(kernels[0]):
        return kernels[0]
    # The library's order is a poor guide once its first choice is gone.
    addresses = (0 if x is None else x.data_ptr() for x in (*trials[0][:3], like))
    return next(filter(agrees, Here.machine.fastest_first(kernels[1:], *addresses)), None)


def _tried(kernel: Stock, x: Tensor, y: Tensor, bias: Tensor | None, like: View) -> Tensor:
    out = apply("copy", math.nan, out=empty(like.shape, like.dtype, like.strides))
    with suppress(WitnessError):  # A kernel that will not start leaves NaN, and is passed over.
        kernel(x.data_ptr(), y.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr())
    return out


def _same(a: Tensor, b: Tensor) -> bool:
    codes = torch.int16 if a.itemsize == 2 else torch.int32
    return not to_host(fold("max", apply("ne", a.view(codes), b.view(codes)))).item()


def _require_profile(x: Tensor, y: Tensor, format: str, bias: Tensor | None, found: Tensor) -> None:
    """Holds a corner of the pinned kernel's result to the CPU's, to name a card of another design."""
    x, y, found = (to_host(each) for each in (x[:1, :8], y[:1, :8], found[:1, :8, :8]))
    bias = None if bias is None else to_host(bias[:8])
    with on(Here.host):
        if not _same(pinned_product(x, y, format, bias, empty(found.shape, found.dtype)), found):
            raise WitnessError(
                "other-arithmetic",
                f"The card does not add {format} as the {Here.host.profile} profile says; "
                "`gpuwitness probe` shows how it does.",
            )
