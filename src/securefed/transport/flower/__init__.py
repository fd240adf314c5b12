"""The protocol's bytes over Flower. adapter.py uses Flower's internals, so its minor version is pinned."""

import os
from importlib.util import find_spec

from securefed.errors import InputError

# Without these, Flower reports to its makers, looks for updates and installs what an app asks for.
NO_CALLS_HOME = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}

if find_spec("flwr") is None:
    raise InputError("running across machines needs Flower: pip install 'securefed[flower]'")
os.environ.update(NO_CALLS_HOME)
