"""The example app on Flower's own SuperLink and SuperNodes, beside the same app unprotected."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from flower_nodes import write_roster
from stock_flower import stock_flower

EXAMPLE = Path(__file__).parents[2] / "examples" / "flower_quickstart"


def test_three_lines_make_an_app_secure_and_leave_its_model_as_it_was(tmp_path):
    plain = shutil.copytree(EXAMPLE, tmp_path / "plain", ignore=shutil.ignore_patterns("__pycache__"))
    source = (plain / "regression.py").read_text().splitlines()
    kept = [line for line in source if not line.endswith("# secure")]
    assert len(source) - len(kept) == 3
    (plain / "regression.py").write_text(
        "\n".join(kept).replace("server = ", "client = ClientApp()\nserver = ")
    )

    configs = write_roster(tmp_path, 3)
    nodes = [" ".join(f"{key}={value!r}".replace("'", '"') for key, value in own.items()) for own in configs]
    with stock_flower(tmp_path, nodes) as run:
        for app, out in ((EXAMPLE, "secure.npz"), (plain, "plain.npz")):
            log = run(app, f'rounds=1 roster="{tmp_path / "roster.toml"}" out="{tmp_path / out}"')
            assert (tmp_path / out).exists(), log
    secure, expected = np.load(tmp_path / "secure.npz"), np.load(tmp_path / "plain.npz")
    assert expected["weights"][-1] > 3
    for name in ("weights", "losses"):
        assert secure[name] == pytest.approx(expected[name], abs=1e-12)
