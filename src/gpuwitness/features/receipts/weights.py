"""Holds a safetensors file, or its shards, to the weights that a receipt's run ends with or saves."""

import hashlib
import json
import mmap
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.files import read_bounded
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Result, Verdict
from gpuwitness.evidence.record import Record
from gpuwitness.features.receipts.events import Count, End, SavedWeights, Weight
from gpuwitness.features.receipts.receipt import Receipt, listed
from gpuwitness.features.receipts.vouching import with_file_findings
from gpuwitness.runtime import digests

Model = tuple[Weight, ...]
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}\.safetensors")
# PEFT saves an adapter without the frozen weights, and takes the adapter's name out of each of its own.
_ADAPTER = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")
_ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = (_ADAPTER_CONFIG, "config.json")
"""What a loader reads beside the weights. An adapter's scale, for one, is there and in no tensor."""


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
        raise _bad(f"{path} is not a safetensors file ({why}). Give any other file to --output.") from None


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


def _is_shard(path: Path) -> bool:
    return bool(_SHARD.fullmatch(path.name)) and not path.name.endswith("-of-00001.safetensors")


def _tensors_of(path: Path) -> dict[str, str]:
    return _digests_of_shards(path) if path.suffix == ".json" else _digests_of(path)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _config_digest(path: Path) -> str:
    """Of what it says, less what follows from the machine: versions, folders, and the order of sets."""
    try:
        config = msgspec.json.decode(read_bounded(path, limits.WEIGHTS_CONFIG_BYTES), type=dict[str, object])
        said = {
            name: value
            for name, value in config.items()
            if name not in ("peft_version", "transformers_version")
        }
        for name, value in said.items():
            if name.endswith("name_or_path") and isinstance(value, str) and value.startswith("/"):
                said[name] = f"/{Path(value).name}"
            elif name in ("target_modules", "exclude_modules") and isinstance(value, list):
                said[name] = sorted(value, key=str)
        return _digest(said)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return _digest(None)


def saved_weights(written: Mapping[Path, int]) -> tuple[SavedWeights, ...]:
    """Of the files that a run wrote, each after so many steps, the latest that hold weights."""
    found = []
    paths = (path for path in written if path.name.endswith((".safetensors", ".safetensors.index.json")))
    for path in sorted((path for path in paths if not _is_shard(path)), key=lambda path: -written[path]):
        with suppress(WitnessError):  # It has been removed, or holds something else.
            beside = [path.with_name(name) for name in _CONFIGS]
            configs = {
                each.name: _config_digest(each) for each in beside if each in written and each.is_file()
            }
            found.append(SavedWeights(written[path], _digest(_tensors_of(path)), configs))
        if len(found) == limits.RECEIPT_SAVED_WEIGHTS:
            break
    return tuple(found)


def _config_faults(path: Path, saved: list[SavedWeights], form: str) -> Iterator[Finding]:
    """`saved` are the run's own files that these weights may be."""
    for name in _CONFIGS:
        config, due = path.with_name(name), {each.configs[name] for each in saved if name in each.configs}
        present = os.path.isfile(config)  # noqa: PTH113  # It never raises.
        if present and due and _config_digest(config) not in due:
            yield Finding("other-config", f"{config} is not the config that the run wrote.", Verdict.FAIL)
        elif name == _ADAPTER_CONFIG and due and not present and form != "weights":
            message = f"An adapter means little without the {name} that the run wrote; put it beside {path}."
            yield Finding("no-config", message, Verdict.INCONCLUSIVE)
        elif (
            name == _ADAPTER_CONFIG
            and present
            and not due
            and (form == "LoRA adapter" or "adapter" in path.name)
        ):
            yield Finding("no-config", f"The receipt does not bind {config}.", Verdict.INCONCLUSIVE)


def check_weights(end: End | None, saved: tuple[SavedWeights, ...] | None, path: Path) -> list[Finding]:
    """`saved` is None if it is not known what the run wrote."""
    if _is_shard(path):
        index = _SHARD.sub(r"\1.safetensors.index.json", path.name)
        raise _bad(f"{path} is one shard of several; give their index, {index}.")
    found = _tensors_of(path)
    digest = _digest(found)
    same = [each for each in saved or () if each.digest == digest and found]
    final = [each for each in saved or () if end and each.step >= end.steps]
    if end is None or not (any(end.models) or final):
        return [Finding("no-weights", "The receipt holds no final weights.", Verdict.INCONCLUSIVE)]
    forms = [*_forms(end.models)] or [("weights", ())]
    form, model = min(forms, key=lambda each: _misfit(each[1], found))
    when = f"the receipt's {form}" + f" after step {end.steps}" * (end.steps > 0)
    problems = [f"{what} {listed(names)}" for what, names in _faults(model, found).items() if names]
    own = [each for each in same if each in final]
    if found and not problems:
        right = Finding("same-weights", f"The {len(found)} tensors of {path} are {when}.")
        return [right, *_config_faults(path, own or [*(saved or ())], form)]
    if own:
        message = (
            f"The {len(found)} tensors of {path} are as the run saved them after its last step, {end.steps}."
        )
        return [Finding("same-weights", message), *_config_faults(path, own, "file")]
    if same:
        message = f"{path} is what the run saved after step {same[0].step} of {end.steps}, not at its end."
        return [Finding("earlier-weights", message, Verdict.INCONCLUSIVE)]
    message = f"{path} is not {when}: it {'; it '.join(problems or ['is empty'])}."
    if saved is None:
        message += " The receipt does not note what its run saved; `replay --weights` finds that out."
        return [Finding("other-weights", message, Verdict.INCONCLUSIVE)]
    if len(saved) >= limits.RECEIPT_SAVED_WEIGHTS:
        message += " Nor is it among the latest files that the run saved."
    return [Finding("other-weights", message, Verdict.FAIL)]


def with_weights(result: Result, record: Record, weights: str | os.PathLike[str]) -> Result:
    """Adds to the result of verifying a receipt whether a file holds its final weights."""
    receipt = Receipt(record)
    end = receipt.end
    findings = check_weights(end, receipt.outputs.weights if receipt.outputs else None, Path(weights))
    if end and not end.whole and not end.state:
        message = (
            "The receipt was stopped, and does not tie its weights to its last step; use `replay --weights`."
        )
        findings.append(Finding("untied-weights", message, Verdict.INCONCLUSIVE))
    return with_file_findings(result, findings, "--weights")
