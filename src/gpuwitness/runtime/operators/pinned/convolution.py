"""Convolution as a product of unfolded windows, and pooling over the same windows."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuwitness.runtime.backends.pinned_calls import apply, dense, full
from gpuwitness.runtime.backends.plans import Unsupported
from gpuwitness.runtime.operators.pinned.movement import counting, pad
from gpuwitness.runtime.operators.pinned.products import product
from gpuwitness.runtime.operators.pinned.reductions import fold
from gpuwitness.runtime.operators.pinned.table import operator

F32 = torch.float32
Sizes = Sequence[int]


class Windows(NamedTuple):
    size: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes

    @classmethod
    def of(cls, rank: int, *settings: Sizes) -> "Windows":
        return cls(*(list(each) * (rank // len(each)) for each in settings))

    def _margins(self, sign: int) -> list[int]:
        return [sign * margin for margin in reversed(self.padding) for _ in "ab"]

    def _view(self, padded: Tensor) -> Tensor:
        lead = padded.dim() - len(self.size)
        for d, (size, stride, _, dilation) in enumerate(zip(*self, strict=True), lead):
            padded = padded.unfold(d, (size - 1) * dilation + 1, stride)[..., ::dilation]
        return padded

    def over(self, x: Tensor, outside: float = 0) -> Tensor:
        """A view: x's leading dimensions, then the windows' places, then the taps within one."""
        return self._view(pad(x, self._margins(1), outside) if any(self.padding) else x)

    def taps(self) -> list[tuple[Any, ...]]:
        return [(..., *tap) for tap in itertools.product(*map(range, self.size))]

    def spread(self, parts: Any, shape: Sizes, dtype: torch.dtype) -> Tensor:
        """The transpose of `over`: adds one part for each tap, in order, where it came from."""
        rank = len(self.size)
        grown = [size + 2 * margin for size, margin in zip(shape[-rank:], self.padding, strict=True)]
        padded = full([*shape[:-rank], *grown], 0, F32)
        windows = self._view(padded)
        for tap, part in zip(self.taps(), parts, strict=True):
            place = windows[tap]
            apply("add", place, part, k=[1], out=place)
        return dense(pad(padded, self._margins(-1)), dtype)


def _columns(x: Tensor, windows: Windows, groups: int) -> tuple[Tensor, Sizes]:
    """(groups, channel and tap, image and place), and the shape of the last."""
    rank, seen = len(windows.size), windows.over(x)
    columns = dense(seen.permute(1, *range(2 + rank, 2 + 2 * rank), 0, *range(2, 2 + rank)))
    places = columns.shape[1 + rank :]
    return columns.view(groups, -1, math.prod(places)), places


def _by_channel(x: Tensor, groups: int) -> Tensor:
    return dense(x.transpose(0, 1)).view(groups, x.shape[1] // groups, -1)


def _correlate(x: Tensor, weight: Tensor, windows: Windows, groups: int, bias: Any = None) -> Tensor:
    columns, places = _columns(x, windows, groups)
    filters = dense(weight).view(groups, len(weight) // groups, -1)
    out = product(filters, columns, None if bias is None else dense(bias).view(groups, -1, 1), setting="conv")
    return dense(out.view(len(weight), *places).transpose(0, 1))


def _correlate_back(y: Tensor, weight: Tensor, windows: Windows, groups: int, shape: Sizes) -> Tensor:
    filters = dense(weight).view(groups, len(weight) // groups, -1)
    columns = product(filters.mT, _by_channel(y, groups), dtype=F32, setting="conv")
    parts = columns.view(shape[1], -1, len(y), *y.shape[2:]).movedim(2, 0).unbind(2)
    return windows.spread(parts, shape, y.dtype)


def _lengthened(x: Tensor, stride: Sizes, extra: Sizes) -> tuple[list[int], list[int]]:
    """An output padding of a whole stride is one more input, of zero. The margins, and the padding left."""
    rank = x.dim() - 2
    steps, more = (list(each) * (rank // len(each)) for each in (stride, extra))
    parts = [divmod(extra, step) for extra, step in zip(more, steps, strict=True)]
    return [margin for whole, _ in reversed(parts) for margin in (0, whole)], [left for _, left in parts]


@operator("convolution", kind="recovered")
def _any_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = settings
    if transposed:
        margins, extra = _lengthened(x, stride, extra)
        x = pad(x, margins) if any(margins) else x
    return convolution(x, weight, bias, stride, padding, dilation, transposed, extra, groups)


@operator("convolution_backward", kind="recovered")
def _any_convolution_backward(slope: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Any:
    stride, _, _, transposed, extra, _, _ = settings
    margins = _lengthened(x, stride, extra)[0] if transposed else []
    if not any(margins):
        return convolution_backward(slope, x, weight, None, *settings)
    of_x, *others = convolution_backward(slope, pad(x, margins), weight, None, *settings)
    return of_x if of_x is None else pad(of_x, [-margin for margin in margins]), *others


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = settings
    rank = weight.dim() - 2
    windows = Windows.of(rank, weight.shape[2:], stride, padding, dilation)
    if not transposed:
        return _correlate(x, weight, windows, groups, bias)
    sizes = [
        (n - 1) * step - 2 * margin + gap * (size - 1) + more + 1
        for n, more, size, step, margin, gap in zip(
            x.shape[2:], extra * (rank // len(extra)), *windows, strict=True
        )
    ]
    out = _correlate_back(x, weight, windows, groups, [len(x), weight.shape[1] * groups, *sizes])
    return out if bias is None else apply("add", out, bias.view(-1, *[1] * rank), k=[1], out=out)


def convolution_backward(slope: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, wanted = settings
    windows = Windows.of(weight.dim() - 2, weight.shape[2:], stride, padding, dilation)
    results: list[Tensor | None] = [None] * 3
    if wanted[0] and transposed:
        results[0] = _correlate(slope, weight, windows, groups)
    elif wanted[0]:
        results[0] = _correlate_back(slope, weight, windows, groups, x.shape)
    if wanted[1]:
        image, responses = (slope, x) if transposed else (x, slope)
        columns = _columns(image, windows, groups)[0]
        results[1] = product(_by_channel(responses, groups), columns.mT, setting="conv").view(weight.shape)
    if wanted[2]:
        results[2] = fold("sum", slope, [0, *range(2, slope.dim())], dtype=slope.dtype)
    return tuple(results)


def _pool(
    size: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,), ceil: bool = False
) -> Any:
    if ceil:
        raise Unsupported("pooling with ceil_mode")
    return Windows.of(2, size, stride or size, padding, dilation)


@operator("max_pool2d_with_indices")
def _max_pool(x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    windows = _pool(*settings)
    values, places = windows.over(x, -math.inf), _place_numbers(x, windows)
    out = dense(fold("max", values, [-2, -1]), x.dtype)
    index = full(out.shape, 0, torch.int64)
    for tap in reversed(windows.taps()):  # The first of equals wins.
        apply("where", apply("eq", values[tap], out), places[tap], index, out=index)
    return out, index


def _place_numbers(x: Tensor, windows: Windows) -> Tensor:
    return windows.over(counting(math.prod(x.shape[-2:])).view(x.shape[-2:]), -1)


@operator("max_pool2d_with_indices_backward")
def _max_pool_backward(slope: Tensor, x: Tensor, *settings: Any) -> Tensor:
    windows = _pool(*settings[:-1])
    places = _place_numbers(x, windows)
    parts = (apply("where", apply("eq", settings[-1], places[tap]), slope, 0) for tap in windows.taps())
    return windows.spread(parts, x.shape, x.dtype)  # type: ignore[no-any-return]


def _averaging(x: Tensor, size: Sizes, stride: Sizes = (), padding: Sizes = (0,), *options: Any) -> Any:
    """The windows, and what divides each one's sum."""
    given: list[Any] = [False, True, None]
    given[: len(options)] = options
    ceil, with_padding, divisor = given
    windows = _pool(size, stride, padding, ceil=ceil)
    if divisor or with_padding:
        return windows, divisor or math.prod(windows.size)
    return windows, fold("sum", windows.over(full(x.shape[-2:], 1, F32)), [-2, -1])


@operator("avg_pool2d")
def _avg_pool(x: Tensor, *settings: Any) -> Tensor:
    windows, divisor = _averaging(x, *settings)
    return apply("div", fold("sum", windows.over(x), [-2, -1]), divisor, dtype=x.dtype)


@operator("avg_pool2d_backward")
def _avg_pool_backward(slope: Tensor, x: Tensor, *settings: Any) -> Any:
    windows, divisor = _averaging(x, *settings)
    return windows.spread([apply("div", slope, divisor, dtype=F32)] * len(windows.taps()), x.shape, x.dtype)


def _even(x: Tensor, sizes: Sizes) -> list[int]:
    if any(n % size for n, size in zip(x.shape[-2:], sizes, strict=True)):
        raise Unsupported("adaptive pooling into uneven windows")
    return [n // size for n, size in zip(x.shape[-2:], sizes, strict=True)]


operator("_adaptive_avg_pool2d")(lambda x, sizes: _avg_pool(x, _even(x, sizes)))
operator("_adaptive_avg_pool2d_backward")(
    lambda slope, x: _avg_pool_backward(slope, x, _even(x, slope.shape[-2:]))
)
