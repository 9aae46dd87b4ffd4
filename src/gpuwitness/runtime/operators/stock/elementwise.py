"""Runs a formula on each element, with the types, host scalars and strides of the card's kernels."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gpuwitness.runtime.operators.stock import iteration, native
from gpuwitness.runtime.operators.stock.card import Card
from gpuwitness.runtime.operators.stock.formulas import NARROW, STORED, Formula, Program, results_of
from gpuwitness.runtime.operators.stock.iteration import NUMBER, Layout, layout_of
from gpuwitness.runtime.operators.stock.table import Unfollowed, follows

Operand = Tensor | float
_aten: Any = torch.ops.aten
_WHOLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_TYPES = {*STORED, *_WHOLE}


@dataclass(slots=True)
class Each:
    """One launch of a pointwise kernel."""

    formula: Formula
    """Takes the operands and then the numbers. It may close only over a few hashable choices."""
    operands: Sequence[Operand]
    """In the iterator's order, since the first has most say in the result's strides."""
    numbers: Sequence[float] = ()
    """They reach the formula as float32, or as float64 in that type, and have no say in the type."""
    dtype: torch.dtype | None = None
    """The operator's type, where it is not the operands' common one."""
    result: torch.dtype | None = None
    """And the result's, where it is not the operator's."""
    precise: bool = False
    """Host scalars are not rounded to the operator's narrow type."""
    moves: bool = False
    """A narrow result is one of the operands, so a NaN keeps its bits."""
    into: Sequence[Tensor] = ()
    """Where the results go, if the iterator does not allocate them."""


class _Traced(NamedTuple):
    words: Tensor
    literals: list[float]
    results: int


_programs: dict[Any, _Traced] = {}


def on_host(card: Card, x: Operand) -> bool:
    return not isinstance(x, Tensor) or (not x.dim() and card.is_host(x))


def number_of(x: Operand) -> float:
    return x.item() if isinstance(x, Tensor) else x


def _ranked(x: Operand) -> tuple[int, torch.dtype]:
    if isinstance(x, Tensor):
        return int(not x.dim()), x.dtype
    kinds = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    return 2, kinds.get(type(x), torch.complex128)


@functools.cache
def _common_type(ranked: tuple[tuple[int, torch.dtype], ...]) -> torch.dtype:
    for _, dtype in ranked:
        if dtype not in _TYPES:
            raise Unfollowed(f"arithmetic in {dtype}")
    return iteration.common_type(ranked)


def common_type(*operands: Operand) -> torch.dtype:
    return _common_type(tuple(map(_ranked, operands)))


def floating_type(*operands: Operand) -> torch.dtype:
    """For an operator that makes fractions of whole numbers."""
    dtype = common_type(*operands)
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def working_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def _as_double(x: float, dtype: torch.dtype) -> float:
    """A large whole number is rounded only once."""
    if isinstance(x, complex):
        raise Unfollowed("arithmetic in complex numbers")
    return torch.tensor(x).to(working_type(dtype)).item() if type(x) is int and abs(x) > 2**53 else float(x)


def _trace(
    each: Each, dtype: torch.dtype, types: list[torch.dtype | None], results: list[torch.dtype]
) -> _Traced:
    """`types` has None for a host scalar."""
    program, values = Program(dtype, types.count(None) + len(each.numbers)), []
    numbers, tensors = iter(range(program.given)), iter(range(len(types)))
    for stored in types:
        if stored is None:
            value = program.add("number", dtype == torch.float64, next(numbers))
            values.append(value if each.precise else value.to(dtype))
            continue
        value = program.fetch(next(tensors), stored)
        if stored not in (dtype, torch.bool) and (stored == torch.float16 or dtype in NARROW):
            value = value.float().quiet()
        values.append(value if stored == dtype else value.to(dtype))
    values += [program.add("number", dtype == torch.float64, number) for number in numbers]
    found = results_of(each.formula, values)
    for i, (value, result) in enumerate(zip(found, results * len(found), strict=False)):
        rounds = result in NARROW and not each.moves
        program.store(value.float().quiet() if rounds else value, len(types) - types.count(None) + i, result)
    return _Traced(
        torch.tensor(program.words(), dtype=torch.int64, device="cpu"), program.literals, len(found)
    )


def compute_all(card: Card, each: Each) -> Sequence[Tensor]:
    dtype = each.dtype or common_type(*each.operands)
    if dtype not in native.TYPES:
        raise Unfollowed(f"this operator in {dtype}")
    tensors, numbers, layouts = [], [], []
    types: list[torch.dtype | None] = []
    for x in each.operands:
        if not isinstance(x, Tensor) or on_host(card, x):
            numbers.append(number_of(x))
            layouts.append(NUMBER)
            types.append(None)
            continue
        layouts.append(layout_of(x))
        if x.dtype not in STORED:
            common_type(x)
            x = x.to(working_type(dtype))
        tensors.append(x)
        types.append(x.dtype)
    results = [x.dtype for x in each.into] or [each.result or dtype]
    choices = [cell.cell_contents for cell in each.formula.__closure__ or ()]
    key = (
        each.formula.__code__,
        *choices,
        dtype,
        *types,
        each.precise,
        each.moves,
        len(each.numbers),
        *results,
    )
    traced = _programs.get(key) or _programs.setdefault(key, _trace(each, dtype, types, results))

    outputs = each.into
    if outputs:
        _check_targets(outputs, layouts, tensors)
    else:
        layout = iteration.result_layout(tuple(layouts))
        outputs = [
            torch.empty_strided(*layout, dtype=results[0], device="cpu") for _ in range(traced.results)
        ]
    wide = dtype == torch.float64 or torch.float64 in types
    if wide and results != [torch.bool]:
        _refuse_nans(tensors)
    tensors += outputs
    numbers = [_as_double(x, dtype) for x in (*numbers, *each.numbers)] + traced.literals
    native.call(
        "formula", traced.words, iteration.loop_over(tuple(map(layout_of, tensors))), tensors, numbers
    )
    if wide:
        _refuse_nans(outputs)
    return outputs


def compute(card: Card, each: Each) -> Tensor:
    return compute_all(card, each)[0]


def _refuse_nans(tensors: Sequence[Tensor]) -> None:
    """In float64 a NaN's bits come from an operand, and which one is up to the compiler."""
    if not native.is_idle() and any(x.isnan().any() for x in tensors):
        raise Unfollowed("a NaN in float64 arithmetic")


def _check_targets(targets: Sequence[Tensor], layouts: list[Layout], sources: list[Tensor]) -> None:
    for target in targets:
        _check_shape(layout_of(target), tuple(layouts))
        for source in sources:
            if source is not target:
                iteration.check_apart(target, source)


@functools.lru_cache(4096)
def _check_shape(target: Layout, operands: tuple[Layout, ...]) -> None:
    if (shape := iteration.result_layout((target, *operands)).shape) != target.shape:
        raise RuntimeError(f"output with shape {list(target.shape)} doesn't match the shape {list(shape)}")
    if 0 not in shape and any(size > 1 and not step for size, step in zip(*target, strict=True)):
        raise RuntimeError(
            "more than one element of the written-to tensor refers to a single memory location"
        )


def laid_out(result: Tensor, *operands: Operand) -> Tensor:
    """With the card's strides. A CPU's can differ, since it first copies operands of another type."""
    layout = iteration.result_layout(
        tuple(layout_of(x) if isinstance(x, Tensor) else NUMBER for x in operands)
    )
    if layout == layout_of(result):
        return result
    return torch.empty_strided(*layout, dtype=result.dtype, device="cpu").copy_(result)


Describer = TypeVar("Describer", bound=Callable[..., Each])
DESCRIBERS: dict[str, Callable[..., Each]] = {}


def pointwise(names: str) -> Callable[[Describer], Describer]:
    """Follows an operator and its in-place form. The function takes a model's arguments."""

    def add(describe: Describer) -> Describer:
        for name in names.split():
            DESCRIBERS[name] = describe
            packet, dot, overload = name.partition(".")
            follows(name)(functools.partial(_run, packet, describe, False))
            if hasattr(_aten, f"{packet}_"):
                follows(f"{packet}_{dot}{overload}")(functools.partial(_run, f"{packet}_", describe, True))
        return describe

    return add


def _run(
    name: str, describe: Callable[..., Each], in_place: bool, card: Card, /, *args: Any, **kwargs: Any
) -> Any:
    each = describe(card, *args, **kwargs)
    dtype = each.dtype = each.dtype or common_type(*each.operands)
    if not dtype.is_floating_point:
        try:
            whole = getattr(_aten, name)(*args, **kwargs)
        except RuntimeError as error:
            if "ZeroDivision" in str(error):
                raise Unfollowed("a whole number's division by zero") from None
            raise
        return whole if in_place or each.into else laid_out(whole, *each.operands)
    if not in_place:
        results = compute_all(card, each)
        return results[0] if len(results) == 1 else tuple(results)
    target, result = args[0], each.result or dtype
    if result == target.dtype:
        each.into = [target]
        return compute(card, each)
    if not torch.can_cast(result, target.dtype):
        raise RuntimeError(f"result type {result} can't be cast to the desired output type {target.dtype}")
    return convert(card, target, compute(card, each))


def convert(card: Card, target: Tensor, source: Tensor) -> Tensor:
    """A copy on the card. Only NaNs, and numbers too large for a whole type, come out otherwise on a CPU."""
    if source.dtype == target.dtype:
        iteration.check_apart(target, source)
        return target.copy_(source)
    if not {source.dtype, target.dtype} <= _TYPES:
        if any(x.is_floating_point() or x.is_complex() for x in (source, target)):
            raise Unfollowed(f"a conversion from {source.dtype} to {target.dtype}")
        return target.copy_(source)
    if target.is_floating_point():
        return compute(card, Each(lambda x: x, [source], dtype=target.dtype, into=[target]))
    if target.dtype == torch.bool and source.is_floating_point():
        return compute(card, Each(lambda x: x.differs(0), [source], into=[target]))
    return target.copy_(_whole(source, target.dtype) if source.is_floating_point() else source)


def _whole(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The card saturates at 32 or 64 bits, and cuts a narrower type from that."""
    bits = 64 if dtype in (torch.int64, torch.uint8) else 32
    wide, edge = x.double(), 2 ** (bits - 1)
    whole = wide.where(wide.abs() < float(edge), 0).long()
    whole.masked_fill_(wide >= float(edge), edge - 1).masked_fill_(wide <= -float(edge), -edge)
    return whole.masked_fill_(wide.isnan(), -edge if bits == 64 or x.dtype == torch.float64 else 0)


@follows("copy_")
def copy_(card: Card, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """A copy to or from the host is converted there, unless it does not block."""
    if not (card.is_host(target) or card.is_host(source)):
        return convert(card, target, source)
    if source.dtype == target.dtype:
        return target.copy_(source)
    if non_blocking:
        return convert(card, target, source.clone())
    return target.copy_(source)
