"""The virtual device, which a script sees as `cuda` whichever machine is behind it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from gpuwitness.runtime import torch_shim
from gpuwitness.runtime.backends.cpu import Host
from gpuwitness.runtime.backends.machine import Machine
from gpuwitness.runtime.backends.pinned_calls import Here
from gpuwitness.runtime.device.dispatch import Dispatcher
from gpuwitness.runtime.device.pinned_disguise import pinned_disguise

# Half of a step's operators are these, and they touch no numbers.
_COMMON_VIEWS = """
    alias as_strided detach expand narrow permute select.int slice.Tensor split.Tensor squeeze.dim t
    transpose.int unsqueeze view _reshape_alias _unsafe_view
""".split()  # noqa: SIM905


@contextmanager
def virtual_device(machine: Machine) -> Iterator[Dispatcher]:
    """One at a time in a process. The machine is closed at the end, and its tensors are then of no use."""
    Here.machine = Here.device = machine
    Here.host = Host(machine.profile)
    dispatcher = Dispatcher(machine.arithmetic)
    with (
        closing(machine),
        torch_shim.settings(),
        torch_shim.unwatched(_COMMON_VIEWS),
        pinned_disguise(machine.profile, machine.arithmetic),
        dispatcher,
    ):
        yield dispatcher
