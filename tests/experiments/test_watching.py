"""`on_round`, own metrics, and FedProx and FedAdam in a run."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error
from small_fleets import make_federation, same_tensors

import securefed
from securefed import InputError
from securefed.experiments.grid import settings_of

pytestmark = pytest.mark.filterwarnings("ignore:.*too few for epsilon")
FLEETS = make_federation()


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "fedper", "aggregation": "plain", "features": "fleet"},
        {"strategy": "central", "epsilon": 3},
        {"model": "gbdt", "depth": 2},
    ],
)
def test_on_round_gets_each_rounds_model_and_losses(options):
    seen = []
    result = securefed.run(
        FLEETS, rounds=3, holdout=0.3, on_round=seen.append, metrics={"own": mean_absolute_error}, **options
    )
    assert [(own.round, own.rounds) for own in seen] == [(1, 3), (2, 3), (3, 3)]
    models = [own.model("plant-1").learnt for own in seen]
    assert not same_tensors(models[0], models[1])
    assert same_tensors(models[2], result.predictors["plant-1"].learnt)
    assert seen[2].metrics == result.validation["mean"]
    assert seen[2].metrics["own"] == pytest.approx(seen[2].metrics["mae"])
    losses = [own["training"][1] for own in result.curves.values()]
    assert min(losses) - 1e-12 <= seen[1].loss <= max(losses) + 1e-12
    rows = result.held_out.dropna(subset="truth")
    errors = (rows["output"] - (rows["truth"] / 30).clip(upper=1)) ** 2
    assert seen[2].validation_loss == pytest.approx(errors.groupby([rows.client, rows.asset]).mean().mean())


def test_the_validation_loss_is_the_one_that_picks_the_best_round_and_watching_changes_nothing():
    seen = []
    result = securefed.run(FLEETS, rounds=3, validation=0.3, on_round=seen.append)
    assert [own.validation_loss for own in seen] == pytest.approx(result.curves["plant-0"]["validation"])
    assert result.metrics == securefed.run(FLEETS, rounds=3, validation=0.3).metrics


def test_clients_that_train_alone_are_reported_in_turn():
    seen = []
    securefed.run(FLEETS, rounds=2, strategy="local", on_round=seen.append)
    assert [(own.model().client, own.round) for own in seen] == [
        (c, r) for c in FLEETS.fleets for r in (1, 2)
    ]
    assert math.isnan(seen[0].validation_loss)


def test_an_exception_in_on_round_or_a_metric_does_not_lose_the_run(tmp_path):
    metrics = {"odd": lambda truth, rul: 1 / (len(truth) == 20), "worst": lambda truth, rul: max(rul - truth)}
    with pytest.warns(UserWarning) as caught:
        result = securefed.run(FLEETS, rounds=3, out=tmp_path, on_round=lambda _: 1 / 0, metrics=metrics)
    assert [str(own.message)[:26] for own in caught] == [
        "on_round failed in round 1",
        "the metric 'odd' is left o",
    ]
    stored = json.loads((tmp_path / "result.json").read_text())
    rows = result.predictions.query("client == 'plant-0'")
    assert stored["metrics"]["clients"]["plant-0"]["worst"] == (rows["rul"] - rows["truth"]).max()
    assert "odd" not in stored["metrics"]["mean"]
    assert same_tensors(
        securefed.load(tmp_path).learnt, securefed.run(FLEETS, rounds=3).predictors["plant-0"].learnt
    )


@pytest.mark.parametrize(
    ("metrics", "words"),
    [({"rmse": max}, "cannot be named"), ({"errors": np.subtract}, "one number"), ([max], "must be a dict")],
)
def test_a_faulty_metric_is_refused_before_training(metrics, words):
    with pytest.raises(InputError, match=words):
        securefed.run(FLEETS, metrics=metrics)


def test_a_sweep_that_resumes_scores_its_stored_runs_by_new_metrics(tmp_path, monkeypatch):
    options = {"epsilon": 3, "seeds": 2, "rounds": 2, "jobs": 1, "baselines": False, "out": tmp_path}
    first = securefed.sweep(FLEETS, metrics={"own": lambda truth, rul: 1}, **options)
    monkeypatch.delattr("securefed.experiments.sweep.carry_out")
    second = securefed.sweep(FLEETS, metrics={"own": mean_absolute_error}, **options)
    assert first["own"].tolist() == [1, 1]
    assert pd.read_csv(tmp_path / "sweep.csv")["own"].tolist() == pytest.approx(first["mae"])
    assert second.attrs["overview"][0][-1] == "own"


@pytest.mark.parametrize(("strategy", "setting"), [("fedprox", "proximal"), ("fedadam", "server_rate")])
def test_a_strategy_is_fedavg_with_its_setting(strategy, setting):
    named = securefed.run(FLEETS, rounds=2, strategy=strategy)
    chosen = named.plan.training.model_dump(exclude={"strategy", "depth", "bins", "feature_share"})
    assert securefed.run(FLEETS, **chosen).metrics == named.metrics
    assert securefed.run(FLEETS, **chosen | {setting: 0}).metrics != named.metrics
    with pytest.raises(InputError, match="trains networks"):
        securefed.run(FLEETS, strategy=strategy, model="gbdt")
    settings = settings_of({"epsilon": [1], "strategy": ["fedavg", strategy], setting: [0.1]}, None, 1)
    assert [setting in own for own in settings] == [False, True]
