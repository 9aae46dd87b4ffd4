import signal
from pathlib import Path

import pytest
from hypothesis import settings
from jobs import apart, as_shipped, in_process, job_server, jobs_beside_the_software_card  # noqa: F401
from softcard.fixtures import device, install_card, real_device  # noqa: F401

# A shell starts a background command with SIGINT ignored, and each child of the tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keeps keys and databases out of the user's own folders."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("home")
        patch.setenv("GPUWITNESS_HOME", str(folder))
        yield folder


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside reference data is not at ../shared/data")
    return folder
