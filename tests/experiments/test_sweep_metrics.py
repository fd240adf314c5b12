"""Sweeps of any metric, on simulated fleets."""

import json
import math
import shutil
from dataclasses import replace

import pandas as pd
import pytest
from small_fleets import make_federation

import securefed
from securefed.cli.main import execute
from securefed.reports.comparison import Comparison
from securefed.rul.fleet import Fleet
from securefed.rul.splits import censor_at

pytestmark = pytest.mark.filterwarnings("ignore:.*too few for epsilon")
QUICK = {"model": "trend", "seeds": 1, "rounds": 2, "jobs": 1, "baselines": False}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    own = {"$worst$": lambda truth, rul: abs(truth - rul).max()}
    options = QUICK | {"seeds": 2, "assets": 3000, "metrics": own, "metric": "$worst$"}
    return folder, securefed.sweep(make_federation(), epsilon=[1, 8, math.inf], out=folder, **options)


def with_running_tests(age):
    federation = make_federation()
    cut = censor_at(make_federation(seed=1), age).fleets
    return replace(
        federation,
        fleets={name: Fleet(own.train, cut[name].train) for name, own in federation.fleets.items()},
    )


@pytest.mark.parametrize(
    ("metric", "label"),
    [
        (None, "RMSE on test assets\n(lower is better)"),
        ("concordance", "concordance on test assets\n(higher is better)"),
        ("coverage", "80% coverage on test assets\n(it should be at least 0.8)"),
        ("expected_over_real", "expected over real failures on test assets\n(nearer to 1 is better)"),
        ("$worst$", r"\$worst\$ on test assets"),
    ],
)
def test_sweeps_are_drawn_side_by_side_for_any_metric(finished, metric, label):
    folder, table = finished
    first, second = securefed.plot_sweeps(folder, folder, metric=["crps", metric]).axes
    assert (second.get_title(), second.get_ylabel()) == ("small (simulated data)", label)
    for panel, name in ((first, "crps"), (second, metric or "rmse")):
        assert panel.lines[0].get_ydata() == pytest.approx(
            table.groupby("epsilon")[name].mean()[[1, 8]].tolist()
        )


def test_the_command_draws_a_folder_again_without_training(finished, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(finished[0], tmp_path / "sweep")
    assert "is better" not in (folder / "report.html").read_text()
    monkeypatch.delattr("securefed.experiments.sweep.carry_out")
    assert execute(["sweep", str(folder), "--metric", "auc"]) == 0
    assert "AUC" in capsys.readouterr().out
    assert "Higher is better" in (folder / "report.html").read_text()
    assert (folder / "sweep.csv").read_bytes() == (finished[0] / "sweep.csv").read_bytes()
    assert (folder / "sweep.png").read_bytes() != (finished[0] / "sweep.png").read_bytes()
    for options, message in (
        (["--metric", "fraction_rmse"], "no run of this sweep could be scored by fraction_rmse"),
        (["--metric", "acu"], "no metric named 'acu'"),
        (["--epsilon", "3"], "takes a metric and no epsilon"),
        (["--seeds", "9"], "takes a metric and no seeds"),
    ):
        assert execute(["sweep", str(folder), *options]) == 2
        assert message in capsys.readouterr().err
    (folder / "table.json").write_text("{}")
    with pytest.raises(securefed.InputError, match=r"table\.json is damaged"):
        securefed.plot_sweeps(folder)


def test_a_metric_that_no_run_has_loses_no_training():
    with pytest.warns(UserWarning, match="could be scored by fraction_rmse.*rmse is shown in its place"):
        table = securefed.sweep(make_federation(), epsilon=math.inf, metric="fraction_rmse", **QUICK)
    assert table["rmse"].notna().all()


def test_a_sweep_without_any_failed_test_asset_draws_crps_and_notices_other_running_ones(tmp_path):
    options = QUICK | {"epsilon": math.inf, "baselines": True, "out": tmp_path}
    table = securefed.sweep(with_running_tests(32), **options)
    assert "rmse" not in table
    assert table.attrs["overview"][0][2] == "CRPS"
    assert "CRPS alone" in (tmp_path / "report.html").read_text()
    with pytest.raises(securefed.InputError, match="other running test assets"):
        securefed.sweep(with_running_tests(31), **options)


def test_a_run_without_any_failed_test_asset_writes_its_folder(tmp_path):
    securefed.run(with_running_tests(32), model="trend", rounds=2, out=tmp_path)
    scores = json.loads((tmp_path / "result.json").read_text())["metrics"]["clients"]["plant-0"]
    assert (scores["assets"], scores["running"], scores["real_share"]) == (0, 8, 0)


def test_joining_pays_where_it_raises_a_metric_that_should_be_high_and_crps_ranks_running_fleets():
    def row(epsilon, clip, auc, crps, baseline=None):
        return {
            "epsilon": epsilon,
            "clip": clip,
            "strategy": "fedavg",
            "baseline": baseline,
            "auc": auc,
            "crps": crps,
            "validation_crps": crps,
            "rmse": 9 - crps,
            "validation_rmse": 9 - crps,
            "by_client": {"a": {"auc": auc, "running": 5}, "no failures": {"running": 5}},
        }

    rows = [
        row(1, 1, 0.6, 1),
        row(1, 2, 0.9, 2),
        row(3, 1, 0.8, 1),
        row(math.inf, 1, 0.7, 1, "training alone"),
    ]
    options = {"fleet_options": [], "curve_options": [], "tuned_options": ["clip"]}
    comparison = Comparison(pd.DataFrame(rows * 2), metric="auc", **options)
    assert comparison.break_even(comparison.runs, comparison.baselines) == [
        ["client", "AUC alone", "epsilon"],
        ["all clients", "0.7000", "3"],
        ["a", "0.7000", "3"],
    ]
