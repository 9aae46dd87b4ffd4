"""The kernels' source text, wherever the worker runs."""

from __future__ import annotations

from pathlib import Path

bundled: dict[str, str] | None = None
"""Set on a host, where the worker has no files."""


def kernel_sources() -> dict[str, str]:
    """The files of `gpuwitness/kernels` by their names within it, and each workload's by their bare names."""
    if bundled is not None:
        return dict(bundled)
    package = Path(__file__).parents[1]
    shared = package / "kernels"
    paths = {path.relative_to(shared).as_posix(): path for path in shared.rglob("[!.]*")}
    paths.update({path.name: path for path in package.glob("workloads/*/[!.]*")})
    return {
        name: path.read_text(encoding="utf-8")
        for name, path in sorted(paths.items())
        if path.suffix in (".cu", ".h", ".cuh")
    }
