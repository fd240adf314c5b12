"""The metrics, against known answers and other implementations. All fleets here are simulated."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from lifelines.utils import concordance_index
from scipy.integrate import quad
from sklearn.metrics import brier_score_loss, roc_auc_score
from small_fleets import make_federation

import securefed
from securefed.rul import outcomes
from securefed.rul.alarms import warning_curve
from securefed.rul.forecast import Forecast
from securefed.rul.metrics import OwnMetrics, metrics_of, summarise
from securefed.rul.splits import censor_at
from securefed.rul.survival import crps_by_asset, interval_calibration, risk_calibration

NAN, CAP = np.nan, 130


def plan_of(groups):
    clients = [{"name": name, "group": group} for name, group in groups.items()]
    return securefed.Plan.parse({"data": {"asset": "a", "time": "t", "horizon": CAP}, "clients": clients})


PLAN = plan_of({"a": None})


def table(survived, failed=True, **columns):
    """By default each row is an asset of its own."""
    blank = {"client": "a", "asset": range(len(survived)), "age": 0.0, "location": NAN, "scale": NAN}
    rows = pd.DataFrame(blank | {"survived": np.array(survived, float)} | columns)
    return rows.assign(truth=rows["survived"].where(np.broadcast_to(failed, len(rows))))


def forecast_of(rows):
    return Forecast.of(PLAN, *(rows[name].to_numpy() for name in ("location", "scale", "age")))


def calibrated(count, middle=0.0):
    """Rows whose lives are drawn from their own forecasts."""
    random = np.random.default_rng(0)
    rows = table(np.zeros(count), location=random.normal(middle, 0.5, count), scale=0.25)
    lives = forecast_of(rows).quantile(random.random(count))
    return rows.assign(rul=forecast_of(rows).mean(), truth=lives, survived=lives)


def censored(rows, longest=300):
    """Each asset is watched until a random age."""
    assets = rows["asset"].to_numpy()
    watched = np.random.default_rng(1).uniform(0, longest, assets.max() + 1)[assets] - rows["age"]
    truth = rows["truth"].where(rows["truth"] <= watched)
    return rows.assign(truth=truth, survived=np.minimum(rows["survived"], watched))[watched >= 0]


def records(predictions, failed):
    """Whole records, with a row every 50 cycles."""
    return pd.concat(
        (
            table(50.0 * np.arange(len(rul))[::-1], has_failed, asset=name, rul=rul).assign(
                age=50.0 * np.arange(len(rul))
            )
            for name, (rul, has_failed) in enumerate(zip(predictions, failed, strict=True))
        ),
        ignore_index=True,
    )


def test_errors_match_their_definitions_and_late_predictions_score_worse():
    metrics = metrics_of(PLAN, table([50, 50, 140, 9], [True, True, True, False], rul=[60, 24, 130, 5]))
    expected = {
        "rmse": np.sqrt((100 + 676 + 100) / 3),
        "rmse_capped": np.sqrt((100 + 676) / 3),
        "mae": 46 / 3,
        "score": np.expm1(1) + np.expm1(2) + np.expm1(10 / 13),
        "assets": 3,
        "running": 1,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_the_mean_is_over_groups_however_many_clients_they_have():
    rows = table([0, 0, 0], client=["a", "b", "c"], asset="1", rul=[1.0, 7.0, 9.0])
    metrics = summarise(plan_of({"a": "x", "b": "x", "c": "y"}), rows)
    assert metrics["mean"]["rmse"] == pytest.approx((5 + 9) / 2)
    assert metrics["clients"]["b"]["rmse"] == 7


def test_concordance_is_that_of_lifelines_with_ties_of_both_kinds():
    rows = censored(calibrated(2000))
    rows = rows.assign(survived=np.ceil(rows["survived"]), rul=rows["rul"].round(-1))
    expected = concordance_index(rows["survived"], rows["rul"], rows["truth"].notna())
    assert metrics_of(PLAN, rows)["concordance"] == pytest.approx(expected, abs=1e-12)


def test_scores_of_the_risk_are_those_of_scikit_learn_with_lifelines_censoring_weights():
    rows = censored(calibrated(2000))
    rows["location"] = rows["location"].round(1)
    failed, fails = rows["truth"].notna(), rows["survived"] < CAP
    watched = KaplanMeierFitter().fit(rows["survived"], ~failed)
    weights = (failed | ~fails) / watched.predict(np.minimum(rows["survived"], CAP)).to_numpy()
    risk, metrics = forecast_of(rows).risk(CAP), metrics_of(PLAN, rows)
    assert metrics["brier"] == pytest.approx(brier_score_loss(fails, risk, sample_weight=weights))
    assert metrics["auc"] == pytest.approx(roc_auc_score(fails, risk, sample_weight=weights))
    assert metrics["real_share"] == pytest.approx(
        1 - KaplanMeierFitter().fit(rows["survived"], failed).predict(CAP)
    )


def test_crps_is_the_integral_and_a_points_is_its_capped_error():
    rows = calibrated(20)

    def integral(row):
        risk, truth = forecast_of(rows[row : row + 1]).risk, min(rows["truth"][row], CAP)
        return quad(lambda time: (risk(time)[0] - (time > truth)) ** 2, 0, CAP, points=[truth])[0]

    losses = crps_by_asset(outcomes.Outcomes.of(PLAN, rows))
    assert losses.tolist() == pytest.approx([integral(row) for row in range(20)], abs=0.02)
    assert losses.mean() == pytest.approx(metrics_of(PLAN, rows)["crps"])
    point = metrics_of(PLAN, rows.assign(location=NAN, scale=NAN))
    assert point["crps"] == pytest.approx((rows["rul"] - rows["truth"].clip(upper=CAP)).abs().mean())
    assert {"concordance", "brier"} <= point.keys()
    assert not point.keys() & {"coverage", "width", "auc", "expected_over_real"}
    halves = crps_by_asset(outcomes.Outcomes.of(PLAN, rows), lambda within: np.full_like(within, 0.5))
    assert halves.tolist() == pytest.approx([CAP / 4] * 20)


def test_censoring_moves_no_score_though_it_biases_the_rows_whose_truth_is_known():
    rows = calibrated(40_000)
    whole, cut = metrics_of(PLAN, rows), censored(rows, longest=200)
    names = ["crps", "brier", "auc", "coverage", "width", "expected_over_real"]
    assert [metrics_of(PLAN, cut)[name] for name in names] == pytest.approx(
        [whole[name] for name in names], rel=0.02
    )
    assert whole["expected_over_real"] == pytest.approx(1, abs=0.02)
    known = rows[cut["truth"].notna() | (cut["survived"] >= CAP)]
    assert metrics_of(PLAN, known)["expected_over_real"] < 0.93
    for calibration in (risk_calibration(PLAN, cut), interval_calibration(PLAN, cut)):
        assert len(calibration) >= 6
        np.testing.assert_allclose(calibration["predicted"], calibration["observed"], atol=0.03)
    hopeful = risk_calibration(PLAN, cut.assign(location=cut["location"] + 0.5))
    assert (hopeful["predicted"] < 0.9 * hopeful["observed"]).all()


@pytest.mark.parametrize("watched", ["until one age", "until a random age"])
def test_the_real_share_is_right_where_old_assets_both_fail_and_leave_sooner(watched):
    lives = 100 + 300 * np.random.default_rng(0).random(8000)
    asset, age = np.repeat(np.arange(8000), 10), np.tile(40.0 * np.arange(10), 8000)
    rows = table(lives[asset] - age, asset=asset, age=age, rul=1.0).query("survived > 0")
    # This location gives the true risk within the cap.
    risk = ((rows["age"] + CAP - rows["age"].clip(100)) / (400 - rows["age"].clip(100))).clip(upper=1 - 1e-9)
    scale = 0.05
    rows = rows.assign(location=np.log(1 + forecast_of(rows).offset) - scale * np.log(risk / (1 - risk)))
    rows = rows.assign(scale=scale)
    if watched == "until one age":
        rows = rows.query("age < 280")
        left = 280 - rows["age"]
        rows = rows.assign(
            truth=rows["truth"].where(rows["truth"] <= left), survived=rows["survived"].clip(0, left)
        )
    else:
        rows = censored(rows, longest=450)
    assert metrics_of(PLAN, rows)["expected_over_real"] == pytest.approx(1, abs=0.03)


def test_where_failures_are_rare_always_predicting_zero_loses():
    rows = censored(calibrated(20_000, middle=1.5), longest=200)
    model, zero = (metrics_of(PLAN, own) for own in (rows, rows.assign(rul=0.0, location=NAN, scale=NAN)))
    assert zero["rmse"] > 0 and model["real_share"] < 0.05
    assert zero["crps"] > 20 * model["crps"]
    assert zero["brier"] > 0.95 > 0.05 > model["brier"]
    assert zero["concordance"] == 0.5 < model["concordance"]


def test_a_client_without_failures_gets_what_can_be_computed_and_counts_in_the_mean():
    rows = table(
        [200, 200, 200, 10], [False, False, False, True], client=list("aabb"), location=0.5, scale=0.3
    )
    scores = summarise(
        plan_of({"a": None, "b": None}), rows.assign(rul=120.0), OwnMetrics({"one": lambda *_: 1})
    )
    assert list(scores["clients"]["a"]) == [
        *("crps", "brier", "expected_share", "real_share", "coverage", "width", "assets", "running")
    ]
    assert scores["mean"]["expected_over_real"] == pytest.approx(forecast_of(rows).risk(CAP)[0] / (1 / 4))
    assert (scores["mean"]["rmse"], scores["mean"]["one"]) == (110, 1)
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores


def test_an_own_metric_takes_the_place_of_a_built_in_one_that_counts_running_assets():
    scores = summarise(PLAN, calibrated(9), OwnMetrics({"coverage": lambda truth, rul: len(truth)}))
    assert scores["mean"]["coverage"] == scores["clients"]["a"]["coverage"] == 9


def test_a_sample_of_many_rows_gives_nearly_the_same_scores(monkeypatch):
    rows = censored(calibrated(30_000))
    whole = metrics_of(PLAN, rows)
    monkeypatch.setattr(outcomes, "MOST_ROWS", 10_000)
    assert whole != metrics_of(PLAN, rows) == pytest.approx(whole, rel=0.04)


def test_the_warning_curve_has_the_known_answer():
    # The last three rows of a record lie within the horizon of its end.
    rows = records([[130, 90, 80, 40, 5], [120, 110, 100, 95, 60], [70, 130, 9, 9, 9]], [True, True, False])
    curve = warning_curve(PLAN, rows).set_index("threshold")
    assert curve.loc[[40, 70, 80, 90, 95, 100, 130]].to_numpy().tolist() == [
        pytest.approx(point)
        for point in [(0, 0), (0, 25), (1 / 3, 25), (1 / 3, 50), (2 / 3, 50), (2 / 3, 75), (1, 100)]
    ]
    assert metrics_of(PLAN, rows)["warning_time"] == 25
    assert metrics_of(PLAN, rows.assign(rul=0.0))["warning_time"] == 0
    assert warning_curve(PLAN, rows[rows["asset"] == 2]).empty


def test_records_that_stop_early_and_have_one_label_give_the_warning_time_of_whole_ones():
    random = np.random.default_rng(0)
    asset, age = np.repeat(np.arange(1000), 200), np.tile(np.arange(200.0), 1000)
    alarm = random.uniform(20, 100, 1000)
    rows = table(199 - age, asset=asset, age=age, rul=np.where(199 - age < alarm[asset], 10.0, 100))
    assert metrics_of(PLAN, rows)["warning_time"] == pytest.approx(np.floor(alarm).mean())
    cut = rows[rows["truth"] >= random.integers(5, 140, 1000)[asset]].copy()
    cut.loc[cut.duplicated("asset", keep="last"), ["truth", "survived"]] = NAN
    assert metrics_of(PLAN, cut)["warning_time"] == pytest.approx(alarm.mean(), rel=0.04)


def test_holdout_scores_every_row_of_running_and_failed_assets():
    federation = censor_at(make_federation(sizes=(20, 20, 20), tests=0), 55)
    federation = replace(federation, plan=federation.plan.model_copy(update={"censor": None}))
    result = securefed.run(federation, model="trend", holdout=0.5, rounds=2)
    for client, rows in result.held_out.groupby("client"):
        held = [asset for asset in federation.fleets[client].train if asset.name in set(rows["asset"])]
        assert rows["survived"].tolist() == np.concatenate([asset.rul for asset in held]).tolist()
        counts = result.validation["clients"][client]
        assert counts["running"] == sum(not asset.failed for asset in held) > 0
        assert counts["assets"] == sum(asset.failed for asset in held) > 0
