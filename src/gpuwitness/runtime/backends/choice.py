"""The machine on which a receipt is replayed."""

from gpuwitness.cuda import driver
from gpuwitness.runtime.backends.cpu import Cpu
from gpuwitness.runtime.backends.cuda import Card
from gpuwitness.runtime.backends.machine import Machine


def replaying_machine(profile: str, gpu: bool) -> Machine:
    """A card has a profile of its own, which the judge holds to the receipt's."""
    return Card(driver.devices()[0]) if gpu else Cpu(profile)
