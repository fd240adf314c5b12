"""Failures, repairs, ages, spans, attributes and events, as lives of assets."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plants import plant

from securefed.errors import InputError
from securefed.rul.data.assets import read_assets
from securefed.rul.fleet import Asset
from securefed.rul.plan import Data
from securefed.rul.site_tables import Form

nan = np.nan


def rows(t=range(1, 9), **columns):
    return pd.DataFrame({"unit": "a", "t": list(t)} | {"x": np.arange(len(t)) * 1.5} | columns)


def log(*times, **columns):
    return pd.DataFrame({"unit": "a", "t": list(times)} | columns)


def read(frame, role="train", beside=None, form=None, **data):
    data = Data.parse({"asset": "unit", "time": "t", "horizon": 16, "features": ["x"]} | data)
    return read_assets(frame, data, role=role, beside=beside, form=form)


def lives(*arguments, **options):
    """For each life of the only asset: its first age, its length, its rows and whether it failed."""
    ((asset,), _) = read(*arguments, **options)
    return [(life.age[0], life.life, len(life), life.failed) for life in asset.lives]


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ([0, 0, 1, 0, 0, 1, 0, 0], [(0, 2, 3, True), (0, 2, 3, True), (0, 1, 2, False)]),
        ([1, 0, 0, 0, 0, 0, 0, 1], [(0, 0, 1, True), (0, 6, 7, True)]),
        ([1] * 8, [(0, 7, 8, True)]),
    ],
)
def test_a_mark_ends_a_life(marks, expected):
    assert lives(rows(f=marks), failed="f") == expected


def test_an_asset_may_fail_on_its_only_row():
    (asset,), notes = read(rows([5]), ends_in_failure=True)
    assert (asset.failed, asset.rul.tolist()) == (True, [0])
    assert "fail on their first row" in notes[-1]


def test_downtime_belongs_to_no_life():
    frame = rows(f=["ok", "ok", "BROKEN", "repairing", "repairing", "ok", "ok", "broken"])
    options = {"failed": "f", "failed_when": "!= ok"}
    assert lives(frame, downtime=True, **options) == [(0, 2, 3, True), (0, 2, 3, True)]
    with pytest.raises(InputError, match=r"row 3, .*--downtime"):
        read(frame, **options)


@pytest.mark.parametrize(
    ("column", "when", "failed"),
    [
        ([0] * 8, "= 0", True),
        ([1] * 8, "= 0", False),
        ([""] * 7 + ["Dead"], "= broken, dead", True),
        ([""] * 7 + ["seal"], "!=", True),
        ([9, 1, 9, 9, 9, 9, 3, nan], "<= 3", True),
        ([9, 1, 9, 9, 9, 9, 3, nan], "< 3", False),
    ],
)
def test_a_condition_says_what_a_failure_is(column, when, failed):
    assert lives(rows(f=column), failed="f", failed_when=when) == [(0, 7, 8, failed)]


def test_a_failure_ends_a_life_and_a_repair_censors_one():
    beside = {"failures": log(3.5), "repairs": log(-9, 3.5, 6)}
    assert lives(rows(), beside=beside) == [(10, 12.5, 3, True), (0.5, 2.5, 3, False), (1, 2, 2, False)]


def test_only_the_chosen_component_counts():
    beside = {"failures": log(2, 5, part=["fan", "Pump"]), "repairs": log(3, 7, what=["fan", "pump"])}
    assert lives(rows(), beside=beside, component="pump") == [
        (0, 4, 5, True),
        (0, 1, 2, False),
        (1, 1, 1, False),
    ]


def test_a_failure_long_after_the_last_reading_does_not_count():
    assert lives(rows(), beside={"failures": log(9.5)}) == [(0, 8.5, 8, True)]
    (asset,), notes = read(rows(), beside={"failures": log(30)})
    assert (asset.failed, asset.life) == (False, 7)
    assert any("long after" in note for note in notes)


def test_a_table_of_outcomes_is_not_read_as_one_of_failures():
    beside = {"failures": log(3, 8, broke=["yes", "no"])}
    with pytest.raises(InputError, match="'broke' may say which rows are failures"):
        read(rows(), beside=beside)
    assert [life[3] for life in lives(rows(), beside=beside, failed="broke")] == [True, False]


def test_tables_join_despite_leading_zeros_and_are_refused_if_no_name_fits(tmp_path):
    assert lives(rows(unit="007"), beside={"failures": log(8, unit=7)}) == [(0, 7, 8, True)]
    with pytest.raises(InputError, match="no row names an asset of the readings"):
        read(rows(), beside={"failures": log(8, unit="pump a")})
    (tmp_path / "none.csv").write_text("unit,t\n")
    assert lives(rows(), beside={"failures": tmp_path / "none.csv"}) == [(0, 7, 8, False)]


DAYS = pd.date_range("2024-03-01", periods=8)


@pytest.mark.parametrize(
    ("frame", "data"),
    [
        (rows(range(100, 108)), {"age": "t"}),
        (rows(hours=[nan, *range(101, 108)]), {"age": "hours"}),
        (rows(hours=100), {"age": "hours"}),
        (rows(DAYS, built="2023-11-22"), {"age": "built", "time_unit": "days"}),
    ],
)
def test_an_age_says_how_late_a_record_starts(frame, data):
    assert lives(frame, ends_in_failure=True, **data) == [(100, 107, 8, True)]


def test_an_age_in_another_unit_is_refused():
    with pytest.raises(InputError, match="does not age at the pace of 't'"):
        read(rows(DAYS, hours=24 * np.arange(8)), age="hours", time_unit="days", ends_in_failure=True)


def test_a_sites_time_scale_gives_the_plans_unit():
    form = Form(time_scale=1 / 60)
    assert lives(rows(range(120, 600, 60)), form=form, age="t", ends_in_failure=True) == [(2, 9, 8, True)]


def test_start_stop_rows_hold_until_their_stop():
    frame = rows([10, 14, 20, 21], stop=[14, 20, 21, 30], f=[0, 1, 1, 0], x=[1, nan, 3, 4])
    options = {"stop": "stop", "failed": "f", "age": "t"}
    assert lives(frame, **options) == [(10, 20, 3, True), (0, 1, 2, True), (0, 9, 2, False)]
    (asset,), _ = read(frame, "predict", **options)
    assert (asset.stamps.tolist(), asset.sensors[:3, 0].tolist()) == ([10, 14, 20, 20, 21, 21, 30], [1, 1, 1])
    with pytest.raises(InputError, match=r"row 1, .* stops after its next row starts"):
        read(frame.assign(stop=[15, 20, 21, 30]), **options)


def test_after_its_last_change_an_asset_runs_until_the_sites_end():
    options = {"changes_only": True, "time_unit": "days", "form": Form.parse({"until": "2024-03-31T00:00"})}
    assert lives(rows(DAYS, f=0), failed="f", **options) == [(0, 30, 9, False)]
    assert lives(rows(DAYS), beside={"failures": log("2024-03-21")}, **options) == [(0, 20, 9, True)]


def test_attributes_hold_from_their_time_and_events_fade_within_a_life():
    beside = {
        "attributes": log(0, 4, size=[1, 2], kind=["B", "odd"]),
        "events": log(2, 2, 3, code=["e1", "E1", "e9"]),
        "failures": log(6),
    }
    data = {"features": ["x", "size"], "categories": {"kind": ["a", "b"]}, "events": {"code": ["e1"]}}
    (asset,), notes = read(rows(), beside=beside, **data)
    assert asset.sensors[:, 1].tolist() == [1] * 3 + [2] * 5
    assert asset.context[:, :2].tolist() == [[0, 1]] * 3 + [[0, 0]] * 5
    faded = np.array([0, *(2 * np.exp(-np.arange(5) / (0.15 * 16))), 0, 0])
    np.testing.assert_allclose(asset.context[:, 3], np.arcsinh(faded), rtol=1e-6)
    assert sum("data.events" in note or "data.categories" in note for note in notes) == 2


def test_attributes_that_contradict_each_other_are_refused():
    attributes = pd.DataFrame({"unit": "a", "size": [1, 2]})
    with pytest.raises(InputError, match=r"row 1, column 'size': .* differs from a later row"):
        read(rows(), beside={"attributes": attributes}, features=["x", "size"], ends_in_failure=True)


def test_only_an_optional_sensor_may_be_missing():
    data = {"features": ["x", "y"], "ends_in_failure": True}
    (asset,), _ = read(rows(), optional=["y"], **data)
    assert np.isnan(asset.sensors).tolist() == [[False, True]] * 8
    with pytest.raises(InputError, match="no column 'y'"):
        read(rows(), **data)


@given(st.integers(0, 99), st.integers(1, 80))
def test_a_machine_depends_on_no_other_and_on_nothing_later(seed, days):
    tables = plant(seed, machines=3, days=90)
    data = {"asset": "machine", "time": "date", "time_unit": "days", "features": ["heat", "power"]}
    data |= {"categories": {"model": ["heavy"]}, "events": {"code": ["E1", "E2"]}}
    whole = read(tables.pop("train"), "predict", tables, **data)[0][1]
    tables = {name: own[own["machine"] == whole.name] for name, own in plant(seed, 3, 90).items()}
    last = tables["train"]["date"].iloc[days - 1]
    tables = {name: own[own["date"] <= last] if "date" in own else own for name, own in tables.items()}
    (alone,), _ = read(tables.pop("train"), "predict", tables, **data)
    for column in ("age", "sensors", "context", "life_number"):
        np.testing.assert_array_equal(getattr(alone, column), getattr(whole.until(days), column))
    assert Asset.of_lives(whole.lives).earlier == whole.earlier


def test_a_log_with_only_days_ends_a_life_with_that_days_readings():
    frame = rows(pd.date_range("2024-03-01 02:00", periods=8, freq="12h"))
    options = {"time_unit": "hours", "beside": {"failures": log("2024-03-02"), "repairs": log("2024-03-02")}}
    with pytest.raises(InputError, match="whole_days"):
        read(frame, **options)
    found = lives(frame, form=Form(whole_days=("failures", "repairs")), **options)
    assert found == [(0, 36, 4, True), (pytest.approx(2), pytest.approx(38), 4, False)]
    with pytest.raises(InputError, match="both give time zones"):
        read(frame, time_unit="hours", beside={"failures": log("2024-03-02 14:00+01:00")})


def test_the_last_span_may_be_open():
    assert lives(rows([0, 5], stop=[5, nan], f=0), stop="stop", failed="f") == [(0, 5, 2, False)]


def test_what_another_asset_has_is_refused_or_changes_nothing():
    both = pd.concat([rows(unit="01"), rows(unit="10")])
    failures = log(8, 8, unit=[1, 10], part=["seal", "a remark\nof two lines"])
    assets, _ = read(both, beside={"failures": failures}, component="seal")
    assert [asset.failed for asset in assets] == [True, False]
    with pytest.raises(InputError, match="cannot tell the assets"):
        read(pd.concat([both, rows(unit="010")]), beside={"failures": failures})
    with pytest.raises(InputError, match="its form says 'month-first'"):
        read(
            rows(["01/02/2024", "13/02/2024"]),
            form=Form(dates="month-first"),
            time_unit="days",
            ends_in_failure=True,
        )
    assert lives(rows(load=["low"] * 7 + ["max"]), ends_in_failure=True) == [(0, 7, 8, True)]


def test_predict_ignores_planned_repairs_and_refuses_tables_of_other_assets():
    options = {"role": "predict", "time_unit": "days"}
    for day, has_ended in (("2024-03-09", True), ("2030-01-01", False)):
        assert read(rows(DAYS), beside={"repairs": log(day)}, **options)[0][0].ended_later == has_ended
    with pytest.raises(InputError, match="no row names an asset"):
        read(
            pd.concat([rows(DAYS, unit=name) for name in "bcdef"]),
            beside={"repairs": log("2024-03-02")},
            **options,
        )


def test_the_readings_are_not_taken_for_a_workbooks_missing_sheet_of_failures(tmp_path):
    rows().to_excel(path := tmp_path / "today.xlsx", index=False)
    with pytest.raises(InputError, match="no sheet or table of failures"):
        read(path, "predict", {"failures": path})


def test_no_reading_sees_a_later_attribute():
    beside = {"attributes": log(6, crack=[3.5])}
    (asset,), notes = read(rows(), beside=beside, features=["x", "crack"], ends_in_failure=True)
    np.testing.assert_array_equal(asset.sensors[:, 1], [nan] * 5 + [3.5] * 3)
    assert any("at their first reading" in note for note in notes)
