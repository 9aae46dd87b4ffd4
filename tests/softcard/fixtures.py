import ctypes

import pytest

from gpuwitness.core.refusal import Refusal
from gpuwitness.cuda import driver

from . import SoftCard


@pytest.fixture
def install_card(monkeypatch):
    """Makes a SoftCard with these fields the host's GPUs, until the test ends, and returns its Devices."""
    folders = []

    def install(**settings):
        card = SoftCard(**settings)
        folders.append(card.folder())
        for name, value in card.environment().items():
            monkeypatch.setenv(name, value)
        return driver.devices()

    yield install
    for folder in folders:
        ctypes.CDLL(str(folder / "softcard.so")).softcard_forget_faults()


@pytest.fixture
def real_device():
    try:
        return driver.devices()[0]
    except Refusal as refusal:
        pytest.skip(f"no real card: {refusal}")


@pytest.fixture(params=["software", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "real":
        return request.getfixturevalue("real_device")
    return request.getfixturevalue("install_card")()[0]
