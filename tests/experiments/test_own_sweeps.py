"""Sweeps of a user's own models."""

import math
import runpy
from functools import partial
from pathlib import Path

import pytest
from own_networks import Cnn
from small_fleets import make_federation
from torch import nn

import securefed

pytestmark = pytest.mark.filterwarnings("ignore:.*too few for epsilon")
FLEETS = make_federation(sizes=(5, 6, 4), tests=2)
EXAMPLE = Path(__file__).parents[2] / "examples" / "own_models.py"


def test_the_example_sweeps_a_scripts_models_in_worker_processes(tmp_path):
    example = runpy.run_path(str(EXAMPLE), run_name="script")  # which no worker can import
    table = example["compare"](FLEETS, tmp_path, epsilon=[3, math.inf], seeds=1, rounds=2, jobs=2)
    assert table["model"].tolist() == ["trend", "script:cnn", "script:Transformer"] * 2
    assert table["window"].fillna(0).tolist() == [0, 30, 30] * 2
    assert table["rmse"].nunique() == 6
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_factories_of_one_name_stay_apart_and_a_changed_one_does_not_resume(tmp_path, monkeypatch):
    def sweep(activation):
        models = [lambda features: Cnn(features), lambda features: Cnn(features, activation)]
        options = {"seeds": 1, "rounds": 1, "jobs": 1, "baselines": False, "out": tmp_path}
        return securefed.sweep(FLEETS, model=models, window=4, epsilon=math.inf, **options)

    table = sweep(nn.Tanh)
    assert table["model"].nunique() == table["rmse"].nunique() == 2
    monkeypatch.delattr("securefed.experiments.sweep.carry_out")
    assert sweep(nn.Tanh).equals(table)
    with pytest.raises(securefed.InputError, match="#2 with another forward computation"):
        sweep(nn.ELU)


def test_the_reference_lines_take_the_model_and_its_window():
    table = securefed.sweep(
        FLEETS, model=partial(Cnn, dropout=0), window=4, epsilon=3, rounds=1, seeds=1, jobs=1
    )
    assert [row[1] for row in table.attrs["overview"][2:]] == ["training alone", "no privacy", "zero noise"]
