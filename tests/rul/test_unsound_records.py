"""`predict` gives no number for a record that cannot bear one, and leaves every sound record alone."""

import io
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from small_fleets import SENSORS, as_frame, make_asset, make_federation

import securefed
from securefed.cli.main import execute
from securefed.rul.data.federations import load_federation
from securefed.rul.data.turbofan import SENSORS as ENGINE_SENSORS
from securefed.rul.predictor import Predictor

SENSORS = list(SENSORS)


def train(change=lambda rows: rows, sizes=(20, 20, 20), out=None, **data):
    """A model of the small fleets, after `change` to each site's table."""
    federation = make_federation(sizes)
    frames = {name: change(as_frame(fleet.train)) for name, fleet in federation.fleets.items()}
    tables = federation.plan.model_dump(exclude_unset=True)
    tables["data"] |= data
    plan = securefed.Plan.parse(tables)
    return securefed.run(plan, frames=frames, rounds=15, out=out).predictors["plant-0"]


def record(name="dying", seed=5):
    return as_frame([make_asset(name, np.random.default_rng(seed))]).reset_index(drop=True)


def blank(rows, count, columns=SENSORS, ago=0):
    rows = rows.copy()
    rows.loc[len(rows) - ago - count : len(rows) - ago - 1, columns] = np.nan
    return rows


def frozen(rows, count, columns=SENSORS, ago=0):
    return blank(rows, count, columns, ago).ffill()


def silently(model, rows, **options):
    with warnings.catch_warnings(action="error"):
        return model.predict(rows, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    train(out=(folder := tmp_path_factory.mktemp("run")))
    return folder


@pytest.fixture(params=["with its profile", "alone"])
def model(request, folder):
    model = securefed.load(folder)
    return (
        Predictor(model.plan, model.model, model.client, model.learnt) if request.param == "alone" else model
    )


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda rows: blank(rows, 20), "blank sensors: 'heat', 'wear', 'hum'"),
        (lambda rows: blank(rows, 20, ["wear"]), "blank sensors: 'wear' had"),
        (lambda rows: blank(rows, len(rows)), "blank sensors"),
        (lambda rows: blank(rows, len(rows), ["heat"]), "blank sensors: 'heat' had"),
        (lambda rows: blank(rows, 20, ago=2), "blank sensors"),
        (lambda rows: blank(rows, len(rows) - 10, ago=10), "late start: most sensors"),
        (lambda rows: frozen(rows, 20), "frozen sensors: 'heat', 'wear', 'hum'"),
        (lambda rows: frozen(rows, 20, ["heat"]), "frozen sensors: 'heat' had"),
        (lambda rows: frozen(rows, len(rows) - 1), "frozen sensors"),
    ],
)
def test_blank_or_frozen_sensors_give_no_number_and_spare_other_assets(model, spoil, cause):
    sound = record("sound", 6)
    with pytest.warns(UserWarning, match=f"asset 'dying': {cause}"):
        rows = model.predict(pd.concat([spoil(record()), sound]))
    assert list(rows) == ["asset", "time", "rul", "low", "high"]
    np.testing.assert_array_equal(rows["rul"], [np.nan, silently(model, sound)["rul"][0]])


def test_every_row_keeps_the_numbers_from_before_an_outage(model):
    expected = silently(model, record(), every_row=True)
    rows = silently(model, blank(record(), 20), every_row=True, explain=True)
    np.testing.assert_array_equal(rows["rul"][:-20], expected["rul"][:-20])
    assert rows["rul"][-15:].isna().all()
    assert list(rows["problem"] != "") == list(rows["rul"].isna())


@pytest.mark.parametrize("spoil", [blank, frozen])
def test_a_short_gap_does_not_carry_a_reading_into_another_regime(model, spoil):
    rows = record()
    switch = np.flatnonzero(rows["mode"][:-8].diff())[-1]
    expected = silently(model, rows)["rul"][0]
    assert silently(model, spoil(rows, 1, ago=len(rows) - switch - 1))["rul"][0] == pytest.approx(
        expected, abs=1
    )


def test_a_row_without_its_regime_is_not_read_in_the_wrong_one(model):
    rows = record()
    switch = np.flatnonzero(rows["mode"][:-8].diff())[-1]
    expected = silently(model, rows)["rul"][0]
    one_gap = rows.assign(mode=rows["mode"].mask(rows.index == switch))
    assert silently(model, one_gap)["rul"][0] == pytest.approx(expected, abs=1)
    changes_only = rows.assign(mode=rows["mode"].mask(rows["mode"].diff() == 0))
    assert silently(model, changes_only)["rul"][0] == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.assign(hum=1.0),
        lambda rows: rows.assign(hum=(rows["cycle"] // 25).astype(float)),
        lambda rows: rows.assign(hum=(rows["hum"] / 3).round()),
        lambda rows: rows.assign(hum=rows["hum"].where(rows["cycle"] % 12 == 1)),
        lambda rows: rows.assign(hum=rows["hum"].where(rows["cycle"] % 12 == 1).ffill()),
        lambda rows: rows.assign(heat=rows["heat"].mask(np.random.default_rng(0).random(len(rows)) < 0.1)),
        lambda rows: rows.assign(cycle=rows["cycle"] + 5000),
    ],
    ids=["constant", "counter", "coarse", "slow", "slow and held", "gaps", "offset"],
)
def test_sensors_and_clocks_that_are_odd_by_nature_keep_their_numbers(change):
    model = train(change)
    rows = change(pd.concat([*(record(f"a{seed}", seed) for seed in range(20)), record("new")[:2]]))
    assert silently(model, rows, every_row=True)["rul"].notna().all()
    assert replace(model, profiles=()).predict(rows, explain=True)["rul"].notna().all()


@pytest.mark.parametrize("offset", [0, 5000])
def test_the_last_rows_alone_give_no_number_unless_the_user_vouches(offset):
    def shifted(rows):
        return rows.assign(cycle=rows["cycle"] + offset)

    model, tail = train(shifted), shifted(record()[-10:])
    with pytest.warns(UserWarning, match="asset 'dying': late start.*give its earlier rows"):
        assert model.predict(tail, every_row=True)["rul"].isna().all()
    assert silently(model, tail, whole_histories=True)["rul"].notna().all()
    assert silently(model, shifted(record()[3:]))["rul"].notna().all()


def test_with_timestamps_worn_readings_show_a_late_start_and_doubt_is_spoken(tmp_path):
    def dated(rows):
        days = rows["cycle"] + 40 * pd.factorize(rows["unit"])[0]
        return rows.assign(cycle=pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"))

    train(dated, time_unit="days", out=tmp_path)
    model = securefed.load(tmp_path)
    rows = dated(pd.concat([record("new")[:10], record("tail")[-10:], record("whole")]))
    with pytest.warns(UserWarning, match="asset 'new': a short record.*\n.*'tail': late start.* worn asset"):
        assert list(model.predict(rows)["rul"].isna()) == [False, True, False]


def test_a_model_without_a_profile_says_what_it_cannot_tell(folder):
    model = replace(securefed.load(folder), profiles=())
    with pytest.warns(UserWarning, match="asset 'dying': a short record.*give its earlier rows"):
        model.predict(record()[-10:])
    with pytest.warns(UserWarning, match="asset 'dying': half of the sensors or more never change"):
        model.predict(record().assign(heat=500.0, wear=20.0))


def test_the_command_leaves_the_cell_empty_names_every_asset_and_exits_with_1(folder, tmp_path, capsys):
    names = [f"stuck-{number}" for number in range(30)]
    rows = pd.concat([record("sound"), *(frozen(record(name), 20) for name in names)])
    rows.to_csv(tmp_path / "today.csv", index=False)
    assert execute(["predict", str(folder), str(tmp_path / "today.csv")]) == 1
    out, err = capsys.readouterr()
    assert [line.endswith(",") for line in out.splitlines()] == [False] * 2 + [True] * 30
    assert all(f"asset {name!r}: frozen sensors" in err for name in names)
    assert "30 of 31 assets" in err.splitlines()[-1]
    assert execute(["predict", str(folder), str(tmp_path / "today.csv"), "--explain"]) == 1
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(table["problem"].str.startswith("frozen", na=False)) == [False] + [True] * 30


def test_the_model_file_holds_nothing_of_the_profile(tmp_path):
    """Epsilon covers the model, so facts that only the profile learns must not change a byte of it."""
    files = []
    for offset in (0, 5000):
        federation, out = make_federation(), tmp_path / str(offset)
        frames = {name: as_frame(fleet.train) for name, fleet in federation.fleets.items()}
        frames = {name: rows.assign(cycle=rows["cycle"] + offset) for name, rows in frames.items()}
        with warnings.catch_warnings(action="ignore"):
            securefed.run(
                federation.plan, frames=frames, rounds=1, epsilon=3, assets=30, noise_seed=1, out=out
            )
        files.append(
            [(out / f"clients/plant-0/{name}.safetensors").read_bytes() for name in ("model", "profile")]
        )
    assert [first == second for first, second in zip(*files, strict=True)] == [True, False]


def test_no_turbofan_test_engine_is_blanked_or_changed_and_every_stuck_one_is(real_data):
    federation = load_federation("turbofan")
    result = securefed.run(federation, rounds=1)
    for name, fleet in federation.fleets.items():
        settings = np.array([0, 10, 20, 25, 35, 42])
        rows = pd.concat(
            pd.DataFrame(engine.sensors, columns=ENGINE_SENSORS).assign(
                unit=engine.name, cycle=engine.stamps, setting_1=settings[engine.regime]
            )
            for engine in fleet.test
        ).reset_index(drop=True)
        expected = result.predictions[result.predictions["client"] == name]["rul"]
        late = rows.groupby("unit").cumcount(ascending=False) < 15
        stuck = rows.assign(**rows[list(ENGINE_SENSORS)].mask(late, axis=0).ffill())
        for model in (result.predictors[name], replace(result.predictors[name], profiles=())):
            np.testing.assert_array_equal(silently(model, rows, every_row=True)["rul"], expected)
            assert model.predict(stuck, explain=True)["rul"].isna().all()
