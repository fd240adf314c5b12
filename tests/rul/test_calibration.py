"""The calibration's sums, on simulated fleets whose true distribution of life is known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import brentq
from small_fleets import HORIZON, make_federation

from securefed.dp import accounting
from securefed.dp.ledger import Ledger, Policy
from securefed.experiments.run import prepare
from securefed.learning.policy import check_policy
from securefed.rul import calibration
from securefed.rul.calibration import Calibration
from securefed.rul.estimates import SHIFTS, estimates_of
from securefed.rul.fleet import Asset
from securefed.rul.forecast import OFFSET, Forecast
from securefed.rul.landmarks import MOMENTS, Landmarks
from securefed.rul.resolve import resolve

PLAN = make_federation((1, 1, 1, 1)).plan


def plan_with(**options):
    return resolve(PLAN.with_options(model="trend", **options))


def asset_of(life, *, failed=True, rows=2):
    age = np.linspace(0, life, rows)
    return Asset("", age, age, np.zeros((rows, 3)), np.zeros(rows, np.int64), life - age, failed)


def calibrated(plan, landmarks, outputs, seed=0):
    """The shifts that one client with all the assets finds, under the noise of the plan's sums."""
    learner, random = Calibration(plan, lambda: (landmarks, list(outputs))), np.random.default_rng(seed)
    while query := learner.describe():
        total = learner.contribute()
        if query.charge:
            deviation = query.clip * query.charge.noise_multiplier * plan.budget.noise_factor
            total += deviation * random.normal(size=len(total))
        learner.absorb(total)
    return learner.export()


def forecast_of(plan, learnt, outputs):
    age = np.ones(len(outputs))
    found = estimates_of(plan, learnt, outputs, age)
    return Forecast.of(plan, found.location, found.scale, age)


RISK = 0.045  # within a horizon, at any age


@pytest.fixture(scope="module")
def rare_failures():
    """Records of up to six horizons. They have a row at each end only, as if rows marked changes."""
    random = np.random.default_rng(0)
    lives = random.exponential(-HORIZON / np.log1p(-RISK), 7000)
    watched = random.uniform(0.5, 6, len(lives)) * HORIZON
    assets = [asset_of(min(life, end), failed=life < end) for life, end in zip(lives, watched, strict=True)]
    return Landmarks.of(plan_with(), assets)


def outputs_with(risk):
    def excess(location):
        return Forecast.of(PLAN, np.array([location]), np.ones(1), np.ones(1)).risk(HORIZON)[0] - risk

    return np.array([brentq(excess, 0, 20), 0.0])


@pytest.mark.parametrize("epsilon", [np.inf, 3])
@pytest.mark.parametrize("output", [outputs_with(RISK / 3), outputs_with(RISK * 3), np.array(1.0)], ids=str)
def test_a_rare_risk_comes_out_right_from_a_wrong_start(rare_failures, output, epsilon):
    plan = plan_with(epsilon=epsilon, assets=7000)
    outputs = np.broadcast_to(output, (7000, MOMENTS, *output.shape))
    forecast = forecast_of(plan, calibrated(plan, rare_failures, outputs), output[None])
    assert forecast.risk(HORIZON)[0] == pytest.approx(RISK, rel=0.12)
    assert forecast.risk(HORIZON / 4)[0] == pytest.approx(RISK / 4, rel=0.3)


def worn_fleet(count, *, bias, scale, seed):
    """A model that sees each life with a logistic error of scale 0.1, and reports this `bias` and `scale`."""
    random = np.random.default_rng(seed)
    lives = random.integers(2 * HORIZON, 4 * HORIZON, count)
    landmarks = Landmarks.of(plan_with(), [asset_of(life, rows=life + 1) for life in lives])
    location = np.log(landmarks.survived / HORIZON + OFFSET) + random.logistic(bias, 0.1, (count, 1))
    return landmarks, np.stack([location, np.full_like(location, np.log(scale))], axis=-1)


def coverage_of(plan, learnt, **model):
    """On new assets, at the rows before failure where the cap does not help."""
    landmarks, outputs = worn_fleet(500, seed=99, **model)
    inside = (outputs[..., 0] - model["bias"] < np.log(0.8)) & (landmarks.survived >= 1)
    low, high = forecast_of(plan, learnt, outputs[inside]).interval(0.8)
    return np.mean((low <= landmarks.survived[inside]) & (landmarks.survived[inside] <= high))


@pytest.mark.parametrize("model", [{"bias": 0.2, "scale": 0.05}, {"bias": 0, "scale": 0.2}], ids=str)
@pytest.mark.parametrize(
    ("count", "epsilon", "margin"), [(700, np.inf, 0.04), (700, 3, 0.08), (700, 1, 0.12), (20, np.inf, 0.15)]
)
def test_intervals_cover_what_they_say(model, count, epsilon, margin):
    plan = plan_with(epsilon=epsilon, assets=count)
    learnt = calibrated(plan, *worn_fleet(count, seed=1, **model))
    assert abs(coverage_of(plan, {}, **model) - 0.8) > 0.13
    assert coverage_of(plan, learnt, **model) == pytest.approx(0.8, abs=margin)


def test_a_model_that_is_far_too_unsure_is_narrowed_near_failure_too():
    shifts = calibrated(plan_with(), *worn_fleet(700, bias=-0.1, scale=0.4, seed=1))[SHIFTS]
    np.testing.assert_allclose(shifts[1, :4], np.log(0.1 / 0.4), atol=0.2)


def test_noise_alone_moves_the_shifts_little():
    plan = plan_with(epsilon=1, assets=220)
    landmarks, outputs = worn_fleet(220, bias=0, scale=0.1, seed=1)
    shifts = np.array([calibrated(plan, landmarks, outputs, seed)[SHIFTS] for seed in range(20)])
    assert np.all(np.sqrt(np.mean(shifts**2, axis=(0, 2))) < [0.8, 0.5])


def test_a_fleet_without_labels_gives_no_intervals():
    landmarks, outputs = worn_fleet(5, bias=0, scale=0.1, seed=1)
    assert not calibrated(plan_with(), replace(landmarks, survived=landmarks.survived * np.nan), outputs)


def odd_assets(random):
    """Any length and any predictions, which often are as wrong as they can be."""
    for _ in range(300):
        asset = asset_of(HORIZON * 10 ** random.uniform(-1, 3), failed=random.random() < 0.7, rows=50)
        extremes = random.choice([-3, -1.9, 0, 0.5, 9, np.inf, np.nan], 2)
        location = np.where(np.arange(MOMENTS) < random.integers(MOMENTS), *extremes)
        yield asset, np.column_stack([location, np.full(MOMENTS, random.uniform(-5, 1))])


@pytest.mark.parametrize("target", ["rul", "fraction"])
def test_no_asset_passes_the_bound(target):
    plan, norms = plan_with(epsilon=3, assets=300, target=target), []
    for asset, outputs in odd_assets(np.random.default_rng(0)):
        observed = Landmarks.of(plan, [asset]), [outputs]
        learner = Calibration(plan, lambda observed=observed: observed)
        norms.append(np.linalg.norm(learner.contribute()) / learner.describe().clip)
    assert 0.6 < np.max(norms) <= 1 + 1e-12


def test_no_outcome_is_clipped(monkeypatch):
    """A clip that caught early failures more often than long lives would bias the risk."""
    plan, loads = plan_with(epsilon=3, assets=300), []
    monkeypatch.setattr(calibration, "clip_factors", lambda load, bound: loads.append(load / bound) or 1)
    assets, outputs = zip(*odd_assets(np.random.default_rng(0)), strict=True)
    Calibration(plan, lambda: (Landmarks.of(plan, assets), list(outputs))).contribute()
    assert 0.99 < np.max(loads) < 1.03


def test_landmarks_cover_a_record_evenly_and_never_miss_its_end():
    sparse, regular = asset_of(1000 * HORIZON), asset_of(63, rows=64)
    landmarks = Landmarks.of(plan_with(), [sparse, regular])
    np.testing.assert_allclose(landmarks.duration.sum(axis=1), [1000, 64 / HORIZON], rtol=1e-6)
    np.testing.assert_allclose((landmarks.duration * (landmarks.survived < HORIZON)).sum(axis=1), 1)
    np.testing.assert_array_equal(landmarks.survived[1], np.maximum(regular.rul[landmarks.row[1]], 0.25))


@pytest.mark.parametrize("target", ["rul", "fraction"])
def test_a_point_keeps_its_numbers_and_a_distribution_gives_its_means(target):
    plan, age, learnt = plan_with(target=target), np.array([10.0]), {SHIFTS: np.array([[1.0], [np.log(2)]])}
    point, plain = (estimates_of(plan, own, np.array([0.5]), age) for own in (learnt, {}))
    assert point[:2] == plain[:2] == (0.5, 15 if target == "rul" else 10)
    assert np.isfinite(point[2:]).all()
    assert np.isnan(plain[2:]).all()

    found = estimates_of(plan, learnt, np.array([[-0.5, np.log(0.1)]]), age)
    forecast = Forecast.of(plan, np.array([-0.4]), np.array([0.2]), age)
    output = forecast.mean() / HORIZON if target == "rul" else forecast.mean_fraction(age)
    np.testing.assert_allclose(found, [output, forecast.mean(), [-0.4], [0.2]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "gbdt", "features": "thesis"},
        {"cohorts": 2, "rounds": 4},
        {"dropouts": 1, "trust": "local", "local_steps": 2},
        {"sampling_rate": 0.3, "cohorts": 2, "rounds": 4, "epsilon": 1},
        {"unit": "client", "epsilon": 1000},
    ],
    ids=str,
)
def test_the_sums_spend_the_plans_epsilon_and_fit_its_reservation(options):
    experiment = prepare(
        make_federation((2,) * 6), **{"model": "trend", "epsilon": 3, "assets": 5000, "rounds": 3} | options
    )
    plan, learner, queries = experiment.plan, experiment.learners()["plant-0"], []
    while query := learner.describe():
        queries.append(query)
        learner.absorb(learner.contribute())
    assert queries[-1].label == "calibration"
    epsilon, cohorts = plan.privacy.epsilon, plan.aggregation.cohorts
    spent = []
    for cohort in range(cohorts):
        ledger = Ledger(None, Policy(epsilon, unit=plan.privacy.unit))
        ledger.reserve("id", check_policy(plan, ["no-ledger"], ledger))
        charges = [query.charge for query in queries[cohort::cohorts]]
        for round, charge in enumerate(charges):
            ledger.charge(b"run", round, charge, reservation="id")
        spent.append(accounting.epsilon(charges, plan.privacy.delta))
    assert 0.98 * epsilon < max(spent) <= epsilon


def test_under_too_much_noise_training_keeps_the_whole_budget():
    options = {"model": "trend", "epsilon": 3, "rounds": 3}
    first, second = (
        prepare(make_federation(), intervals=own, **options).learners()["plant-0"] for own in (None, False)
    )
    while query := second.describe():
        assert first.describe() == query
        for learner in (first, second):
            learner.absorb(np.zeros(query.length))
    assert first.describe() is None
    assert SHIFTS not in first.export()
