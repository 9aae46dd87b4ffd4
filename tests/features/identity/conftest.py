import pytest

from gpuwitness.hosts.sim import CASES, cases


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUWITNESS_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
def rent(monkeypatch):
    """Puts these simulated cards behind one target."""

    def put(*cards):
        monkeypatch.setitem(CASES, "rented", cases._host(*cards))
        return "sim:rented"

    return put
