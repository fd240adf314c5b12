import json
import logging
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from small_fleets import HORIZON, as_frame, make_federation, same_tensors

import securefed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def model(result, client="plant-0"):
    return result.predictors[client].learnt


@pytest.mark.parametrize("strategy", ["fedavg", "fedper", "local", "central"])
def test_every_strategy_learns_far_more_than_the_best_constant(strategy):
    result = securefed.run(make_federation(), strategy=strategy, rounds=40)
    capped = result.predictions["truth"].clip(upper=HORIZON)
    assert np.sqrt(np.mean((result.predictions["rul"] - capped) ** 2)) < 0.6 * capped.std()
    assert same_tensors(model(result), model(result, "plant-1")) == (strategy in ("fedavg", "central"))
    assert result.privacy is None
    assert "unprotected" in result.protection


@pytest.mark.parametrize("options", [{"strategy": "fedper"}, {"model": "lstm", "hidden": 6}])
def test_all_schemes_give_the_same_model_bit_for_bit_and_another_seed_does_not(options):
    def train(aggregation, seed=1):
        return model(
            securefed.run(make_federation(), aggregation=aggregation, seed=seed, rounds=3, **options)
        )

    plain = train("plain")
    assert same_tensors(plain, train("mask"))
    assert same_tensors(plain, train("ckks"))
    assert not same_tensors(plain, train("plain", seed=2))


@pytest.mark.parametrize(
    ("options", "trust", "against"),
    [
        ({}, "distributed", "the coordinator together with up to 1 other client."),
        ({"strategy": "fedper", "aggregation": "ckks"}, "distributed", "up to 1 other client."),
        ({"aggregation": "plain", "trust": "distributed"}, "local", "all other clients together"),
        ({"local_steps": 3, "strategy": "fedper"}, "local", "all other clients together"),
        ({"strategy": "central"}, "local", "whoever gets the model"),
        ({"unit": "client"}, "distributed", "any one client's whole fleet"),
    ],
)
def test_a_private_run_spends_its_epsilon_and_says_against_whom(options, trust, against):
    result = securefed.run(make_federation(), epsilon=3, rounds=4, **options)
    assert 2.97 < result.privacy["epsilon"] <= 3
    assert (result.privacy["delta"], result.privacy["trust"]) == (1e-5, trust)
    assert against in result.protection


def test_cohorts_spend_no_more_than_epsilon():
    result = securefed.run(make_federation(sizes=(3,) * 6), epsilon=3, rounds=5, cohorts=2)
    assert 2.97 < result.privacy["epsilon"] <= 3


def test_only_the_noise_seed_makes_noise_repeat_and_it_voids_the_guarantee():
    def train(**options):
        return securefed.run(make_federation(), epsilon=3, rounds=2, seed=1, strategy="fedper", **options)

    assert not same_tensors(model(train()), model(train()))
    repeatable = train(noise_seed=5)
    assert same_tensors(model(repeatable), model(train(noise_seed=5)))
    assert repeatable.privacy["epsilon"] is None
    assert "NO privacy guarantee" in repeatable.protection


def test_a_run_folder_alone_predicts_as_the_run_did(tmp_path):
    names = ["../up", "<script>alert(1)</script>", "$\\bad{$"]
    federation = make_federation(names=names)
    result = securefed.run(
        federation, model="lstm", hidden=4, strategy="fedper", rounds=2, out=tmp_path / "run"
    )
    predicted = securefed.load(tmp_path / "run", names[0]).predict(as_frame(federation.fleets[names[0]].test))
    expected = result.predictions[result.predictions["client"] == names[0]].groupby("asset").last()
    assert list(predicted) == ["asset", "time", "rul", "low", "high"]
    np.testing.assert_allclose(predicted["rul"], expected["rul"], rtol=1e-6)

    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert len(list((tmp_path / "run/clients").iterdir())) == 3
    assert json.loads((tmp_path / "run/result.json").read_text())["metrics"] == result.metrics
    report = (tmp_path / "run/report.html").read_text()
    assert "data:image/png" in report
    assert "simulated data" in report
    assert "<script" not in report
    with pytest.raises(securefed.InputError, match="each client has its own model"):
        securefed.load(tmp_path / "run")


def test_a_folder_with_files_is_never_overwritten(tmp_path):
    (tmp_path / "result.json").write_text("mine")
    with pytest.raises(securefed.InputError, match="already holds files"):
        securefed.run(make_federation(), rounds=1, out=tmp_path)
    assert (tmp_path / "result.json").read_text() == "mine"


def test_test_assets_have_no_effect_on_the_model():
    federation = make_federation()
    blind = replace(
        federation, fleets={name: replace(own, test=[]) for name, own in federation.fleets.items()}
    )
    options = {"model": "lstm", "hidden": 4, "rounds": 3}
    result = securefed.run(blind, **options)
    assert result.metrics is None
    assert same_tensors(model(result), model(securefed.run(federation, **options)))


def test_a_run_leaves_the_hosts_state_alone(capsys):
    def state():
        seeds = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return seeds, torch.get_num_threads(), list(logging.root.handlers)

    before = state()
    securefed.run(make_federation(), rounds=2)
    securefed.run(make_federation(), rounds=2, epsilon=3)
    assert state() == before
    assert capsys.readouterr() == ("", "")


def test_turbofan_beats_the_papers_unprotected_local_training_at_epsilon_8(real_data):
    result = securefed.run("turbofan", epsilon=8, noise_seed=0)
    assert result.metrics["mean"]["rmse"] < 21.18
    assert [own["assets"] for own in result.metrics["clients"].values()] == [100, 259, 100, 248]
