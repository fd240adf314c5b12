"""The baseline of age alone and the verdict, on simulated losses and lives."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from small_fleets import make_federation

from securefed.rul.age_alone import AgeAlone
from securefed.rul.evidence import LossRatio, headline, site_evidence
from securefed.rul.fleet import Asset

PLAN = make_federation().plan


def lived(life, name, failed=True):
    age = np.arange(life + 1.0)
    return Asset(str(name), age, age, np.zeros((life + 1, 3)), np.zeros(life + 1, int), life - age, failed)


def fleet(count, seed=0):
    return [lived(life, n) for n, life in enumerate(np.random.default_rng(seed).integers(20, 90, count))]


def predicted(assets, error, seed=0):
    """Predictions without intervals, each asset's off by about `error`."""
    random, tables = np.random.default_rng(seed), []
    for asset in assets:
        rul = np.clip(asset.rul + error * random.normal(), 0, PLAN.data.horizon)
        columns = {"age": asset.age, "rul": rul, "truth": asset.truth, "survived": asset.rul}
        tables.append(pd.DataFrame(columns).assign(client="a", asset=asset.name))
    return pd.concat(tables, ignore_index=True).assign(location=np.nan, scale=np.nan)


def test_age_alone_is_kaplan_meiers_curve_given_the_age():
    assets = [replace(asset, failed=number % 3 > 0) for number, asset in enumerate(fleet(60))]
    curve = KaplanMeierFitter().fit([own.life for own in assets], [own.failed for own in assets]).predict
    age = np.array([0.0, 25, 40.5, 60])
    expected = 1 - curve(age + 17).to_numpy() / curve(age).to_numpy()
    np.testing.assert_allclose(AgeAlone.fitted(assets, age).risk(17), expected, atol=1e-9)


def test_age_alone_never_knows_the_life_of_the_asset_that_it_predicts():
    assets, age = fleet(25), np.zeros(25)
    names = np.array([asset.name for asset in assets])
    before = AgeAlone.fitted(assets, age, names).mean(100)
    assets[7] = lived(2, 7)
    after = AgeAlone.fitted(assets, age, names).mean(100)
    assert after[7] == before[7]
    assert after[8] < before[8]


def test_an_asset_older_than_every_life_is_due_and_one_in_a_fleet_without_failures_is_not():
    age = np.array([10.0, 50])
    assert AgeAlone.fitted([lived(30, "a")], age).risk(5).tolist() == [0, 1]
    assert AgeAlone.fitted([lived(30, "a", failed=False)], age).risk(50).tolist() == [0, 0]


@pytest.mark.parametrize("count", [5, 30, 300])
def test_two_equally_good_models_seldom_differ_clearly(count):
    random = np.random.default_rng(0)
    draws = random.exponential(size=(1000, 1, count)) * random.gamma(4, size=(1000, 2, count))
    ratios = [LossRatio.of(*losses, count) for losses in draws]
    assert 0.02 < np.mean([own.is_lower or own.is_higher for own in ratios]) < 0.09


def test_a_tiny_difference_is_no_clear_one_however_sure_it_is():
    losses = np.random.default_rng(0).exponential(size=30_000)
    assert not LossRatio.of(1.01 * losses, losses, 1000).is_higher
    assert LossRatio.of(1.05 * losses, losses, 1000).is_higher


@pytest.mark.parametrize(
    ("count", "shared", "alone", "verdict", "opening"),
    [
        (60, 1, 4, "paid", "Joining paid"),
        (60, 4, 1, "alone-better", "Training alone was better"),
        (60, 2, 2, "no-difference", "Joining made no clear difference"),
        (6, 2, 2, "too-few", "There are too few failures"),
        (2, 1, 9, "too-few", "There are too few failures"),
        (60, 60, 1, "alone-better", "The shared model is WORSE THAN AGE ALONE"),
    ],
)
def test_the_verdict_follows_the_paired_losses(count, shared, alone, verdict, opening):
    tests = fleet(count, seed=1)
    found = site_evidence(PLAN, fleet(40), predicted(tests, shared), predicted(tests, alone, 1), unseen=False)
    assert (found["verdict"], found["failures"], found["worse_than_age"]) == (verdict, count, shared == 60)
    assert found["sentence"].startswith(opening)


def test_the_headline_counts_the_clients_and_leads_with_the_worst():
    def judged(count, shared, alone):
        tests = fleet(count, seed=1)
        return site_evidence(
            PLAN, fleet(40), predicted(tests, shared), predicted(tests, alone, 1), unseen=False
        )

    assert headline({"a": judged(60, 1, 4), "b": judged(60, 60, 1), "c": judged(2, 1, 1)}) == (
        "The model is WORSE THAN AGE ALONE at 1 of 3 clients. Joining paid at 1. "
        "Training alone was better at 1. There are too few failures to tell at 1. "
        "The model beats age alone at 1."
    )


def test_running_assets_alone_give_no_verdict():
    running = [replace(asset, failed=False) for asset in fleet(50)]
    found = site_evidence(PLAN, running, predicted(running, 9), None, unseen=True)
    assert (found["verdict"], found["assets"], found["worse_than_age"]) == ("too-few", 50, False)
