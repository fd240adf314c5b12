"""The default model, on simulated fleets that each need one of its abilities."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from small_fleets import HORIZON, as_frame, make_federation, sum_to_the_end

import securefed
from securefed.experiments.run import prepare
from securefed.rul.features.pipelines import features_of
from securefed.rul.fleet import Asset, Fleet
from securefed.rul.forecast import Forecast
from securefed.rul.models.lifetime import TEMPERING, Moments, censored_likelihood

QUICK = {"rounds": 60, "learning_rate": 0.05, "evidence": False}


def with_assets(make, sizes=(12, 12, 12)):
    """`make` gives an asset's life and readings from its site's number and a generator."""
    federation, random = make_federation(sizes), np.random.default_rng(0)

    def asset(name, site):
        sensors = make(site, random)
        age = np.arange(len(sensors), dtype=float)
        return Asset(name, age + 1, age, sensors, np.zeros(len(age), np.int64), age[-1] - age)

    fleets = {
        name: Fleet(*([asset(f"{role}{number}", site) for number in range(size)] for role in "at"))
        for site, (name, size) in enumerate(zip(federation.fleets, sizes, strict=True))
    }
    return replace(federation, fleets=fleets)


def test_a_static_attribute_that_decides_the_life_is_learnt():
    def rated(site, random):
        rating = random.uniform(20, 60)
        return np.column_stack([np.full(round(rating), rating), random.normal(size=(round(rating), 2))])

    federation = with_assets(rated)
    default, blind = (
        securefed.run(federation, **QUICK | options).metrics["mean"]["rmse_capped"]
        for options in ({}, {"features": "wear"})
    )
    assert default < 2.5 < 5 < blind


def test_sites_that_differ_do_as_well_together_as_pooled():
    def worn(site, random):
        wear = np.linspace(0, 1, int(random.integers(25, 40)) * (1 + site)) ** 3
        return random.normal(0, 0.05, (len(wear), 3)) + np.roll([1, -1, 0], site) * wear[:, None] + 5 * site

    federation = with_assets(worn, sizes=(4, 12, 20))
    together, pooled = (
        securefed.run(federation, strategy=strategy, **QUICK).metrics["mean"]["rmse_capped"]
        for strategy in ("fedavg", "central")
    )
    assert together < 1.1 * pooled < 0.2 * HORIZON


def test_running_assets_teach_that_lives_are_longer_than_their_records():
    federation = make_federation((20, 20, 20), tests=10)
    whole, cut = (securefed.run(federation, censor=age, **QUICK).metrics["mean"] for age in (None, 48))
    assert cut["rmse_capped"] < 1.5 * whole["rmse_capped"]
    assert 0.7 < cut["coverage"] < 0.95


def test_an_assets_unseen_prediction_does_not_depend_on_its_own_label():
    federation = make_federation((6,))
    (name,), first = federation.fleets, federation.fleets["plant-0"].train[0]

    def predictions(asset):
        fleets = {name: Fleet([asset, *federation.fleets[name].train[1:]])}
        task = prepare(
            replace(federation, fleets=fleets), strategy="local", rounds=20, intervals=False
        ).tasks()[name]
        sum_to_the_end([task.learner])
        return task.unseen().query("asset == @asset.name")["rul"], task.result().table([asset])["rul"]

    (unseen, seen), (other_unseen, other_seen) = predictions(first), predictions(replace(first, failed=False))
    np.testing.assert_allclose(unseen, other_unseen, atol=0.01)
    assert np.abs(seen - other_seen).max() > 0.1


def test_predict_gives_an_ordered_interval_and_a_risk_that_rises():
    federation = make_federation()
    model = securefed.run(federation, **QUICK).predictors["plant-0"]
    rows = model.predict(as_frame(federation.fleets["plant-0"].test[:1]), every_row=True, within=10)
    assert (rows["low"] >= 0).all()
    assert ((rows["low"] <= rows["rul"]) & (rows["rul"] <= rows["high"]) & (rows["high"] <= HORIZON)).all()
    assert rows["risk"].iloc[0] < 0.05 < 0.9 < rows["risk"].iloc[-1]


def test_the_loss_and_the_forecast_are_one_truncated_logistic_distribution():
    location, scale, offset, life = -1.5, 0.4, 0.15, 0.3
    logistic = stats.logistic(location, scale)
    alive, then = logistic.sf(np.log(offset)), np.log(life + offset)
    outputs = torch.tensor([location, np.log(scale)]).expand(2, 1, 1, 2)
    targets = torch.tensor([[[then, np.log(offset), failed, 1, -1]] for failed in (1, 0)])
    chances = (-censored_likelihood(outputs, targets) / scale**TEMPERING).exp()
    np.testing.assert_allclose(chances, [logistic.pdf(then) / alive, logistic.sf(then) / alive])

    forecast = Forecast(*np.array([[location], [scale], [offset]]), cap=100.0)
    assert forecast.risk(100 * life) == pytest.approx(1 - logistic.sf(then) / alive)
    assert forecast.quantile(forecast.risk(30.0)) == pytest.approx(30)
    mean = logistic.expect(
        lambda y: 100 * min(np.exp(y) - offset, 1), lb=np.log(offset), ub=30, conditional=True
    )
    assert forecast.mean() == pytest.approx(mean, rel=2e-3)


@pytest.mark.parametrize("features", ["rises", "wear", "trend"])
def test_training_and_predict_read_a_stray_before_a_silence_alike(features):
    age = np.arange(40) * 20.0 * HORIZON
    sensors = np.random.default_rng(0).normal(500, 1, (40, 3))
    sensors[20, 0] = 5000
    asset = Asset("a", age, age, sensors, np.zeros(40, np.int64), age[-1] - age)
    task = replace(prepare(make_federation(), features=features).tasks()["plant-0"], assets=[asset])
    plan, seen = task.configuration, []
    fitted = {"typical": np.full((2, 3), 500.0), "spread": np.ones((2, 3))}
    compute = partial(features_of, plan, fitted)
    Moments(task, lambda all: (seen.append((own.age, *compute([own]))) or seen[-1][1] for own in all))
    ((ages, trained_on),) = seen
    np.testing.assert_array_equal(trained_on[np.isin(ages, age)], next(compute([asset])))
