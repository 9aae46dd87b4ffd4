"""Prometheus's text format (0.0.4), as a file for node_exporter's textfile collector."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpuwitness.core.files import require_writable, write_whole
from gpuwitness.core.text import printable


@dataclass(frozen=True)
class Metric:
    """Names and help are ours; only a label's value may come from a host. Samples are read once, lazily."""

    name: str
    help: str
    samples: Iterable[tuple[Mapping[str, str], float]]
    type: Literal["gauge", "counter"] = "gauge"


def write(path: Path, metrics: Iterable[Metric]) -> None:
    """Replaces the file in one step, so that a scrape never sees half of it."""
    write_whole(path, (line.encode() for line in lines(metrics)))


def require_replaceable(path: Path, prefix: str) -> None:
    """Only a file of nothing but the metrics whose names start so is an earlier one of the same use."""
    starts = tuple(f"{lead}{prefix}".encode() for lead in ("", "# HELP ", "# TYPE "))
    require_writable(
        path, lambda data: all(line.startswith(starts) for line in data.splitlines()), f"{prefix}* metrics"
    )


def lines(metrics: Iterable[Metric]) -> Iterator[str]:
    for metric in metrics:
        yield f"# HELP {metric.name} {metric.help}\n"
        yield f"# TYPE {metric.name} {metric.type}\n"
        for labels, value in metric.samples:
            pairs = ",".join(f'{name}="{_escaped(text)}"' for name, text in labels.items())
            yield f"{metric.name}{{{pairs}}} {_number(value)}\n"


def _escaped(text: str) -> str:
    return printable(text).replace("\\", "\\\\").replace('"', '\\"')


def _number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+Inf" if value > 0 else "-Inf"
    return f"{value:.17g}" if value == int(value) else repr(float(value))
