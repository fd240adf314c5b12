"""What format 1 stored has no distribution, and no metric that counts running assets."""

import tarfile
from pathlib import Path

import pandas as pd
import pytest
from stored import SWEEP

import securefed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="tar")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("securefed.experiments.sweep.carry_out")


def test_a_model_has_empty_intervals_and_no_risk():
    model = securefed.load("runs/trend", "plant-0")
    rows = model.predict("plant-0-test.csv")
    assert rows[["rul", "low", "high"]].count().tolist() == [len(rows), 0, 0]
    with pytest.raises(securefed.InputError, match="train again"):
        model.predict("plant-0-test.csv", within=5)


def test_a_sweep_is_drawn_for_another_error_and_says_which_metrics_it_lacks():
    stored, lacking = pd.read_csv("sweep/sweep.csv"), "earlier version of securefed, which did not score crps"
    with pytest.raises(securefed.InputError, match=lacking):
        securefed.sweep("plan.toml", out="sweep", metric="crps", **SWEEP | {"seeds": 2})
    with pytest.raises(securefed.InputError, match=lacking):
        securefed.sweep("sweep", metric="crps")
    with pytest.raises(securefed.InputError, match="give the sweep's whole command again"):
        securefed.sweep("sweep", metric="mae")
    table = securefed.sweep("plan.toml", out="sweep", metric="mae", **SWEEP)
    assert float(table.attrs["overview"][1][2]) == pytest.approx(stored["mae"].mean(), rel=1e-3)
