"""Runs a job in a process of its own: with a pinned hash seed and, if asked, unable to change any file."""

from gpuwitness.runtime.process.caller import run
from gpuwitness.runtime.process.file_view import protected
from gpuwitness.runtime.process.keeping import Keeping
from gpuwitness.runtime.process.messages import Callback

__all__ = ["Callback", "Keeping", "protected", "run"]
