"""What rows mean: time, failure, gaps, regimes and labels."""

import numpy as np
import pandas as pd
import pytest
from fleet_tables import DATA, assert_same, table
from hypothesis import given
from hypothesis import strategies as st

from securefed.errors import InputError
from securefed.rul.data.assets import read_assets
from securefed.rul.plan import Data

nan = np.nan


def read(frame, role="train", **changes):
    return read_assets(frame, Data(**DATA.model_dump() | changes), role=role)


def one(cycle=(1, 2, 3), **columns):
    return pd.DataFrame({"unit": "a", "cycle": cycle, "mode": "m", "x": 1.0} | columns)


@given(st.lists(st.integers(2, 8), min_size=2, max_size=4), st.integers(0, 99), st.integers(1, 8))
def test_a_row_depends_on_no_other_asset_and_no_later_row(lives, seed, rows):
    frame = table(lives, seed)
    frame.loc[frame.index % 3 == seed % 3, "speed"] = nan
    for asset, (_, own) in zip(read(frame)[0], frame.groupby("unit"), strict=True):
        alone = read(own.iloc[:rows], role="predict")[0][0]
        for column in ("stamps", "age", "sensors", "regime"):
            np.testing.assert_array_equal(getattr(alone, column), getattr(asset.until(rows), column))


def test_gaps_take_the_reading_before_and_are_counted():
    frame = one([1, 2, 3, 4, 1, 2], unit=list("aaaabb"), x=["", "1.5", "N/A", None, "nan", 2])
    (a, b), notes = read(frame)
    np.testing.assert_array_equal(np.r_[a.sensors, b.sensors].ravel(), [nan, 1.5, 1.5, 1.5, nan, 2])
    assert notes[0] == "filled 2 gaps with the reading before (2 in 'x')"
    assert notes[1].startswith("left 2 gaps empty")


def test_uneven_decimal_time():
    asset = read(one([10.5, 0.25, 1]))[0][0]
    assert (asset.stamps.tolist(), asset.rul.tolist()) == ([0.25, 1, 10.5], [10.25, 9.5, 0])


TIMES = pd.to_datetime(["2024-01-12 08:30", "2024-01-13 00:00", "2024-02-01 20:30"])
SPELLINGS = [
    "%Y-%m-%d %H:%M",
    "%Y-%m-%dT%H:%M:%S.%fZ",
    "%d/%m/%Y %H:%M",
    "%m/%d/%Y %I:%M %p",
    "%d.%m.%y %H:%M",
]
SPELLINGS += ["%Y/%m/%d %H:%M:%S", "%d-%b-%Y %H:%M", "%b %d, %Y %I:%M %p", "%Y-%m-%d %H:%M:%S,000 UTC"]


@pytest.mark.parametrize(
    "times",
    [
        TIMES,
        TIMES.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        ["2024-01-12 09:30+01:00", "2024-01-13 02:00+02:00", "2024-02-01 20:30Z"],
        ["12/1/2024 8:30", "13/1/2024", "1/2/2024 20:30"],
        *(TIMES.strftime(spelling) for spelling in SPELLINGS),
    ],
)
def test_timestamps(times):
    asset = read(one(times), time_unit="hours")[0][0]
    assert asset.age.tolist() == [0, 15.5, 492]
    np.testing.assert_array_equal(asset.stamps, TIMES.to_numpy())


@pytest.mark.parametrize(
    ("times", "unit", "message"),
    [
        (TIMES, None, "timestamps need data.time_unit"),
        ([45000.5, 45001.5], "hours", "leave data.time_unit out"),
        (["01/02/2024", "03/02/2024"], "days", "row 1, .* may have the day or the month first"),
        (["13/02/2024", "02/14/2024"], "days", "row 2, .* is not a date"),
        (["2024-02-28", "2024-02-30"], "days", "row 2, .* is not a date"),
        (["2024-02-28", "now"], "days", "row 2, .* is not a date"),
        (["23:00", "01:00"], "hours", "row 1, .* is not a date"),
        (["2024-01-01 10:00", "2024-01-01 11:00Z"], "hours", "row 2, .* time zone"),
    ],
)
def test_unclear_times_are_refused(times, unit, message):
    with pytest.raises(InputError, match=message):
        read(one(times), time_unit=unit)


@pytest.mark.parametrize(
    ("marks", "failed"),
    [([0, 0, 1], True), (["Yes"] * 3, True), ([nan, nan, 1], True), ([False] * 3, False), ([""] * 3, False)],
)
def test_a_running_asset_has_a_lower_bound_and_is_not_failed(marks, failed):
    (asset,), notes = read(one(broke=marks), ends_in_failure=None, failed="broke")
    assert (asset.failed, asset.rul.tolist(), asset.sensors.shape) == (failed, [2, 1, 0], (3, 1))
    assert any("still running" in note for note in notes) != failed


@pytest.mark.parametrize(
    ("frame", "changes", "message"),
    [
        (one(f=[0, 1, 1]), {"failed": "f", "ends_in_failure": None}, "row 2, .* give --downtime"),
        (one(f=[0, 0, 2]), {"failed": "f", "ends_in_failure": None}, "row 3, .* should be 1 or 0"),
        (one(), {"ends_in_failure": None}, "give either ends_in_failure"),
        (one(), {"ends_in_failure": False}, "give either ends_in_failure"),
        (one(rul=[50, 49, 48]), {}, "row 3, column 'rul': .* has life left"),
        (one(mode=["", "m", "m"]), {}, "row 1, .* has no regime"),
        (one(range(200), mode=np.arange(200) / 7), {}, "needs edges in data.bins"),
        (one(), {"features": ("x", "RUL")}, "'RUL' is already the label"),
        (one(), {"features": ("x", "Cycle")}, "'Cycle' is already in data.time"),
        (one(**{"consumed_life [%]": 1}), {}, "'consumed_life .%.' is a label"),
    ],
)
def test_what_would_teach_a_wrong_label_is_refused(frame, changes, message):
    with pytest.raises(InputError, match=message):
        read(frame, **changes)


@pytest.mark.parametrize(
    "disguise",
    [
        lambda age, life: 60 * (life - age),
        lambda age, life: np.minimum(life - age, 10),
        lambda age, life: (age / life).round(4),
        lambda age, life: life,
    ],
)
def test_a_label_under_another_name_is_refused(disguise):
    frame = table(range(20, 60, 4))
    frame["x"] = disguise(frame["cycle"] - 1, frame.groupby("unit")["cycle"].transform("max") - 1)
    with pytest.raises(InputError, match="column 'x': this column is the"):
        read(frame)


def test_a_clock_and_a_good_sensor_are_no_labels():
    frame = table([3000, 3001, 3002, 3003]).assign(odometer=lambda rows: 7.0 * rows["cycle"])
    frame["wear"] = frame["cycle"] / 3000 + np.random.default_rng(0).normal(0, 0.01, len(frame))
    assert read(frame)[0][0].sensors.shape[1] == 4


def test_a_training_files_rul_is_never_a_feature():
    assert_same(read(one(RUL=[2, 1, 0]))[0], read(one())[0])


def test_test_assets_are_scored_where_the_truth_is_known():
    frame = one([1, 2, 1, 2], unit=list("aabb"))
    (a,), notes = read(frame.assign(rul=[nan, 40, nan, nan]), "test")
    np.testing.assert_array_equal(a.rul, [nan, 40])
    assert "left out 1 test assets" in notes[0]
    (a, b), _ = read(frame.assign(f=[0, 0, 0, 1]), "test", failed="f", ends_in_failure=None)
    assert [(own.failed, own.rul.tolist()) for own in (a, b)] == [(False, [1, 0]), (True, [1, 0])]
    with pytest.raises(InputError, match="a test file needs a column 'rul'"):
        read(frame, "test")


def test_a_test_asset_without_a_label_is_running_only_if_a_column_says_so():
    frame = one([1, 2, 1, 2, 1, 2], unit=list("aabbcc"), rul=[nan, 40, nan, nan, nan, nan])
    plan = {"failed": "f", "ends_in_failure": None}
    assert [own.name for own in read(frame, "test", **plan)[0]] == ["a"]
    assets, _ = read(frame.assign(f=[0, 0, 0, 0, 0, 1]), "test", **plan)
    assert [own.failed for own in assets] == [True, False, True]
    np.testing.assert_array_equal([own.rul for own in assets], [[41, 40], [1, 0], [1, 0]])
    np.testing.assert_array_equal([own.truth for own in assets], [[nan, 40], [nan, nan], [1, 0]])


def test_prediction_needs_no_labels_and_takes_one_assets_file(tmp_path):
    plan = {"features": ("x",), "failed": "f", "ends_in_failure": None}
    one(rul="?!").drop(columns="unit").to_csv(tmp_path / "pump 7.csv", index=False)
    (asset,), _ = read(tmp_path / "pump 7.csv", "predict", **plan)
    assert asset.name == "pump 7" and np.isnan(asset.rul).all()
    with pytest.raises(InputError, match="no column 'unit'"):
        read(one().rename(columns={"unit": "pump"}), "predict", **plan)


def test_binned_regimes_count_in_mixed_radix():
    frame = one([1, 2, 3, 4], load=[0.1, 4.9, nan, 5], height=[3, 15, 25, 9.9])
    asset = read(frame, regime=("load", "height"), bins={"load": [5], "height": [10, 20]})[0][0]
    assert asset.regime.tolist() == [0, 1, 2, 3]


def test_a_regimes_code_is_the_same_in_any_spelling_and_process():
    spellings = ([1, 2, 1], [1.0, 2.0, nan], ["1,0", " 2.00", "1"])
    codes = [read(one(mode=mode))[0][0].regime.tolist() for mode in spellings]
    assert codes[0] == codes[2] and codes[0][:2] == codes[1][:2] == [3531316448935941433, 1168240197162308044]


def test_names_stay_text_and_come_in_natural_order():
    names = ["007", "9", "10", "=1+1", "NA"]
    frame = one([1, 2] * 5, unit=np.repeat(names[::-1], 2))
    assert [asset.name for asset in read(frame)[0]] == names
