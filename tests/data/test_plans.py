"""Federations from plan files, and the plans that `init` drafts."""

import numpy as np
import pandas as pd
import pytest
import typer
from fleet_tables import DATA, assert_same, table
from typer.testing import CliRunner

from securefed.cli.init import init
from securefed.errors import InputError
from securefed.rul.data.federations import load_federation
from securefed.rul.drafting.draft import draft_plan
from securefed.rul.plan import Plan


def plan_of(*clients, **data):
    return Plan.parse({"data": DATA.model_dump(exclude_unset=True) | data, "clients": list(clients)})


def test_columns_match_by_name_and_paths_start_at_the_plan(tmp_path):
    table().to_csv(tmp_path / "a.csv", index=False)
    table().iloc[:, ::-1].rename(columns=str.upper).to_parquet(tmp_path / "b.parquet")
    table().assign(rul=5, spare=1).to_csv(tmp_path / "test.csv", index=False)
    plan = plan_of({"name": "a", "train": "a.csv", "test": "test.csv"}, {"name": "b", "train": "b.parquet"})
    (tmp_path / "plan.toml").write_text(plan.to_toml())
    federation = load_federation(str(tmp_path / "plan.toml"))
    assert federation.plan.data.features == ("speed", "temp [°C]")
    assert federation.assets is None
    assert_same(federation.fleets["a"].train, federation.fleets["b"].train)
    assert [len(fleet.test) for fleet in federation.fleets.values()] == [3, 0]


def test_frames_stand_in_for_files_and_leave_defaults_unset():
    frames = {"a": (table(), table().assign(rul=1)), "b": table(seed=1)}
    federation = load_federation(plan_of({"name": "a"}, {"name": "b", "train": "none.csv"}), frames=frames)
    assert len(federation.fleets["a"].test) == 3
    assert not federation.plan.training.model_fields_set


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ({"a": table()}, "'b' has no training data"),
        ({"a": table(), "c": table()}, "no client 'c'"),
        (dict.fromkeys("ab", table()), "train on the same data"),
        ({"a": table(), "b": [1, 2, 3]}, "should be a path or a DataFrame"),
        (
            {"a": table(), "b": table().drop(columns="speed")},
            "b's training DataFrame: there is no column 'speed'",
        ),
        ({"a": table(), "b": table().assign(flow=1)}, "'flow' is no sensor in the first training file"),
    ],
)
def test_clients_that_do_not_fit_are_refused(frames, message):
    with pytest.raises(InputError, match=message):
        load_federation(plan_of({"name": "a"}, {"name": "b"}), frames=frames)


@pytest.mark.parametrize("bins", [{"mode": [2, 1]}, {"mode": []}, {"speed": [1]}])
def test_bad_bins_are_refused(bins):
    with pytest.raises(InputError, match=r"data\.bins"):
        plan_of({"name": "a"}, bins=bins)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("turbofan", {"devices": 50}, "devices does not apply"),
        ("turbofan", {"subset": "FD009"}, "subset: turbofan has"),
        ("mosfet-sim", {"data": "."}, "data does not apply"),
        ("mosfet-sim", {"devices": 3}, "devices: mosfet-sim has 34"),
        ("mosfet-nasa", {"subset": "FD001"}, "subset does not apply"),
        (plan_of({"name": "a"}), {"devices": 50}, "devices does not apply"),
        ("turbo", {}, "neither a plan file nor one of turbofan"),
    ],
)
def test_options_that_do_not_apply_are_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        load_federation(source, **options)


def plant(seed):
    """A table whose names tell little, with a noisy setting that moves the sensors."""
    random = np.random.default_rng(seed)
    frame = table(range(41 + seed, 60, 2), seed).drop(columns="mode")
    load = random.choice([0, 40, 100], len(frame))
    frame = frame.assign(load=load + random.normal(0, 0.3, len(frame)), speed=frame["speed"] + 20 * load)
    frame["temp [°C]"] += 5 * load
    frame["left"] = frame.groupby("unit")["cycle"].transform("max") - frame["cycle"]
    return frame.assign(note="ok", consumed_life=0.5).rename(columns={"unit": "tag", "cycle": "step"})


def test_a_draft_has_rounded_values_and_no_labels_and_loads(tmp_path):
    for seed, name in enumerate(["north", 'so"uth', "east"]):
        (tmp_path / name).mkdir()
        plant(seed).to_csv(tmp_path / name / "train.csv", index=False)
    plant(5).rename(columns={"left": "rul"}).to_csv(tmp_path / "north" / "test.csv", index=False)
    draft = draft_plan(sorted(tmp_path.iterdir()), tmp_path / "plans" / "plan.toml", epsilon=3)
    data = draft.plan.data
    assert (data.asset, data.time, data.features) == ("tag", "step", ("speed", "temp [°C]"))
    assert (data.horizon, data.bins, draft.plan.privacy.assets) == (40, {"load": (20, 70)}, 30)
    assert "will be published" in draft.notes[-1]
    federation = load_federation(tmp_path / "plans" / "plan.toml")
    assert federation.plan == draft.plan
    assert {name: len(own.test) for name, own in federation.fleets.items()} == {
        "east": 0,
        "north": 7,
        'so"uth': 0,
    }


def test_a_draft_for_folders_timestamps_and_running_assets(tmp_path):
    for client in "ab":
        (tmp_path / client).mkdir()
        for number, (name, rows) in enumerate(table().groupby("unit")):
            rows = rows.assign(logged=pd.Timestamp("2024-01-01") + pd.to_timedelta(rows["cycle"], "D"))
            rows = rows.assign(status="running" if number else "failed").drop(columns=["unit", "cycle"])
            rows.to_csv(tmp_path / client / f"{name}.csv", index=False)
    plan = draft_plan([tmp_path / "a", tmp_path / "b"], tmp_path / "plan.toml").plan
    assert (plan.data.time, plan.data.time_unit, plan.data.regime) == ("logged", "hours", ("mode",))
    assert plan.aggregation.colluders == 0
    fleet = load_federation(tmp_path / "plan.toml").fleets["b"]
    assert [asset.failed for asset in fleet.train] == [True, False, False]


def test_a_draft_does_not_call_censored_assets_failed(tmp_path):
    table().assign(censored=1).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="'censored' may mark assets that still run"):
        draft_plan([tmp_path / "a.csv"], tmp_path / "plan.toml")
    assert not (tmp_path / "plan.toml").exists()


def test_the_command_says_what_is_published_and_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table().to_csv("a.csv", index=False)
    app = typer.Typer()
    app.command()(init)
    assert "will be published" in CliRunner().invoke(app, ["a.csv", "--horizon", "12"]).output
    assert "plan.toml exists" in str(CliRunner().invoke(app, ["a.csv"]).exception)
    assert Plan.read(tmp_path / "plan.toml").data.horizon == 12
