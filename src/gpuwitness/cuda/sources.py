"""The kernels' source text, wherever the worker runs."""

from __future__ import annotations

from pathlib import Path

bundled: dict[str, str] | None = None
"""Set on a host, where the worker has no files."""


def kernel_sources() -> dict[str, str]:
    """The text of every file in `gpuwitness/kernels`, by its name within that folder."""
    if bundled is not None:
        return dict(bundled)
    folder = Path(__file__).parents[1] / "kernels"
    return {
        path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8")
        for path in sorted(folder.rglob("[!.]*"))
        if path.is_file() and path.parent.name != "__pycache__"
    }
