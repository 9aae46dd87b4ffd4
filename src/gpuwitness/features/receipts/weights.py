"""Holds a safetensors file, or the shards of one, to the weights with which a receipt ends."""

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.files import read_bounded
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Verdict
from gpuwitness.features.receipts.judge import listed
from gpuwitness.features.receipts.receipt import Count, Receipt, Weight
from gpuwitness.runtime import digests

Model = tuple[Weight, ...]
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}\.safetensors")
# PEFT saves an adapter without the frozen weights, and takes the adapter's name out of each of its own.
_ADAPTER = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Tensor(msgspec.Struct):
    dtype: str
    shape: list[Count]
    data_offsets: tuple[Count, Count]


def _digests_in(data: mmap.mmap) -> dict[str, str]:
    start = 8 + int.from_bytes(data[:8], "little")
    if start > min(len(data), limits.WEIGHTS_HEADER_BYTES):
        raise ValueError("it has no header")
    header = msgspec.json.decode(data[8:start], type=dict[str, msgspec.Raw])
    tensors = {
        name: msgspec.json.decode(raw, type=_Tensor) for name, raw in header.items() if name != "__metadata__"
    }
    found, at = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_offsets):
        begin, end = tensor.data_offsets
        if begin != at or not begin <= end <= len(data) - start:
            raise ValueError(f"{name} is cut short or out of place")
        with memoryview(data)[start + begin : start + end] as part:
            found[name], at = (
                digests.tensor_digest(tensor.dtype, tensor.shape, digests.pieces(part)).hex(),
                end,
            )
    if start + at != len(data):
        raise ValueError("it has bytes that belong to no tensor")
    return found


def _digests_of(path: Path) -> dict[str, str]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _digests_in(data)
    except OSError as error:
        raise _bad(f"Cannot read the weights {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        why = printable(str(error))
        raise _bad(f"{path} is not a safetensors file ({why}); save a state_dict as one.") from None


def _digests_of_shards(index: Path) -> dict[str, str]:
    try:
        places = msgspec.json.decode(read_bounded(index, limits.WEIGHTS_HEADER_BYTES), type=_Index).weight_map
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise _bad(f"Cannot read {index} as an index of shards ({printable(str(error))}).") from None
    found: dict[str, str] = {}
    for shard in sorted({*places.values()}):
        if "/" in shard or not shard.isprintable() or not os.path.isfile(index.parent / shard):  # noqa: PTH113
            raise _bad(f"{index} names {printable(shard)}, which is not a file beside it.")
        held = _digests_of(index.parent / shard)
        # One loader goes by the index and another by the shards, so they must say the same.
        if not held or any(places.get(name) != shard for name in held):
            raise _bad(f"{shard} does not hold the tensors that {index} places there.")
        found |= held
    return found


def _bad(message: str) -> WitnessError:
    return WitnessError("bad-weights", message)


def _forms(models: tuple[Model, ...]) -> Iterator[tuple[str, Model]]:
    for model in filter(None, models):
        yield "weights", model
        own = ((weight, tuple(filter(_ADAPTER.search, weight.names))) for weight in model)
        adapter = [
            Weight(tuple(_ADAPTER.sub("", name) for name in names), w.digest) for w, names in own if names
        ]
        if any(".lora_" in weight.names[0] for weight in adapter):
            yield "LoRA adapter", tuple(adapter)


def _misfit(model: Model, found: dict[str, str]) -> int:
    """The count of its faults, less a constant, in a time that does not grow with the file."""
    right = sum(found.get(name) == weight.digest for weight in model for name in weight.names)
    return sum(not any(name in found for name in weight.names) for weight in model) - right


def _faults(model: Model, found: dict[str, str]) -> dict[str, list[str]]:
    known = {name: weight.digest for weight in model for name in weight.names}
    return {
        "has other values in": [name for name in found if known.get(name, found[name]) != found[name]],
        "lacks": [name for weight in model if not found.keys() & weight.names for name in weight.names[:1]],
        "also has": [name for name in found if name not in known],
    }


def check_weights(receipt: Receipt, path: Path) -> Finding:
    if (shard := _SHARD.fullmatch(path.name)) and not path.name.endswith("-of-00001.safetensors"):
        raise _bad(f"{path} is one shard of several; give their index, {shard[1]}.safetensors.index.json.")
    found = _digests_of_shards(path) if path.suffix == ".json" else _digests_of(path)
    if receipt.end is None or not any(receipt.end.models):
        return Finding("no-weights", "The receipt holds no final weights.", Verdict.INCONCLUSIVE)
    form, model = min(_forms(receipt.end.models), key=lambda each: _misfit(each[1], found))
    when = f"the receipt's {form} after step {receipt.end.steps}"
    if problems := [f"{what} {listed(names)}" for what, names in _faults(model, found).items() if names]:
        return Finding("other-weights", f"{path} is not {when}: it {'; it '.join(problems)}.", Verdict.FAIL)
    return Finding("same-weights", f"The {len(found)} tensors of {path} are {when}.")
