"""The interval and the risk that `predict` gives, on a simulated fleet."""

import io

import numpy as np
import pandas as pd
import pytest
from small_fleets import HORIZON, as_frame, make_federation

import securefed
from securefed.cli.main import execute
from securefed.rul.forecast import Forecast
from securefed.rul.intervals import with_intervals

FLEETS = make_federation(sizes=(12, 12, 12), tests=6)
TODAY = as_frame(FLEETS.fleets["plant-0"].test)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return securefed.run(FLEETS, model="trend", out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def model(result):
    return securefed.load(result.folder)


def test_the_interval_is_the_one_that_is_scored_and_grows_with_its_level(result, model):
    rows = model.predict(TODAY, True)
    assert list(rows) == ["asset", "time", "rul", "low", "high"]
    scored = result.predictions.query("client == 'plant-0'")
    np.testing.assert_allclose(rows[["rul", "low", "high"]], scored[["rul", "low", "high"]])
    covered = scored["truth"].clip(upper=HORIZON).between(rows["low"], rows["high"]).mean()
    assert covered == pytest.approx(result.metrics["clients"]["plant-0"]["coverage"])
    assert rows["high"].max() == HORIZON
    narrow = model.predict(TODAY, True, 0.01)
    assert (
        np.diff([rows["low"], narrow["low"], rows["rul"], narrow["high"], rows["high"]], axis=0) >= 0
    ).all()
    assert (narrow["high"] - narrow["low"]).mean() < (rows["high"] - rows["low"]).mean() / 2
    assert model.predict(TODAY).equals(rows.drop_duplicates("asset", keep="last").reset_index(drop=True))


def test_the_risk_at_the_ends_of_an_interval_is_what_its_level_leaves_out(model):
    rows = TODAY[TODAY["unit"] == "t0"][:-8]
    _, _, _, low, high = model.predict(rows, level=0.9).iloc[0]
    risks = [model.predict(rows, within=time)["risk"][0] for time in (low, high)]
    assert risks == pytest.approx([0.05, 0.95])


def test_where_failure_is_unlikely_the_interval_still_holds_the_mean():
    rows = pd.DataFrame({"location": [1.0], "scale": 0.25, "age": 0.0})
    forecast = Forecast.of(FLEETS.plan, *rows.to_numpy().T)
    assert forecast.interval(0.8) == (HORIZON, HORIZON)
    (row,) = with_intervals(FLEETS.plan, rows.assign(rul=forecast.mean())).itertuples()
    assert row.low == row.rul < row.high == HORIZON


def test_the_command_prints_the_same_and_leaves_every_number_of_a_faulty_record_empty(
    result, model, tmp_path, capsys
):
    frozen = TODAY[TODAY["unit"] == "t0"].assign(unit="z", heat=500.0, wear=20.0)
    pd.concat([TODAY, frozen]).to_csv(tmp_path / "today.csv", index=False)
    options = ["--level", "0.5", "--within", "10", "--explain"]
    assert execute(["predict", str(result.folder), str(tmp_path / "today.csv"), *options]) == 1
    printed = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(printed) == ["asset", "time", "rul", "low", "high", "risk", "problem"]
    np.testing.assert_allclose(printed.iloc[:-1, 2:6], model.predict(TODAY, False, 0.5, 10).iloc[:, 2:])
    assert printed.iloc[-1, 2:6].isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"level": bad}, "level must be a number between 0 and 1")
            for bad in (0, 1, 80, np.nan, None, "0.8")
        ),
        *(
            ({"within": bad}, "within must be a number above 0")
            for bad in (0, -1, np.nan, True, pd.Timedelta(np.timedelta64(1, "h")))
        ),
        *(
            ({"within": bad}, "at most the model's horizon, 30 in the unit of 'cycle'")
            for bad in (31, np.inf)
        ),
        ({"every_row": 0.9}, "every_row must be True or False"),
    ],
)
def test_a_bad_request_is_refused(model, options, message):
    with pytest.raises(securefed.InputError, match=message):
        model.predict(TODAY, **options)
