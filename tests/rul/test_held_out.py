"""Which assets a model is calibrated and judged on, and what that leaves of the model itself."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from own_networks import Rowwise
from small_fleets import make_federation, same_tensors, sum_to_the_end

import securefed
from securefed.experiments.run import prepare
from securefed.rul.estimates import SHIFTS
from securefed.rul.forecast import Forecast
from securefed.rul.held_out import held_out
from securefed.rul.predictor import Predictor

FLEETS = make_federation()
PRIVATE = {"epsilon": 3, "assets": 5000, "zero_noise": True, "noise_seed": 1}


def tasks_of(federation=FLEETS, changes=None, **options):
    tasks = prepare(federation, **{"model": "trend", "rounds": 3} | options).tasks()
    return [replace(task, **changes or {}) for task in dict.fromkeys(tasks.values())]


def trained(tasks):
    sum_to_the_end([task.learner for task in tasks])
    return tasks


def noting(labels):
    """Lists the label of each sum after the first."""

    def note(learners):
        labels.extend(query.label for query in [learners[0].describe()] if query)
        return learners

    return note


def weights_of(task):
    return {name: tensor for name, tensor in task.learner.export().items() if name != SHIFTS}


def aside_of(task):
    return [task.assets[index] for index in np.flatnonzero(held_out(task.configuration, task.assets))]


def without_aside(task, **options):
    kept = [asset for asset in task.assets if asset not in aside_of(task)]
    return replace(task, assets=kept, configuration=task.configuration.with_options(**options))


KINDS = [
    {},
    {"strategy": "fedper", "features": "fleet"},
    {"strategy": "central"},
    {"model": "gbdt", "depth": 2},
    {"model": Rowwise},
]


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_the_model_trains_on_all_assets_and_a_trial_predicts_the_held_out_ones(options):
    tasks, plain = trained(tasks_of(**options)), trained(tasks_of(intervals=False, **options))
    trial = trained([without_aside(task, intervals=False) for task in tasks])[-1]
    assert same_tensors(weights_of(tasks[-1]), plain[-1].learner.export())
    assert plain[-1].unseen().empty
    assert list(plain[-1].unseen()) == list(tasks[-1].unseen())
    learnt = trial.learner.export() | {SHIFTS: tasks[-1].learner.export()[SHIFTS]}
    expected = Predictor(trial.configuration, trial.model, trial.client, learnt).table(aside_of(tasks[-1]))
    pd.testing.assert_frame_equal(tasks[-1].unseen(), expected)
    assert expected["scale"].gt(0).all()


def test_validation_assets_spare_the_trial():
    tasks, labels = tasks_of(model="lstm", hidden=4), []
    sum_to_the_end([task.learner for task in tasks], noting(labels))
    assert labels.count("update") == 3
    validating = {tasks[1].assets[index].name for index in tasks[1].stages.fitting.validating}
    assert set(tasks[1].unseen().dropna(subset="scale")["asset"]) == validating
    assert len(validating) == 2


def test_a_site_gives_up_one_asset_of_two_and_never_its_only_one():
    assets = FLEETS.fleets["plant-1"].train
    for seed in range(20):
        plan = FLEETS.plan.with_options(seed=seed)
        assert [held_out(plan, assets[:count]).sum() for count in (1, 2)] == [0, 1]


def test_under_privacy_no_lot_depends_on_another_asset():
    plan = FLEETS.plan.with_options(**PRIVATE)
    assets = [replace(FLEETS.fleets["plant-0"].train[0], name=str(number)) for number in range(2000)]
    aside = held_out(plan, assets)
    assert aside.mean() == pytest.approx(0.15, abs=0.02)
    assert [held_out(plan, [asset])[0] for asset in assets] == list(aside)


def test_a_private_site_without_tests_keeps_some_assets_out_of_every_sum():
    tasks = trained(tasks_of(changes={"has_tests": False}, **PRIVATE))
    smaller = trained([replace(without_aside(task), has_tests=True) for task in tasks])
    assert same_tensors(tasks[1].learner.export(), smaller[1].learner.export())
    pd.testing.assert_frame_equal(tasks[1].unseen(), smaller[1].result().table(aside_of(tasks[1])))
    assert smaller[1].unseen().empty
    assert tasks[1].digest() != replace(tasks[1], has_tests=True).digest()


@pytest.mark.parametrize("model", ["lifetime", "trend", "lstm", "gbdt", Rowwise])
def test_a_private_site_that_is_left_without_assets_adds_nothing(model):
    task = tasks_of(changes={"has_tests": False}, model=model, **PRIVATE)[1]
    task = replace(task, assets=aside_of(task)[:1])
    while task.learner.describe():
        vector = task.learner.contribute()
        assert not vector.any()
        task.learner.absorb(vector)
    assert set(task.unseen()["asset"]) == {task.assets[0].name}


def test_a_module_that_fails_on_one_asset_does_not_stop_a_private_calibration():
    def picky(rows):
        return rows * np.nan if rows.shape[-2] == 33 else rows

    task = tasks_of(model=partial(Rowwise, before=picky), **PRIVATE)[0]
    others, with_odd = (
        task,
        replace(task, assets=[*task.assets, replace(task.assets[0].until(33), name="odd")]),
    )
    while query := others.learner.describe():
        total = others.learner.contribute()
        if query.label == "calibration":
            np.testing.assert_allclose(with_odd.learner.contribute(), total)
        for own in (others, with_odd):
            own.learner.absorb(total.copy())
    assert SHIFTS in with_odd.learner.export()


@pytest.mark.parametrize(
    "options",
    [*KINDS[1:4], {"model": "lstm", "hidden": 4}, {"model": "lifetime"}, {"strategy": "fedper", **PRIVATE}],
    ids=str,
)
def test_a_restart_after_every_sum_changes_nothing(options):
    steady = trained(tasks_of(changes={"has_tests": False}, **options))
    tasks = [replace(task) for task in steady]

    def restarted(learners):
        tasks[:] = [replace(task) for task in tasks]
        for task, old in zip(tasks, learners, strict=True):
            task.learner.restore(old.save())
            assert task.learner.progress() == old.progress()
        return [task.learner for task in tasks]

    sum_to_the_end([task.learner for task in tasks], restarted)
    assert same_tensors(tasks[-1].learner.export(), steady[-1].learner.export())
    assert len(tasks[-1].unseen())
    pd.testing.assert_frame_equal(tasks[-1].unseen(), steady[-1].unseen())


def test_progress_rises_to_one_with_the_last_sum():
    shares = []
    sum_to_the_end(
        [task.learner for task in tasks_of()],
        lambda learners: shares.append(learners[0].progress()) or learners,
    )
    assert shares == sorted(shares)
    assert shares[-2] < shares[-1] == 1


def test_a_model_that_scores_its_own_assets_needs_no_trial():
    tasks, labels = tasks_of(model="lifetime", rounds=40), []
    sum_to_the_end([task.learner for task in tasks], noting(labels))
    assert labels.count("gradient") == 40
    rows = pd.concat([task.unseen() for task in tasks])
    assert rows.groupby(["client", "asset"]).ngroups == 30
    rows = rows[rows["truth"].between(1, 29)]
    forecast = Forecast.of(tasks[0].configuration, *rows[["location", "scale", "age"]].to_numpy().T)
    assert rows["truth"].between(*forecast.interval(0.8)).mean() == pytest.approx(0.8, abs=0.06)
    np.testing.assert_allclose(rows["rul"], forecast.mean())


@pytest.mark.parametrize("strategy", ["fedavg", "local"])
def test_a_saved_model_has_its_intervals_and_a_baseline_has_none(tmp_path, strategy):
    result = securefed.run(FLEETS, model="trend", strategy=strategy, rounds=3, out=tmp_path)
    tests = FLEETS.fleets["plant-1"].test
    table = securefed.load(tmp_path, "plant-1").table(tests)
    pd.testing.assert_frame_equal(table, result.predictors["plant-1"].table(tests))
    assert table["scale"].gt(0).all()
    assert securefed.run(FLEETS, model="km", strategy="local").predictions["scale"].isna().all()


@pytest.mark.parametrize("strategy", ["fedavg", "central"])
def test_a_large_site_is_scored_on_enough_of_its_assets(strategy, monkeypatch):
    monkeypatch.setattr("securefed.rul.held_out.ENOUGH_ROWS", 100)
    monkeypatch.setattr("securefed.rul.held_out.ENOUGH_FAILURES", 12)
    result = securefed.run(make_federation((30, 30, 30), tests=0), strategy=strategy, rounds=30)
    assert result.held_out.groupby(["client", "asset"]).ngroups == 36
    assert sum(own["assets"] for own in result.evidence.values()) == 36
    assert all("alone" in own["crps"] for own in result.evidence.values())
