"""The thesis's features, models, baselines and split, as a user meets them."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import kendalltau
from sklearn.ensemble import RandomForestRegressor
from small_fleets import HORIZON, SENSORS, as_frame, make_asset, make_federation, same_tensors, sum_to_the_end

import securefed
from securefed.errors import InputError
from securefed.experiments.run import prepare
from securefed.learning.trees.ensemble import Ensemble
from securefed.rul.features.pipelines import PIPELINES
from securefed.rul.features.thesis import cubic_windows, kendall_tau, thesis_statistics
from securefed.rul.fleet import Fleet
from securefed.rul.models import baselines
from securefed.rul.splits import censor_at, split_clients

FEDERATION = make_federation()
ASSET = FEDERATION.fleets["plant-0"].train[0]
MODELS = {
    "gbdt": {"rounds": 12, "learning_rate": 0.3, "depth": 2},
    "mlp": {"rounds": 12, "hidden": 8, "learning_rate": 0.03, "batch_size": 3},
    "km": {"strategy": "central"},
    "cox": {"strategy": "central", "rows": 16},
    "forest": {"strategy": "local", "rounds": 5},
}


def fitted_statistics(federation):
    learners = [
        thesis_statistics(federation.plan, fleet.train, federation.plan.budget)
        for fleet in federation.fleets.values()
    ]
    return sum_to_the_end(learners)[0].export()


def test_kendall_tau_agrees_with_scipy_within_one_regime():
    expected = [kendalltau(ASSET.age, column).statistic for column in ASSET.sensors.T]
    assert kendall_tau(replace(ASSET, regime=0 * ASSET.regime)) == pytest.approx(expected)


def test_selection_keeps_the_sensors_that_trend_in_either_direction():
    assert fitted_statistics(FEDERATION)["selected"].tolist() == [True, True, False]


def test_selection_finds_the_thesis_sensors(real_data):
    from securefed.rul.data.federations import load_federation

    federation = split_clients(load_federation("turbofan", subset="FD001"), 5, "dtw")
    selected = np.flatnonzero(fitted_statistics(federation)["selected"]) + 1
    assert selected.tolist() == [2, 3, 4, 7, 8, 11, 12, 13, 15, 17, 20, 21]


def test_windows_come_from_a_cubic_through_the_rows_so_far():
    random = np.random.default_rng(0)
    age = np.cumsum(random.uniform(0.02, 0.08, 200))
    values = np.exp(age / 4) + random.normal(size=200)
    windows = cubic_windows(values[:, None], age)
    for row in (80, 199):
        times = np.linspace(age[row] - 1, age[row], 2001)
        smooth = np.polyval(np.polyfit(age[: row + 1], values[: row + 1], 3), times)
        expected = [smooth.mean(), np.polyfit(times, smooth, 1)[0]]
        assert windows[row, :, 0] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("epsilon", [None, 3])
def test_thesis_features_never_look_ahead(epsilon):
    plan, fitted = FEDERATION.plan.with_options(epsilon=epsilon), fitted_statistics(FEDERATION)
    whole = PIPELINES["thesis"].compute(plan, fitted, ASSET)
    for rows in (1, 2, 5, 20):
        assert PIPELINES["thesis"].compute(plan, fitted, ASSET.until(rows)) == pytest.approx(whole[:rows])


@pytest.mark.parametrize("name", PIPELINES)
def test_every_feature_has_a_name_of_its_own(name):
    pipeline = PIPELINES[name]
    fitted = {}
    if pipeline.statistics:
        fitted = sum_to_the_end([pipeline.statistics(FEDERATION.plan, [ASSET], None)])[0].export()
    width = pipeline.compute(FEDERATION.plan, fitted, ASSET).shape[1]
    assert len(pipeline.names(SENSORS)) == len(set(pipeline.names(SENSORS))) == width


@pytest.mark.parametrize("target", ["rul", "fraction"])
@pytest.mark.parametrize("model", MODELS)
def test_each_model_learns_with_running_assets_and_predicts_from_its_folder(
    model, target, tmp_path, monkeypatch
):
    monkeypatch.setattr("securefed.reports.run.run_report", lambda *_: "")  # drawing takes most of the time
    result = securefed.run(FEDERATION, model=model, target=target, censor=58, out=tmp_path, **MODELS[model])
    rows = result.predictions.query("client == 'plant-1'")
    assert (
        result.metrics["mean"]["rmse_capped"] < 0.85 * result.predictions["truth"].clip(upper=HORIZON).std()
    )
    again = securefed.load(tmp_path, "plant-1").predict(
        as_frame(FEDERATION.fleets["plant-1"].test), every_row=True
    )
    assert again["rul"].to_numpy() == pytest.approx(rows["rul"].to_numpy())


def test_the_report_shows_feature_importance(tmp_path):
    securefed.run(FEDERATION, model="gbdt", features="thesis", out=tmp_path, **MODELS["gbdt"])
    importance = json.loads((tmp_path / "result.json").read_text())["importance"]
    assert importance[0]["feature"].startswith(("heat", "wear"))
    assert sum(row["gain"] for row in importance) == pytest.approx(1)
    assert not any(row["splits"] for row in importance if row["feature"].startswith("hum"))
    assert "Feature importance" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("features", ["trend", "thesis"])
def test_federated_trees_equal_central_ones_on_either_split(features):
    whole = make_federation((20,))
    models = [
        securefed.run(whole, model="gbdt", features=features, rounds=12, **options)
        .predictors.popitem()[1]
        .learnt
        for options in ({"strategy": "central"}, {"clients": 3}, {"clients": 5, "split": "dtw"})
    ]
    trees = [Ensemble.found_in(learnt).tensors() for learnt in models]
    assert all(same_tensors(trees[0], other) for other in trees[1:])


@pytest.mark.parametrize("rules", [{"cohorts": 2}, {"dropouts": 1}])
def test_trees_learn_when_sums_come_from_different_clients(rules):
    from securefed.experiments.result import score
    from securefed.rul.predictor import Predictor
    from securefed.transport.inprocess import simulate

    federation = make_federation((5,) * 6)
    experiment = prepare(federation, model="gbdt", accept_exposure=True, **MODELS["gbdt"], **rules)
    plan, learners = experiment.plan, experiment.learners()

    def away(name, round, stage):
        return "dropouts" in rules and name == "plant-2" and round % 3 == 1 and round < 25

    simulate(plan.aggregation, learners, plan=b"{}", away=away)
    learnt = learners["plant-2"].export()
    assert same_tensors(learnt, learners["plant-5"].export())
    tests = {"plant-2": [asset for fleet in federation.fleets.values() for asset in fleet.test]}
    assert (
        score(plan, {"plant-2": Predictor(plan, experiment.model, "plant-2", learnt)}, tests)[1]["mean"][
            "rmse_capped"
        ]
        < 4.5
    )


def test_trees_load_no_torch():
    code = (
        "import sys, securefed, small_fleets;"
        "securefed.run(small_fleets.make_federation(), model='gbdt', rounds=1, epsilon=3, features='thesis');"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": "gbdt", "strategy": "fedper"}, "trees have none"),
        ({"model": "gbdt", "validation": 0.2}, "keeps all of its trees"),
        ({"model": "gbdt", "epsilon": 3, "sampling_rate": 0.5}, "every asset in every sum"),
        ({"model": "gbdt", "epsilon": 3, "local_steps": 2}, "every asset in every sum"),
        ({"model": "gbdt", "rounds": 5001}, "at most 5,000"),
        ({"model": "mlp", "features": "thesis", "epsilon": 3, "sampling_rate": 0.5}, "full-batch"),
        ({"model": "km"}, "central or local"),
        ({"model": "cox", "strategy": "fedper"}, "central or local"),
        ({"model": "forest", "strategy": "central", "epsilon": 3}, "without differential privacy"),
        ({"censor": 0}, "above 0"),
    ],
)
def test_what_cannot_work_is_refused_before_training(options, reason):
    with pytest.raises(InputError, match=reason):
        prepare(FEDERATION, **options)


@pytest.mark.parametrize("model", ["cox", "forest"])
def test_a_baseline_that_needs_a_failure_says_so(model):
    with pytest.raises(InputError, match="needs an asset that failed"):
        prepare(FEDERATION, model=model, strategy="local", censor=20).learners()


def test_kaplan_meier_gives_the_restricted_mean_life():
    def lived(cycles, failed):
        asset = ASSET.until(cycles + 1)
        return replace(asset, name=str(cycles), rul=cycles - asset.age, failed=failed)

    fleet = Fleet([lived(10, True), lived(20, False), lived(30, True)], [ASSET])
    federation = replace(make_federation((3,)), fleets={"plant-0": fleet})
    predictions = securefed.run(federation, model="km", strategy="local").predictions
    assert predictions["rul"].to_numpy() == pytest.approx(np.maximum(10 + 20 * 2 / 3 - ASSET.age, 0))


def test_the_saved_forest_is_scikit_learns(monkeypatch):
    forests, fit = [], RandomForestRegressor.fit
    monkeypatch.setattr(RandomForestRegressor, "fit", lambda *data: forests.append(fit(*data)) or forests[-1])
    predictor = securefed.run(FEDERATION, model="forest", strategy="central").predictors["plant-0"]
    features = PIPELINES[predictor.plan.training.features].compute(predictor.plan, predictor.learnt, ASSET)
    (outputs,) = baselines.FOREST.outputs(predictor.plan, predictor.learnt, [ASSET])
    assert outputs == pytest.approx(forests[0].predict(features))
    gain = predictor.importance()["gain"].to_numpy()
    assert gain == pytest.approx(np.sort(forests[0].feature_importances_)[::-1], abs=0.02)


def test_censoring_leaves_lower_bounds():
    censored = censor_at(FEDERATION, 50).fleets["plant-1"].train
    assert {asset.failed for asset in censored} == {True, False}
    for before, after in zip(FEDERATION.fleets["plant-1"].train, censored, strict=True):
        assert after.failed == (before.age[-1] <= 50)
        assert after.rul[0] == after.age[-1] == min(before.age[-1], 50)


def test_the_label_cap_limits_predictions():
    result = securefed.run(FEDERATION, model="gbdt", label_cap=12, **MODELS["gbdt"])
    assert result.predictions["rul"].max() == pytest.approx(12, abs=0.3)
    assert result.predictions.query("truth == 0")["rul"].mean() < 3


def test_dtw_puts_assets_that_degrade_alike_together_and_says_that_it_simulates():
    def assets(prefix, count, speed):
        own = [make_asset(f"{prefix}{number}", np.random.default_rng(number)) for number in range(count)]
        return [replace(a, sensors=a.sensors + speed * a.age[:, None] * [1, -1, 0]) for a in own]

    fleet = Fleet(
        assets("slow", 9, 0) + assets("fast", 3, 2), assets("fast-test", 2, 2) + assets("slow-test", 1, 0)
    )
    federation = replace(make_federation((12,)), fleets={"plant-0": fleet})
    parts = split_clients(federation, 2, "dtw").fleets.values()
    assert [[asset.name[:4] for asset in part.train + part.test] for part in parts] == [
        ["slow"] * 10,
        ["fast"] * 5,
    ]
    result = securefed.run(federation, clients=12, split="dtw", model="km", strategy="local")
    assert "12 simulated clients by a dtw split" in result.summary()["title"]
