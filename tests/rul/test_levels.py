"""The default model's features."""

from dataclasses import replace

import numpy as np
import pytest
from small_fleets import HORIZON, SENSORS, make_asset, make_federation, sum_to_the_end

from securefed.rul.features.levels import level_names, levels, wear
from securefed.rul.features.pipelines import PIPELINES
from securefed.rul.features.readings import with_held_rows, without_strays
from securefed.rul.features.references import find_references
from securefed.rul.fleet import Asset

pytestmark = pytest.mark.filterwarnings("error")

FEDERATION = make_federation()
PLAN = FEDERATION.plan
FITTED = sum_to_the_end([find_references(PLAN, own.train, None) for own in FEDERATION.fleets.values()])[
    0
].export()
ASSET = make_asset("a", np.random.default_rng(3))


def with_readings(asset, rows, column, value):
    sensors = asset.sensors.copy()
    sensors[rows, column] = value
    return replace(asset, sensors=sensors)


def one_sensor(readings, age=None):
    age = np.arange(len(readings), dtype=float) if age is None else np.array(age, float)
    return Asset(
        "a", age, age, np.array(readings, float)[:, None], np.zeros(len(age), np.int64), age[-1] - age
    )


AWKWARD = {
    "ordinary": ASSET,
    "strays": with_readings(with_readings(ASSET, [0, 9, 10, 11], 0, -999), [20, 21, 30], 1, 1e6),
    "a lasting jump": with_readings(ASSET, slice(25, None), 2, 1e4),
    "unread at first": with_readings(ASSET, slice(8), 1, np.nan),
    "uneven rows": replace(
        ASSET, age=np.append(0, np.random.default_rng(0).lognormal(0, 2, len(ASSET) - 1).cumsum())
    ),
    "huge": replace(ASSET, sensors=ASSET.sensors * np.geomspace(1, 1e300, len(ASSET))[:, None]),
}


@pytest.mark.parametrize("name", ["rises", "levels", "wear"])
@pytest.mark.parametrize("kind", AWKWARD)
def test_no_feature_changes_when_later_rows_do(name, kind):
    asset, features, names = AWKWARD[kind], PIPELINES[name].compute, PIPELINES[name].names
    whole = features(PLAN, FITTED, asset)
    assert whole.shape == (len(asset), len(names(SENSORS)))
    assert np.abs(whole).max() < 100
    for rows in range(1, len(asset)):
        other = with_readings(
            replace(asset, rul=asset.rul + 7, failed=False), slice(rows, None), slice(None), 3.0
        )
        for changed in (asset.until(rows), other):
            np.testing.assert_allclose(features(PLAN, FITTED, changed)[:rows], whole[:rows], atol=1e-5)


def test_levels_see_an_offset_that_an_assets_own_past_hides():
    higher = replace(ASSET, sensors=ASSET.sensors + np.array([0, 0, 3]))
    np.testing.assert_allclose(wear(PLAN, FITTED, higher), wear(PLAN, FITTED, ASSET), atol=1e-5)
    column = level_names(SENSORS).index("hum level")
    assert (levels(PLAN, FITTED, higher) - levels(PLAN, FITTED, ASSET))[:, column].min() > 1


@pytest.mark.parametrize(
    ("rows", "value"), [([0], -999), ([0, 1, 2], -9999), (range(12, 22), -999), ([40], 0), ([40, 41], 1e7)]
)
def test_a_stray_reading_leaves_the_last_rows_features_nearly_as_they_were(rows, value):
    asset = make_asset("a", np.random.default_rng(0))
    spoilt = with_readings(asset, list(rows), 0, value)
    assert np.abs(levels(PLAN, FITTED, spoilt) - levels(PLAN, FITTED, asset))[-1].max() < 0.5


def test_a_jump_counts_from_its_third_row_and_in_a_counter_at_once():
    noise = np.random.default_rng(0).normal(size=20)
    cleaned = without_strays(one_sensor([*noise, 500, 501, 502, 503])).sensors[:, 0]
    assert cleaned.tolist() == [*noise, noise[-1], noise[-1], 502, 503]
    counter = [0] * 8 + [1] * 8 + [2] * 8 + [5000]
    assert without_strays(one_sensor(counter)).sensors[:, 0].tolist() == counter


def test_rows_that_mark_changes_are_held_through_the_time_between():
    asset = one_sensor([1, 2, 2], age=[0, HORIZON, HORIZON + 1])
    held, own = with_held_rows(asset, HORIZON)
    assert own.tolist() == [0, 16, 17]
    assert held.sensors[:, 0].tolist() == [1] * 16 + [2, 2]
    np.testing.assert_allclose(held.age[:17], np.linspace(0, HORIZON, 17))
    np.testing.assert_allclose(held.age + held.rul, HORIZON + 1)
