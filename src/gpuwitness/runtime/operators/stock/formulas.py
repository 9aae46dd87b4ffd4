"""Turns a Python expression into steps for native/stock/formulas.cpp. Each step rounds as the card's does.

Nothing is fused by itself: where the card's compiler fused a product into a sum, the formula says `fma`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpuwitness.runtime.operators.stock.native import TYPES
from gpuwitness.runtime.operators.stock.table import Unfollowed

STORED = TYPES | {torch.bool: len(TYPES)}
"""The types that a formula reads and writes."""
NARROW = {torch.bfloat16: "bf16", torch.float16: "f16"}
WIDE_STEPS = "lt le eq ne add sub mul div neg abs sqrt floor trunc rint fma fmod where copysign fmax fmin"
_MOVES = ("fetch", "number", "where", "copysign", "float", "double", *NARROW.values())


class Program:
    def __init__(self, dtype: torch.dtype, given: int) -> None:
        self.dtype = dtype
        """The operator's own type, to which `own` rounds."""
        self.given = given
        """How many numbers each call brings. The formula's literals follow them."""
        self.literals: list[float] = []
        self.steps: list[int] = []
        self.slots = 0

    def add(self, name: str, wide: bool, a: int = 0, b: int = 0, c: int = 0) -> "Value":
        self._append(name, wide, self.slots, a, b, c)
        value = Value(self, self.slots, wide, computed=name not in _MOVES)
        self.slots += 1 + wide
        return value

    def _append(self, name: str, *fields: int) -> None:
        self.steps += [int.from_bytes(name.encode(), "big"), *fields]

    def fetch(self, tensor: int, dtype: torch.dtype) -> "Value":
        return self.add("fetch", dtype == torch.float64, tensor, STORED[dtype])

    def literal(self, number: float, wide: bool) -> "Value":
        self.literals.append(float(number))
        return self.add("number", wide, self.given + len(self.literals) - 1)

    def store(self, value: "Value", tensor: int, dtype: torch.dtype) -> None:
        value = value.double() if dtype == torch.float64 else value.float()
        self._append("store", value.wide, value.slot, tensor, STORED[dtype], 0)

    def words(self) -> list[int]:
        return [self.slots, len(self.steps) // 6, *self.steps]


def step(name: str, *operands: "Operand") -> "Value":
    """As in C, float32 beside float64 is widened. A literal takes the type of its neighbours."""
    values = [x for x in operands if isinstance(x, Value)]
    program, wide = values[0].program, any(x.wide for x in values)
    if wide and name not in WIDE_STEPS.split():
        raise Unfollowed(f"{name} in float64")
    ready = [
        (x.double() if wide else x) if isinstance(x, Value) else program.literal(x, wide) for x in operands
    ]
    return program.add(name, wide, *(x.slot for x in ready))


def _operator(name: str, turned: bool = False) -> Callable[["Value", "Operand"], "Value"]:
    return lambda a, b: step(name, b, a) if turned else step(name, a, b)


class Value:
    """One number of each element. A comparison gives 1 or 0."""

    def __init__(self, program: Program, slot: int, wide: bool, computed: bool) -> None:
        self.program, self.slot, self.wide, self.computed = program, slot, wide, computed

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = __and__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", turned=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", turned=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", turned=True)
    __le__, __ge__ = _operator("le"), _operator("le", turned=True)
    __or__ = _operator("fmax")
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> "Value":
        return step("neg", self)

    def __abs__(self) -> "Value":
        return step("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("A formula chooses with `where`.")

    def is_nan(self) -> "Value":
        return self.differs(self)

    def double(self) -> "Value":
        return self if self.wide else self.program.add("double", True, self.slot)

    def float(self) -> "Value":
        return self.program.add("float", False, self.slot) if self.wide else self

    def to(self, dtype: torch.dtype) -> "Value":
        """The nearest number of that type. PyTorch goes from float64 to a narrow type through float32."""
        if dtype == torch.float64:
            return self.double()
        return step(NARROW[dtype], self.float()) if dtype in NARROW else self.float()

    def quiet(self) -> "Value":
        """With the card's one NaN, as after any arithmetic or conversion."""
        return self if self.computed or self.wide else step("quiet", self)


Operand = Value | float
Formula = Callable[..., Any]
"""Takes a `Value` for each operand, and gives one or a tuple of them."""


def function(name: str) -> Callable[..., Value]:
    return lambda *operands: step(name, *operands)


fma, where, fmax, fmin, copysign, fmod = map(function, ["fma", "where", "fmax", "fmin", "copysign", "fmod"])
floor, trunc, rint, sqrt, power = map(function, ["floor", "trunc", "rint", "sqrt", "pow"])
exp, expm1, log, log1p, tanh, erf = map(function, ["exp", "expm1", "log", "log1p", "tanh", "erf"])
exp_plus = function("exp_plus")
"""exp(a) + b. The last step of `exp` is a product, which the card fuses into the sum."""


def own(x: Value) -> Value:
    """Rounded to the operator's type, as each result is in a kernel that computes in that type."""
    return x.to(x.program.dtype)


def own_fma(a: Value, b: Operand, c: Operand) -> Value:
    """a * b + c in the operator's type. In a narrow type the product is rounded, so it cannot be fused."""
    return own(own(a * b) + c) if a.program.dtype in NARROW else fma(a, b, c)


def results_of(formula: Formula, values: Sequence[Value]) -> tuple[Value, ...]:
    found = formula(*values)
    return found if isinstance(found, tuple) else (found,)
