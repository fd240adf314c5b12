"""The example, in NVIDIA FLARE's own simulator. CONTRIBUTING.md says how to make its environment."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# FLARE looks for free ports on every interface, so it gets a network that has only loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_three_sites_get_the_same_right_model(tmp_path):
    if not (python := os.environ.get("SECUREFED_FLARE_PYTHON")):
        pytest.skip("set SECUREFED_FLARE_PYTHON to the Python of an environment that has nvflare")
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("this system gives no network namespace")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    command = [*ISOLATED, python, ROOT / "examples/nvidia_flare/job.py", tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.stdout.count("has the weights [1. 2. 3. 4.]") == 3, done.stdout + done.stderr
