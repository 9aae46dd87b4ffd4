import pytest
from evidence import toy

from gpuwitness.features.verify.kinds import KINDS


@pytest.fixture
def toy_kind(monkeypatch):
    monkeypatch.setitem(KINDS, "toy", toy.LISTING)
