"""Repeats an operator's launches without running its Python again.

What an operator launches follows from its arguments' layouts and scalars, unless it reads a number, draws a
key or copies from the host. So its launches are noted once, with each address as a place in an argument or
in a borrowed block, and later calls only fill in the addresses.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.backends.cuda_launcher import Launch, Place, Table
from gpuwitness.runtime.backends.machine import Machine, Stock
from gpuwitness.runtime.backends.plans import reach

# A step of GPT-2 has some 70. A scalar that changes, such as a learning rate, makes new ones each step.
_MOST_SIGNATURES = 1 << 13
# The first call may have to confirm a library's kernel, and many signatures never come again.
_NOTED_CALLS = (2, 3, 100)
_TENSORS = {Tensor, torch.nn.Parameter}
_BY_VALUE = {type(None), bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Unrepeatable(Exception):
    pass


class Notes:
    """What a machine did for one operator."""

    def __init__(self) -> None:
        self.launches: list[tuple[Launch | Stock, Sequence[int]]] = []
        """Each with its addresses, of which 0 stands for nothing."""
        self.rooms: dict[int, int] = {}
        """The size of each block that it borrowed, by address."""


def _sign(values: Any, signature: list[Any], tensors: list[Tensor]) -> None:
    """Python holds 1 equal to True and 0.0 to -0.0, and an operator does not."""
    for x in values:
        kind = type(x)
        if kind in _TENSORS and not x.is_cpu:
            signature += x.dtype, x.shape, x.stride(), x.storage_offset()
            tensors.append(x)
        elif kind in _BY_VALUE:
            signature += kind, x
        elif kind is float:
            signature += kind, x.hex()
        elif kind is list:
            signature += kind, len(x)
            _sign(x, signature, tensors)
        else:
            raise _Unrepeatable


class _Made(NamedTuple):
    """A result, in a borrowed block."""

    block: int
    layout: tuple[Any, ...]


def _stages(launches: Sequence[tuple[Any, Sequence[Place]]]) -> list[Callable[[Sequence[int]], None]]:
    """Our own kernels go to the driver in tables, between the library's."""

    def stock(kernel: Stock, places: Sequence[Place], starts: Sequence[int]) -> None:
        kernel(*[starts[number] + offset for number, offset in places])

    stages: list[Callable[[Sequence[int]], None]] = []
    for ours, group in itertools.groupby(launches, lambda each: type(each[0]) is Launch):
        run = [*group]
        stages += [Table(run)] if ours else [functools.partial(stock, *each) for each in run]
    return stages


class _Recipe:
    """Memory is numbered: the arguments' storages, then the borrowed blocks, then nothing."""

    def __init__(self, notes: Notes, tensors: list[Tensor], result: Any, work: dict[str, int]) -> None:
        storages = [x.untyped_storage() for x in tensors]
        spans = [*((each.data_ptr(), each.nbytes()) for each in storages), *notes.rooms.items(), (0, 1)]
        starts = {start: number for number, (start, size) in reversed([*enumerate(spans)]) if size}

        def place(address: int) -> Place:
            for number in [starts[address]] if address in starts else range(len(spans)):
                if 0 <= (offset := address - spans[number][0]) < spans[number][1]:
                    return number, offset
            raise _Unrepeatable

        def source(x: Any) -> int | _Made | None:
            if x is None or id(x) in given:
                return given.get(id(x))
            if not isinstance(x, Tensor) or x.untyped_storage().data_ptr() not in unclaimed:
                raise _Unrepeatable
            storage = x.untyped_storage()
            if storage.nbytes() != x.itemsize * reach(x.shape, x.stride()):
                raise _Unrepeatable
            return _Made(unclaimed.pop(storage.data_ptr()), (x.dtype, tuple(x.shape), x.stride()))

        given = {id(x): number for number, x in reversed([*enumerate(tensors)])}
        unclaimed = {address: number for number, address in enumerate(notes.rooms)}
        self._stages = _stages([(each, [*map(place, addresses)]) for each, addresses in notes.launches])
        self._nest = type(result) if isinstance(result, list | tuple) else None
        self._results = [*map(source, result if self._nest else [result])]
        self._rooms, self._scratch = [*notes.rooms.values()], [*unclaimed.values()]
        self._work = [*work.items()]
        self.settings = work and torch_shim.product_settings()

    def follow(self, machine: Machine, tensors: list[Tensor], starts: list[int]) -> Any:
        idle, rooms, blocks = machine.idle, self._rooms, []
        for room in rooms:
            block = idle[room].pop() if idle[room] else machine.allocate(room)
            blocks.append(block)
            starts.append(block[0])
        starts.append(0)
        for stage in self._stages:
            stage(starts)
        for number in self._scratch:
            idle[rooms[number]].append(blocks[number])
        for kind, count in self._work:
            machine.multiply_adds[kind] += count
        results: list[Tensor | None] = []
        for each in self._results:
            if type(each) is _Made:
                number, layout = each
                results.append(torch_shim.tensor_in(blocks[number], idle[rooms[number]], *layout))
            else:
                results.append(tensors[each] if isinstance(each, int) else None)
        return self._nest(results) if self._nest else results[0]


class Recipes:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._known: dict[object, _Recipe] = {}
        self._calls: collections.Counter[object] = collections.Counter()
        self.notes: Notes | None = None
        """The machine adds to these, or drops them if it does what cannot be repeated."""

    def run(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        signature: list[Any] = [name, torch.get_default_dtype(), *kwargs]
        tensors: list[Tensor] = []
        try:
            _sign((*args, *kwargs.values()), signature, tensors)
        except _Unrepeatable:
            return function(*args, **kwargs)
        starts = [x.untyped_storage().data_ptr() for x in tensors]
        if len(set(starts)) < len(starts):  # Which arguments share memory, and which are one tensor.
            for marks in (starts, [*map(id, tensors)]):
                last = {mark: number for number, mark in enumerate(marks)}
                signature.append(tuple(map(last.get, marks)))
        key = tuple(signature)
        if recipe := self._known.get(key):
            if not recipe.settings or recipe.settings == torch_shim.product_settings():
                return recipe.follow(self._machine, tensors, starts)
            del self._known[key], self._calls[key]
        if len(self._calls) >= _MOST_SIGNATURES:
            self._calls.clear()
            self._known.clear()
        self._calls[key] += 1
        if self._calls[key] not in _NOTED_CALLS:
            return function(*args, **kwargs)
        before, self.notes = self._machine.multiply_adds.copy(), Notes()
        try:
            result = function(*args, **kwargs)
        finally:
            notes, self.notes = self.notes, None
        if notes and notes.launches:
            with suppress(_Unrepeatable):
                self._known[key] = _Recipe(notes, tensors, result, self._machine.multiply_adds - before)
        return result
