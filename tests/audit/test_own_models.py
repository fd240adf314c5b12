"""The audit of a run with a researcher's own model, on simulated fleets."""

import json
import sys
from functools import partial

import numpy as np
import pytest
from audited_fleets import run_into, two_regime_federation
from own_networks import Cnn, Transformer
from torch import nn

import securefed
from securefed.audit import inversion, mechanism
from securefed.audit.fleets import FleetSimulator
from securefed.cli.main import execute
from securefed.dp import gradients
from securefed.experiments.run import prepare

FEDERATION = two_regime_federation()
SMALL = {"window": 6, "rows": 4}


class DroppingTransformer(Transformer):
    def __init__(self, features):
        super().__init__(features)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)


class TimeFilters(nn.Module):
    """Filters along time that all sensors share, so that no weight of the first layer meets one input."""

    def __init__(self, features):
        super().__init__()
        self.filters, self.out = nn.Conv2d(1, 2, (3, 1), bias=False), nn.Linear(8 * features, 1)

    def forward(self, windows):
        return self.out(self.filters(windows[:, None]).tanh().flatten(1)).squeeze(-1)


@pytest.fixture(autouse=True)
def seeded_choices(monkeypatch):
    monkeypatch.setattr("securefed.audit.simulator.default_rng", lambda: np.random.default_rng(0))


@pytest.mark.parametrize(("model", "options"), [(Cnn, {"epsilon": 8}), (DroppingTransformer, {})])
def test_every_check_and_measurement_runs(tmp_path, model, options):
    run_into(tmp_path, FEDERATION, model=model, rounds=8, **SMALL, **options)
    audit = securefed.audit(tmp_path, model=model, data=FEDERATION, write=False)
    assert audit.summary["verdict"]["level"] == "passed", audit.summary["checks"]
    skipped = [own["name"] for own in audit.summary["measurements"] if own["status"] != "measured"]
    assert skipped == ["isolation"]  # It needs dropouts.


def test_clipping_under_dropout(monkeypatch):
    simulator = FleetSimulator(prepare(FEDERATION, model=DroppingTransformer, rounds=1, epsilon=8, **SMALL))
    privacy = simulator.configuration.privacy
    assert mechanism.measure_clipping(simulator, privacy).value == pytest.approx(1, abs=1e-3)
    clipped = gradients.ClippedGradients.sum
    monkeypatch.setattr(
        gradients.ClippedGradients, "sum", lambda *given, **rest: clipped(*given[:3], 1e9, **rest)
    )
    assert mechanism.measure_clipping(simulator, privacy).check.status == "failed"


def test_readings_come_out_of_any_first_layer():
    simulator = FleetSimulator(prepare(FEDERATION, model=TimeFilters, **SMALL))
    scores = inversion.reconstruct_readings(simulator).scores
    assert scores["control"].succeeds
    assert scores["control"].value > 0.8
    assert not scores["uploads"].succeeds


def test_guesses_that_move_together_raise_no_false_alarm():
    random = np.random.default_rng(0)
    trials = (random.normal(size=(2, 100, 1)).repeat(50, axis=2) for _ in range(30))
    assert min(inversion._score(truth, guess).chance for truth, guess in trials) > 1e-4


def test_only_the_option_imports_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "audited_nets.py").write_text("from own_networks import Cnn as cnn")
    options = ["--model", "audited_nets:cnn", "--window", "6", "--rounds", "2", "--rows", "2"]
    assert execute(["run", "mosfet-sim", "--out", "run", *options]) == 0
    del sys.modules["audited_nets"]

    def rerun(*options):
        assert execute(["audit", "run", *options]) == 0
        checks = json.loads((tmp_path / "run" / "audit.json").read_text())["checks"]
        return next(check for check in checks if check["name"] == "rerun")

    assert "--model package.module:factory" in rerun()["detail"]
    assert "audited_nets" not in sys.modules
    monkeypatch.setattr("securefed.audit.review.MEASUREMENTS", {})
    assert rerun("--model", "audited_nets:cnn")["status"] == "passed"


@pytest.mark.parametrize(
    ("trained", "given", "cause"),
    [
        ({"model": Cnn, **SMALL}, {"model": partial(Cnn, width=4)}, "not the model that the plan pins"),
        ({"model": Cnn, **SMALL}, {"model": "lstm"}, "package.module:factory"),
        ({}, {"model": Cnn}, "the built-in model lifetime"),
        ({}, {"module": nn.Linear(1, 1)}, "module is for an embedded run"),
        ({}, {"data": [1, 2]}, "a path or a federation, not a list"),
    ],
)
def test_what_does_not_belong_to_the_run_is_named(tmp_path, trained, given, cause):
    run_into(tmp_path, FEDERATION, rounds=1, **trained)
    with pytest.raises(securefed.InputError, match=cause):
        securefed.audit(tmp_path, **{"data": FEDERATION} | given)
