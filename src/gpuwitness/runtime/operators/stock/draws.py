"""The card's Philox draws. Which number a thread makes depends on how many threads the card holds at once."""

import enum
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuwitness.runtime.operators.stock import native
from gpuwitness.runtime.operators.stock.card import Card, Philox
from gpuwitness.runtime.operators.stock.movement import converted
from gpuwitness.runtime.operators.stock.table import Unfollowed, follows
from gpuwitness.runtime.stock.follow import follow

aten: Any = torch.ops.aten

FLOATS = {torch.float32: 24, torch.bfloat16: 8, torch.float16: 11}
"""With their significant bits."""
_BLOCK = 256

Law = enum.IntEnum(
    "Law", "WORDS UNITS UNIFORM BERNOULLI EXPONENTIAL GEOMETRIC CAUCHY NORMAL LOG_NORMAL", start=0
)


def launch(card: Card, x: Tensor, generator: Philox | None = None, per_call: int = 4) -> list[int]:
    """The seed, the offset and the count of threads that fill `x`. It advances the generator."""
    if (
        sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) * x.itemsize
        >= 2**31 - 1
    ):
        raise Unfollowed("draws into 2 GiB or more")
    threads = min(-(-x.numel() // _BLOCK) * _BLOCK, card.sms * card.threads_of_an_sm)
    return [*card.draw(-(-x.numel() // (threads * per_call)) * 4, generator), threads]


def as_stored(x: Tensor) -> Tensor:
    """Its axes in the order of their strides."""
    return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))


def _check(op: Any, x: Tensor, *args: Any) -> None:
    """PyTorch's own complaints about the arguments, which it makes before it looks at the size."""
    op(x.new_empty(0), *args)
    if any(size > 1 and not step for size, step in zip(x.shape, x.stride(), strict=True)) and x.numel():
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor is in one place"
        )


def _drawn(
    started: list[int], law: int, shape: Any, dtype: torch.dtype, a: float = 0, b: float = 0
) -> Tensor:
    made = torch.empty(shape, dtype=dtype)
    native.call("draw", started, law, float(a), float(b), dtype, made, made.numel())
    return made


def _words(started: list[int], count: int) -> NDArray[np.uint32]:
    return _drawn(started, Law.WORDS, count, torch.float32).numpy().view(np.uint32)


def _fill(card: Card, x: Tensor, generator: Philox | None, law: int, a: float, b: float = 0) -> Tensor:
    if not x.numel():
        return x
    if x.dtype not in FLOATS and (law != Law.BERNOULLI or x.is_floating_point()):
        raise Unfollowed(f"{Law(law).name.lower()} draws in {x.dtype}")
    started, target = launch(card, x, generator), as_stored(x)
    if x.dtype in FLOATS and target.is_contiguous():
        native.call("draw", started, law, float(a), float(b), x.dtype, target, x.numel())
    else:
        target.copy_(
            _drawn(started, law, target.shape, x.dtype if x.dtype in FLOATS else torch.float32, a, b)
        )
    return x


def _simple(name: str, law: int, *defaults: float) -> None:
    def model(card: Card, x: Tensor, *given: float, generator: Philox | None = None) -> Tensor:
        _check(getattr(aten, name.partition(".")[0]), x, *given)
        values = [*given, *defaults[len(given) :]]
        if law == Law.UNIFORM:
            values = torch.tensor(values, dtype=torch.float64).float().to(x.dtype).tolist()
        return _fill(card, x, generator, law, *values)

    follows(name)(model)


_simple("uniform_", Law.UNIFORM, 0, 1)
_simple("normal_", Law.NORMAL, 0, 1)
_simple("log_normal_", Law.LOG_NORMAL, 1, 2)
_simple("exponential_", Law.EXPONENTIAL, 1)
_simple("geometric_", Law.GEOMETRIC)
_simple("cauchy_", Law.CAUCHY, 0, 1)
_simple("bernoulli_.float", Law.BERNOULLI, 0.5)


@follows("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def normal(
    card: Card, mean: Tensor | float, std: Tensor | float = 1, *, generator: Philox | None = None
) -> Tensor:
    given = [each for each in (mean, std) if isinstance(each, Tensor)]
    x = given[0].new_empty(torch.broadcast_shapes(*(each.shape for each in given)))
    if isinstance(std, Tensor):
        if not native.is_idle() and not (std >= 0).all():
            raise RuntimeError("normal expects all elements of std >= 0.0")
        follow(card, aten.mul_.Tensor, (_fill(card, x, generator, Law.NORMAL, 0, 1), std), {})
    else:
        follow(card, aten.normal_.default, (x, 0, std), {"generator": generator})
    follow(card, aten.add_.Tensor, (x, mean if isinstance(mean, Tensor) else x.new_full((), mean)), {})
    return x


@follows("bernoulli_.Tensor")
def bernoulli_(card: Card, x: Tensor, p: Tensor, *, generator: Philox | None = None) -> Tensor:
    """Each thread takes four neighbours, along the axes on whose order both tensors agree."""
    _check(aten.bernoulli_, x, 0.5)
    if not x.numel():
        return x
    if x.dtype == torch.float64 or not p.is_floating_point():
        raise Unfollowed(f"bernoulli draws in {x.dtype} from chances in {p.dtype}")
    p = converted(card, p, torch.float32).expand(x.shape)
    axes = [axis for axis in range(x.dim()) if x.shape[axis] > 1]
    for i in range(len(axes)):
        for j in range(i + 1, len(axes)):
            gaps = [each.stride(axes[j]) - each.stride(axes[i]) for each in (x, p)]
            if max(gaps) > 0 <= min(gaps):
                axes[i], axes[j] = axes[j], axes[i]
    target, p = (each.permute(*axes, *set(range(x.dim())) - set(axes)) if axes else each for each in (x, p))
    threads = -(-x.numel() // (4 * _BLOCK)) * _BLOCK
    units = _drawn([*card.draw(10, generator), threads], Law.UNITS, (4, threads), torch.float32)
    target.copy_(units.T.flatten()[: x.numel()].view(p.shape) <= p)
    return x


@follows("bernoulli.out")
def bernoulli_into(card: Card, p: Tensor, *, generator: Philox | None = None, out: Tensor) -> Tensor:
    return bernoulli_(card, out.resize_(p.shape), p, generator=generator)


def _whole(card: Card, x: Tensor, generator: Philox | None, low: int, span: int, wide: bool) -> Tensor:
    """`low` and a remainder by `span`, of one word or of two."""
    if not (count := x.numel()):
        return x
    started = launch(card, x, generator, 2 if wide else 4)
    if wide:
        threads = started[2]
        pairs = (
            _words(started, -(-count // (2 * threads)) * 4 * threads)
            .reshape(-1, 2, threads)
            .astype(np.uint64)
        )
        found = (pairs[:, 0] << np.uint64(32) | pairs[:, 1]).ravel()[:count]
    else:
        found = _words(started, count).astype(np.uint64)
    if span < 2**64:
        found = found % np.uint64(span) + np.uint64(low % 2**64)
    target = as_stored(x)
    target.copy_(torch.from_numpy(found.view(np.int64)).view(target.shape))
    return x


def _greatest(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return int(2 / torch.finfo(dtype).eps)
    return 1 if dtype == torch.bool else torch.iinfo(dtype).max


@follows("random_")
def random_(card: Card, x: Tensor, *, generator: Philox | None = None) -> Tensor:
    _check(aten.random_, x)
    return _whole(card, x, generator, 0, _greatest(x.dtype) + 1, x.itemsize == 8)


@follows("random_.from")
def random_from(
    card: Card, x: Tensor, low: int, high: int | None, *, generator: Philox | None = None
) -> Tensor:
    _check(aten.random_, x, low, high)
    span = (_greatest(x.dtype) + 1 if high is None else high) - low
    if x.is_floating_point() and max(-low, low + span - 1) > _greatest(x.dtype):
        raise Unfollowed(f"draws of whole numbers that {x.dtype} cannot all hold")
    if high is None and low == -(2**63) and x.dtype != torch.int64:
        raise Unfollowed(f"draws of 64 bits into {x.dtype}")
    return _whole(card, x, generator, low, span, span >= 2**28)


@follows("random_.to")
def random_to(card: Card, x: Tensor, high: int, *, generator: Philox | None = None) -> Tensor:
    return random_from(card, x, 0, high, generator=generator)


@follows("randperm.generator_out")
def randperm(card: Card, n: int, *, generator: Philox | None, out: Tensor) -> Tensor:
    """A stable sort by short random keys, then a shuffle of each run of equal keys."""
    if n < 0 or n - 1 > _greatest(out.dtype):
        raise RuntimeError(f"randperm cannot put {n} numbers in {out.dtype}")
    if not out.resize_(n).numel():
        return out
    bits = min(64, math.ceil(math.log2(n - (6.0 * n * n + 1) / (12 * math.log(0.9)))))
    made = torch.empty(n, dtype=torch.int32 if bits <= 32 else torch.int64)
    limits = torch.iinfo(made.dtype)
    keys = random_from(card, made, limits.min, limits.max, generator=generator).numpy()
    if bits < limits.bits:
        keys &= (1 << bits) - 1
    order = np.argsort(keys, kind="stable")
    seed, offset = card.draw(n, generator)
    if not native.is_idle():
        sizes = np.unique(keys, return_counts=True)[1]
        starts = np.cumsum(sizes) - sizes
        for start, size in zip(starts[sizes > 1].tolist(), sizes[sizes > 1].tolist(), strict=True):
            words = torch.empty(size + 3, dtype=torch.int32)
            native.call("stream_words", [seed, offset, 0], start, words, size - 1)
            for i, word in zip(range(size - 1, 0, -1), words.tolist(), strict=False):
                pair = [start + i, start + word % 2**32 % (i + 1)]
                order[pair] = order[pair[::-1]]
    return out.copy_(torch.from_numpy(order))


@follows("multinomial")
def multinomial(
    card: Card, weights: Tensor, count: int, replacement: bool = False, *, generator: Philox | None = None
) -> Any:
    """The greatest ratios of a weight to an exponential draw."""
    if replacement and count > 1:
        raise Unfollowed("multinomial with replacement")
    if not native.is_idle():
        torch.multinomial(weights, count, generator=torch.Generator())  # For its complaints.
    waits = _fill(card, torch.empty_like(weights), generator, Law.EXPONENTIAL, 1)
    ratios = follow(card, aten.div.Tensor, (weights, waits), {})
    if count == 1:
        return follow(card, aten.argmax.default, (ratios, -1, True), {})
    return follow(card, aten.topk.default, (ratios, count), {})[1]
