import logging
import os
from pathlib import Path

# The suite runs one process a core, where more threads only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A test may import Flower before securefed's transport has turned these off.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
)

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds `cmapss/` and `mosfet-nasa/`."""
    if not os.environ.get("SECUREFED_DATA"):
        pytest.skip("needs NASA's data: set SECUREFED_DATA to the folder that holds cmapss/ and mosfet-nasa/")
    return Path(os.environ["SECUREFED_DATA"])


@pytest.fixture(scope="session", autouse=True)
def witnesses(tmp_path_factory):
    """Clients keep their witnesses in the user's folder for state."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def flower_log(monkeypatch):
    """`serve` and `join` silence Flower's log for their process, which later tests share."""
    monkeypatch.setattr(logging.getLogger("flwr"), "disabled", False)
