"""Models on machines with several lives, late starts and sensors that some sites lack."""

import tomllib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tomli_w
from deployments import Deployment
from plants import FILES, plant, write_plant
from small_fleets import as_frame, make_asset, make_federation, sum_to_the_end

import securefed
from securefed.errors import InputError
from securefed.experiments.run import prepare
from securefed.rul.data.federations import load_federation
from securefed.rul.features import pipelines
from securefed.rul.fleet import Asset
from securefed.rul.models import lifetime, network

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATA = {
    "asset": "machine",
    "time": "date",
    "time_unit": "days",
    "horizon": 30,
    "features": ["heat", "hum", "power"],
}
DATA |= {"categories": {"model": ["heavy", "light"]}, "events": {"code": ["E1", "E2"]}}
PLAN = securefed.Plan.parse({"data": DATA, "clients": [{"name": name} for name in "abc"]})
FRAMES = {name: plant(seed) for seed, name in enumerate("abc")}


def test_the_default_model_is_calibrated_on_lives_and_beats_age():
    result = securefed.run(PLAN, frames=FRAMES, rounds=80)
    scores = result.validation["mean"]
    assert 0.85 < scores["expected_over_real"] < 1.15
    assert 0.75 < scores["coverage"] < 0.95
    assert all(own["ratios"]["age"]["high"] < 0.7 and own["assets"] == 10 for own in result.evidence.values())


@pytest.mark.parametrize(
    "options",
    [
        *({"model": model} for model in ("trend", "lstm", "mlp", "gbdt")),
        *({"model": model, "strategy": "central"} for model in ("km", "cox", "forest")),
        {"epsilon": 3, "assets": 5000},
        {"holdout": 0.3, "censor": 50, "clients": 4},
    ],
    ids=str,
)
def test_every_model_trains_on_lives_and_gives_a_page(options, tmp_path):
    result = securefed.run(PLAN, frames=FRAMES, rounds=2, out=tmp_path / "run", **options)
    assert not [warning for warning in result.warnings if "failed (" in warning or "failed:" in warning]
    today = plant(7, machines=3)
    rows = securefed.load(tmp_path / "run").predict(today.pop("train"), report=tmp_path / "a.html", **today)
    assert rows["rul"].between(0, 30).all()
    assert "M7-2" in (tmp_path / "a.html").read_text()


def test_predict_needs_the_repairs_and_finds_them_beside_the_readings(tmp_path):
    folders = [write_plant(tmp_path / name, tables) for name, tables in FRAMES.items()]
    securefed.draft_plan(folders, tmp_path / "plan.toml")
    model = securefed.run(tmp_path / "plan.toml", rounds=2, evidence=False).predictors["a"]
    today = plant(7, machines=3)
    folder, readings = write_plant(tmp_path / "today", today), today.pop("train")
    expected = model.predict(readings, **today)
    pd.testing.assert_frame_equal(model.predict(folder), expected)
    pd.testing.assert_frame_equal(model.predict(folder / FILES["train"]), expected)
    (folder / FILES["repairs"]).unlink()
    with pytest.raises(InputError, match="give it with --repairs"):
        model.predict(folder)


def test_a_site_file_names_the_same_tables_and_its_form(tmp_path):
    deployment = Deployment(tmp_path)
    for name, tables in zip(deployment.names, FRAMES.values(), strict=True):
        write_plant(
            tmp_path / name / "data", tables | {"train": tables["train"].replace({"hum": {5.0: "off"}})}
        )
        site = tomllib.loads((path := tmp_path / name / "site.toml").read_text())
        site["data"] = {part: f"data/{file}" for part, file in FILES.items()} | {"form": {"missing": ["off"]}}
        path.write_text(tomli_w.dumps(site))
    deployment.write_plan(tables={"data": DATA})
    assert len(deployment.run_here()) == 3
    model = securefed.load(deployment.folder("plant-0"))
    assert model.predict(tmp_path / "plant-0" / "data")["rul"].notna().sum() == 10


def tail_errors(**data):
    federation = make_federation((30, 30, 30), tests=20)
    tables = federation.plan.model_dump(exclude_unset=True)
    frames = {name: as_frame(fleet.train) for name, fleet in federation.fleets.items()}
    plan = securefed.Plan.parse(tables | {"data": tables["data"] | data})
    model = securefed.run(plan, frames=frames, rounds=80, evidence=False).predictors["plant-0"]
    tails = as_frame([asset.part(slice(-14, -6)) for asset in federation.fleets["plant-0"].test])
    return model.predict(tails)["rul"] - 6


def test_with_an_age_the_last_rows_are_enough():
    assert np.sqrt((tail_errors(age="cycle") ** 2).mean(skipna=False)) < 3
    assert tail_errors(age="cycle", late_starts=False).isna().all()


def test_a_site_without_a_sensor_is_served_and_one_that_lost_it_is_told():
    federation = make_federation((20, 20, 20))
    tables = federation.plan.model_dump(exclude_unset=True)
    frames = {name: as_frame(fleet.train) for name, fleet in federation.fleets.items()}
    frames["plant-0"] = without = frames["plant-0"].drop(columns="wear")
    plan = securefed.Plan.parse(tables | {"data": tables["data"] | {"optional": ["wear"]}})
    models = securefed.run(plan, frames=frames, rounds=60, evidence=False).predictors
    assert models["plant-0"].predict(without)["rul"].max(skipna=False) < 6
    assert models["plant-1"].predict(without, explain=True)["problem"].str.startswith("blank sensors").all()


@pytest.mark.parametrize("epsilon", [None, 3])
def test_many_assets_share_a_batch_only_where_no_epsilon_forbids_it(epsilon, monkeypatch):
    random, batches, compute = np.random.default_rng(0), [], pipelines.in_batches
    monkeypatch.setattr(pipelines, "in_batches", lambda *given: batches.append(1) or compute(*given))
    lives = [make_asset(f"a{number}", random) for number in range(400)]
    lives[::2] = [
        replace(own, regime=own.regime * 0, age=own.age ** random.uniform(0.5, 2)) for own in lives[::2]
    ]
    assets = [Asset.of_lives(lives[:3]), lives[4].until(1), *lives[5:]]
    plan = prepare(make_federation(), epsilon=epsilon, assets=epsilon and 5000).plan
    fitted = {"typical": np.full((2, 3), 20.0), "spread": np.full((2, 3), 30.0)}
    for asset, features in zip(assets, pipelines.features_of(plan, fitted, assets), strict=True):
        np.testing.assert_allclose(
            features, pipelines.pipeline_of(plan).compute(plan, fitted, asset), atol=1e-5
        )
    assert bool(batches) == (epsilon is None)


def test_clients_share_a_table_only_if_their_assets_have_different_names():
    failures = pd.concat(tables["failures"] for tables in FRAMES.values())
    frames = {name: tables | {"failures": failures} for name, tables in FRAMES.items()}
    fleet = load_federation(PLAN, frames=frames).fleets["b"]
    assert sum(asset.failures for asset in fleet.train) == len(FRAMES["b"]["failures"])
    frames["b"] = {name: table if name == "failures" else table.copy() for name, table in frames["a"].items()}
    with pytest.raises(InputError, match="share a table of failures, and both have an asset"):
        load_federation(PLAN, frames=frames)


@pytest.mark.parametrize("model", ["lifetime", "trend"])
@pytest.mark.parametrize("epsilon", [None, 3])
def test_calibration_takes_many_assets_in_one_pass_only_without_epsilon(model, epsilon, monkeypatch):
    seen, passes = [], network.passes

    def watched(module, inputs, *, together):
        seen.append(together)
        return passes(module, inputs, together=together)

    for module in (network, lifetime):
        monkeypatch.setattr(module, "passes", watched)
        monkeypatch.setattr(module, "FEWEST_BATCHED", 1)
    options = {"model": model, "rounds": 1, "epsilon": epsilon, "assets": epsilon and 5000}
    sum_to_the_end(list(prepare(make_federation(), **options).learners().values()))
    assert set(seen) == {epsilon is None}
