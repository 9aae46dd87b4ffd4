"""Products of matrices and vectors, which PyTorch hands to cuBLAS."""

from typing import Any

from torch import Tensor

from gpuwitness.runtime.operators.stock.card import Card, alignment
from gpuwitness.runtime.operators.stock.orders import Order, ended, summed
from gpuwitness.runtime.operators.stock.table import Unfollowed, follows


def _product(card: Card, a: Tensor, b: Tensor, addend: Tensor | None, alpha: Any, beta: Any) -> Tensor:
    batch, m, k = a.shape
    n = b.shape[2]
    if k == 1 and addend is None:
        order = Order("fma")
    elif a.itemsize == 2 and min(m, n) > 1 and alignment(a) >= 16:
        order = Order("mma16") if k % 8 == n % 8 == m % 8 == 0 else Order("mma8", 32)
    else:
        raise Unfollowed("this product")
    card.multiply_adds += batch * m * n * k
    return ended(order, summed(card.profile, order, a, b.mT), a.dtype, addend, alpha, beta)


@follows("mm.default")
def mm(card: Card, a: Tensor, b: Tensor) -> Tensor:
    return _product(card, a[None], b[None], None, 1, 0)[0]


@follows("addmm.default")
def addmm(card: Card, c: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _product(card, a[None], b[None], c if beta else None, alpha, beta)[0]


@follows("bmm.default")
def bmm(card: Card, a: Tensor, b: Tensor) -> Tensor:
    return _product(card, a, b, None, 1, 0)
