from dataclasses import replace

import numpy as np
import pytest
from small_fleets import make_federation, same_tensors

import securefed
from securefed.experiments.run import prepare
from securefed.rul.fleet import Fleet
from securefed.rul.splits import hold_out, split_clients


def test_a_split_gives_each_asset_to_one_client_within_its_own_fleet():
    federation = make_federation(sizes=(20, 10))
    split = split_clients(federation, 6, "balanced")
    assert [len(fleet.train) for fleet in split.fleets.values()] == [5] * 6
    for name, fleet in federation.fleets.items():
        parts = [split.fleets[member.name] for member in split.plan.clients if member.group == name]
        assert sorted(id(asset) for part in parts for asset in part.train) == sorted(map(id, fleet.train))
        assert sorted(id(asset) for part in parts for asset in part.test) == sorted(map(id, fleet.test))


def test_held_out_assets_have_errors_on_a_few_rows_and_their_lot_is_their_own():
    federation = make_federation(sizes=(40,))
    fleet = federation.fleets["plant-0"]
    rest, held = hold_out(federation, 0.3)
    names = {asset.name for asset in held["plant-0"]}
    assert 4 < len(names) < 20
    assert names == {asset.name for asset in fleet.train} - {
        asset.name for asset in rest.fleets["plant-0"].train
    }
    assert all(1 <= np.isfinite(asset.truth).sum() <= 5 for asset in held["plant-0"])
    assert all(np.array_equal(asset.rul, asset.age[-1] - asset.age) for asset in held["plant-0"])
    _, fewer = hold_out(replace(federation, fleets={"plant-0": replace(fleet, train=fleet.train[1:])}), 0.3)
    assert {asset.name for asset in fewer["plant-0"]} == names - {"a0"}


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
@pytest.mark.parametrize("options", [{}, {"epsilon": 3, "unit": "client"}])
def test_unless_assets_are_protected_each_site_trains_and_scores(share, options):
    experiment = prepare(make_federation(sizes=(2, 3, 1)), holdout=share, **options)
    fleets = experiment.federation.fleets
    assert [bool(fleet.train) for fleet in fleets.values()] == [True] * 3
    assert [bool(held) for held in experiment.held_out.values()] == [True, True, False]
    assert "set none of its assets aside" in fleets["plant-2"].notes[0]


def test_where_assets_are_protected_a_lot_is_the_same_in_any_company():
    federation = make_federation(sizes=(12, 12, 12))

    def held(assets):
        fleets = federation.fleets | {"plant-0": Fleet(assets)}
        experiment = prepare(replace(federation, fleets=fleets), holdout=0.5, epsilon=3)
        return [asset.name for asset in experiment.held_out["plant-0"]]

    assets = federation.fleets["plant-0"].train
    assert [name for asset in assets for name in held([asset])] == held(assets) != []


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model", ["trend", "lstm", "gbdt"])
def test_a_private_site_whose_assets_are_all_set_aside_adds_nothing(model):
    federation = make_federation(sizes=(1, 12, 12))
    options = {"holdout": 0.8, "epsilon": 3, "rounds": 2, "model": model, "noise_seed": 0}
    result = securefed.run(federation, **options)
    assert (
        "plant-0: holdout set all its assets aside, so it adds only its noise to the training" in result.notes
    )
    assert result.validation["clients"]["plant-0"]["assets"] == 1
    other = replace(
        federation, fleets=federation.fleets | {"plant-0": make_federation((1,), seed=1).fleets["plant-0"]}
    )
    assert same_tensors(
        securefed.run(other, **options).predictors["plant-0"].learnt, result.predictors["plant-0"].learnt
    )
