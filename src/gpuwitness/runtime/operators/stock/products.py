"""Products of matrices and vectors. PyTorch hands them to cuBLAS, which does not say how it adds."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuwitness.core import limits
from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.operators.stock import order_search
from gpuwitness.runtime.operators.stock.card import Card, alignment, like
from gpuwitness.runtime.operators.stock.order_search import COLUMNS, ROWS, Trial
from gpuwitness.runtime.operators.stock.orders import Order, ended, order_for, order_named, summed
from gpuwitness.runtime.operators.stock.table import Unfollowed, follows
from gpuwitness.runtime.stock.follow import follow
from gpuwitness.runtime.stock.interception import mapped, named

aten: Any = torch.ops.aten
_TYPES = {torch.float32: "float32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_SAMPLED = 12
"""Rows and columns of the script's own product that a CPU redoes."""


class Product(NamedTuple):
    """Views of an operator's arguments, as a batch: (batch, m, k) and (batch, k, n)."""

    a: Tensor
    b: Tensor
    addend: Tensor | None = None
    alpha: float = 1
    beta: float = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.a.shape[0], self.a.shape[1], self.b.shape[2]

    @property
    def is_tf32(self) -> bool:
        return self.a.dtype == torch.float32 and torch_shim.allows_tf32("matmul")

    @property
    def format(self) -> str:
        return "tf32" if self.is_tf32 else _TYPES[self.a.dtype]

    def __str__(self) -> str:
        (batch, m, n), k = self.shape, self.a.shape[2]
        return f"the {self.format} product of {m} x {k} by {k} x {n}" + f" in a batch of {batch}" * (
            batch > 1
        )


def _layout(x: Tensor) -> str:
    steps = (step * (size > 1) for step, size in zip(x.stride(), x.shape, strict=True))
    return ",".join(map(str, steps)) + f"@{alignment(x)}" * (alignment(x) < 256)


def _call(name: str, p: Product) -> str:
    """All that the library's choice can follow from."""
    sizes = "x".join(map(str, (*p.shape, p.a.shape[2])))
    words = [name, p.format, sizes, _layout(p.a), _layout(p.b)]
    if p.addend is not None:
        words.append(f"+{_layout(p.addend)}" + "*" * (p.beta != 1))
    return " ".join(words) + " scaled" * (p.alpha != 1)


def _is_aligned(x: Tensor) -> bool:
    """As cuBLAS gets it: PyTorch first copies a matrix that has neither rows nor columns in runs."""
    rows, columns = x.shape[1:]
    if x.stride(2) == 1 and x.stride(1) >= columns:
        run, step = columns, x.stride(1)
    elif x.stride(1) == 1 and x.stride(2) >= rows:
        run, step = rows, x.stride(2)
    else:
        return rows % 8 == columns % 8 == 0
    return alignment(x) >= 16 and not any(n % 8 for n in (run, step, x.stride(0) * (len(x) > 1)))


def _usual(p: Product) -> Order | None:
    """What cuBLAS does with this call, where that is known without asking it."""
    (_, m, n), depth = p.shape, p.a.shape[2]
    if depth == 1 and p.addend is None and not p.is_tf32:
        return Order("fma")
    plain = p.alpha == 1 and (p.addend is None or p.beta == 1)
    aligned = _is_aligned(p.a) and _is_aligned(p.b) and n % 8 == 0
    return Order("mma16") if plain and aligned and p.a.itemsize == 2 and m > 1 and depth > 16 else None


def _checked(p: Product) -> Product:
    given = [x for x in p[:3] if isinstance(x, Tensor)]
    if len({x.dtype for x in given}) > 1:
        raise RuntimeError(f"expected the matrices to have the same dtype, not {[x.dtype for x in given]}")
    if (p.a.shape[0], p.a.shape[2]) != p.b.shape[:2]:
        raise RuntimeError(f"shapes cannot be multiplied ({list(p.a.shape[1:])} and {list(p.b.shape[1:])})")
    if p.a.dtype not in _TYPES or torch.backends.cuda.matmul.allow_fp16_accumulation:
        raise Unfollowed(f"products in {p.a.dtype}" + ", added in fp16" * (p.a.dtype in _TYPES))
    return p if p.beta else p._replace(addend=None)


def _computed(card: Card, order: Order, p: Product) -> Tensor:
    return ended(order, summed(card.profile, order, p.a, p.b.mT), p.a.dtype, *p[2:])


def _of_nothing(card: Card, p: Product) -> Tensor:
    if p.addend is None:
        return torch.zeros(p.shape, dtype=p.a.dtype, device="cpu")
    scaled: Tensor = follow(
        card, aten.mul.Tensor, (p.addend.expand(p.shape).contiguous(), p.a.new_tensor(p.beta)), {}
    )
    return scaled


def _model(name: str, parts: Callable[..., Product], card: Card, /, *args: Any, **kwargs: Any) -> Tensor:
    p = _checked(parts(*args, **kwargs))
    shape = named(name)(*mapped(lambda x: x.to("meta"), args), **kwargs).shape
    if not (p.a.numel() and p.b.numel()):
        return _of_nothing(card, p).view(shape)
    call = _call(name, p)
    told = card.orders.get(call)
    if not (order := _usual(p) if told is None else order_for(told, p.a.dtype, p.a.shape[2], p.is_tf32)):
        raise Unfollowed(str(p), needs_order=True)
    card.multiply_adds += p.a.numel() * p.shape[2]
    return _computed(card, order, p).view(shape)


def _fill(x: Tensor, rows: Tensor) -> None:
    """Each matrix of `x` with these rows, over and over."""
    for dim in range(x.dim()):
        x = x.narrow(dim, 0, 1) if not x.stride(dim) else x
    places = torch.arange(x.shape[-2], device=x.device) % len(rows)
    x.copy_(rows.to(x.device, x.dtype)[places, : x.shape[-1]])


def _repeats(y: Tensor) -> bool:
    bits = y.view(torch.int16 if y.itemsize == 2 else torch.int32)
    pairs = [
        (bits[1:], bits[:-1]),
        (bits[0, ROWS:], bits[0, :-ROWS]),
        (bits[0, :, COLUMNS:], bits[0, :, :-COLUMNS]),
    ]
    return all(torch.equal(*pair) for pair in pairs)


def _part(p: Product, y: Tensor, matrix: slice, rows: slice, columns: slice) -> Trial:
    addend = None if p.addend is None else p.addend.expand(p.shape)[matrix, rows, columns]
    parts = p.a[matrix, rows], p.b.mT[matrix, columns], addend, y.view(p.shape)[matrix, rows, columns]
    return Trial(*mapped(lambda x: x.detach().contiguous().cpu(), parts))


def trials_of(name: str, parts: Callable[..., Product], args: Any, kwargs: dict[str, Any]) -> list[Trial]:
    """Runs the operator on tensors that are laid out as its arguments are, and that show its order."""
    twins = mapped(like, args)
    p = _checked(parts(*twins, **kwargs))
    (_, m, n), trials = p.shape, list[Trial]()
    for a, bt, addends in order_search.patterns(m, n, p.a.shape[2], p.a.dtype):
        _fill(p.a, a)
        _fill(p.b.mT, bt)
        if p.addend is not None:
            _fill(p.addend.expand(p.shape), addends.repeat(1, -(-n // COLUMNS)))
        y = named(name)(*twins, **kwargs).view(p.shape)
        if not _repeats(y):
            raise Unfollowed(f"the product {_call(name, p)}, whose outputs cuBLAS adds in several orders")
        trials.append(_part(p, y, slice(1), slice(ROWS), slice(COLUMNS)))
    return trials


def _confirm(
    name: str, parts: Callable[..., Product], card: Card, y: Tensor, /, *args: Any, **kwargs: Any
) -> bool:
    p = _checked(parts(*args, **kwargs))
    if not (p.a.numel() and p.b.numel()):
        return torch.equal(_of_nothing(card, Product(*mapped(Tensor.cpu, p))).view(y.shape), y.cpu())
    call, usual, factors = _call(name, p), _usual(p), (p.alpha, p.beta)
    known = [order_named(card.orders[call])] if call in card.orders else [usual] if usual else []
    others = () if call in card.orders else order_search.candidates(p.a.shape[2], p.a.dtype, p.is_tf32)
    trials = trials_of(name, parts, args, kwargs)
    sample = _part(p, y, slice(-1, None), *(slice(None, None, size // _SAMPLED + 1) for size in p.shape[1:]))
    order = order_search.fitting(card.profile, itertools.chain(known, others), trials, sample, *factors)
    if order is None or (order != usual and len(card.orders) >= limits.RECEIPT_ORDERS):
        raise Unfollowed(
            f"the product {call}, whose order " + ("finds no room" if order else "was not found")
        )
    if order != usual:
        card.orders[call] = str(order)
    return True


def _with(addend: Tensor, p: Product, *, beta: float = 1, alpha: float = 1) -> Product:
    return Product(p.a, p.b, addend, alpha, beta)


PRODUCTS: dict[str, Callable[..., Product]] = {
    "mm": lambda a, b: Product(a[None], b[None]),
    "bmm": Product,
    "mv": lambda a, b: Product(a[None], b[None, :, None]),
    "dot": lambda a, b: Product(a[None, None], b[None, :, None]),
    "addmm": lambda c, a, b, **factors: _with(c, PRODUCTS["mm"](a, b), **factors),
    "baddbmm": lambda c, a, b, **factors: _with(c, Product(a, b), **factors),
    "addmv": lambda c, a, b, **factors: _with(c[..., None], PRODUCTS["mv"](a, b), **factors),
}
for _name, _parts in PRODUCTS.items():
    follows(f"{_name}.default", functools.partial(_confirm, _name, _parts))(
        functools.partial(_model, _name, _parts)
    )
