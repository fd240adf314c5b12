"""What each site learns at the end of a run. All fleets here are simulated."""

import json
import re
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tomli_w
from deployments import Deployment
from small_fleets import as_frame, make_federation, same_tensors

import securefed
from securefed.cli.main import execute
from securefed.deployment.join import join
from securefed.experiments import alone
from securefed.experiments.run import prepare
from securefed.reports.run import _bands

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"model": "trend", "rounds": 20}


def without_tests(federation, *clients):
    fleets = federation.fleets
    return replace(federation, fleets=fleets | {name: replace(fleets[name], test=[]) for name in clients})


@pytest.fixture
def trained_alone(monkeypatch):
    """Each task that `predict_alone` trains, by way of the learner that it builds."""
    tasks, build = [], alone.FleetTask._build_learner

    def recording(task, budget):
        if task.configuration.training.strategy == "local":
            tasks.append(task)
        return build(task, budget)

    monkeypatch.setattr(alone.FleetTask, "_build_learner", recording)
    return tasks


def test_the_three_scores_are_those_of_this_run_and_of_a_local_one_without_privacy():
    federation = make_federation(tests=8)
    result = securefed.run(federation, epsilon=500, learning_rate=0.02, **QUICK)
    local = securefed.run(federation, strategy="local", **QUICK)
    for name, own in result.evidence.items():
        assert (own["scored_on"], own["assets"]) == ("test", 8)
        assert own["crps"] == pytest.approx(
            {
                "shared": result.metrics["clients"][name]["crps"],
                "alone": local.metrics["clients"][name]["crps"],
                "age": local.evidence[name]["crps"]["age"],
            }
        )
        assert local.evidence[name]["verdict"] == "not-compared"
        assert local.evidence[name]["ratios"]["age"]["high"] < 1


def test_joining_pays_for_a_site_with_one_asset_and_not_under_heavy_noise():
    federation = make_federation(sizes=(1, 20, 20), tests=20)
    assert securefed.run(federation, **QUICK).evidence["plant-0"]["verdict"] == "paid"
    noisy = securefed.run(federation, epsilon=0.05, noise_seed=0, **QUICK)
    assert noisy.evidence["plant-1"]["verdict"] == "alone-better"


@pytest.mark.parametrize(
    ("options", "kept", "reset"),
    [
        ({"epsilon": 3}, {}, ["momentum", "hidden"]),
        ({"epsilon": 3, "hidden": 5, "learning_rate": 0.3}, {"hidden": 5}, ["learning_rate"]),
        ({"strategy": "fedadam", "learning_rate": 0.3}, {"learning_rate": 0.3}, ["server_rate"]),
        ({"epsilon": 3, "model": "gbdt", "seed": 4}, {"seed": 4}, ["depth", "rounds", "bins"]),
    ],
)
def test_training_alone_keeps_the_users_choices_and_not_those_for_noise(options, kept, reset):
    options = {"model": "trend"} | options
    plan = alone.plan_alone(prepare(make_federation(), **options).plan)
    local = prepare(make_federation(), model=options["model"], strategy="local").plan
    assert plan.privacy is None
    expected = kept | {name: getattr(local.training, name) for name in reset}
    assert {name: getattr(plan.training, name) for name in expected} == expected


def test_a_large_site_takes_few_steps_alone_after_a_private_run(trained_alone):
    securefed.run(make_federation(sizes=(800, 5, 5)), epsilon=3, model="trend", rounds=1)
    assert [task.configuration.training.batch_size for task in trained_alone] == [50, 32, 32]


@pytest.mark.parametrize("options", [{}, {"epsilon": 8}, {"strategy": "central"}])
def test_a_site_without_tests_is_scored_on_assets_that_no_compared_model_trained_on(options, trained_alone):
    federation = without_tests(make_federation(sizes=(8, 40, 10), tests=2), "plant-1")
    result = securefed.run(federation, **QUICK, **options)
    assert list(result.metrics["clients"]) == ["plant-0", "plant-2"]
    assert list(result.validation["clients"]) == ["plant-1"]
    own, scored = result.evidence["plant-1"], set(result.held_out["asset"])
    assert (own["scored_on"], own["assets"]) == ("held-out", len(scored))
    assert own["crps"]["shared"] == pytest.approx(result.validation["mean"]["crps"])
    (task,) = trained_alone
    assert {asset.name for asset in task.assets} == {f"a{number}" for number in range(40)} - scored


def test_lifetime_is_compared_on_every_training_asset():
    result = securefed.run(make_federation(sizes=(20, 20, 20), tests=0), model="lifetime", rounds=20)
    assert result.metrics is None
    for name, own in result.evidence.items():
        assert own["crps"].keys() == {"shared", "age", "alone"}
        assert own["assets"] == result.validation["clients"][name]["assets"] == 20


def test_holdout_gives_the_assets_where_there_are_no_tests():
    result = securefed.run(make_federation(sizes=(20, 20, 20), tests=0), holdout=0.4, **QUICK)
    for name, own in result.evidence.items():
        assert own["crps"].keys() == {"shared", "age", "alone"}
        assert own["crps"]["shared"] == pytest.approx(result.validation["clients"][name]["crps"])


def test_nobody_trains_alone_for_a_sweep_an_audit_or_without_evidence(tmp_path, trained_alone):
    federation = make_federation(tests=5)
    result = securefed.run(federation, evidence=False, out=tmp_path, model="trend", rounds=2)
    assert result.evidence["plant-0"]["crps"].keys() == {"shared", "age"}
    securefed.sweep(federation, epsilon=3, seeds=1, jobs=1, baselines=False, model="trend", rounds=2)
    securefed.audit(tmp_path, data=federation)
    assert trained_alone == []


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failure_in_the_evidence_loses_no_model(tmp_path, monkeypatch, error):
    def fail(_):
        raise error

    federation = make_federation()
    expected = securefed.run(federation, evidence=False, **QUICK).predictors["plant-0"].learnt
    monkeypatch.setattr(alone, "run_alone", fail)
    catching = pytest.warns(UserWarning, match=r"training alone failed \(MemoryError")
    with catching if error is MemoryError else pytest.raises(error):
        securefed.run(federation, out=tmp_path, **QUICK)
    assert same_tensors(securefed.load(tmp_path).learnt, expected)


def test_the_command_and_the_report_say_the_verdict_and_what_was_scored(tmp_path, capsys):
    names = ["<b>$a$</b>", "[red]b", "c"]
    federation = make_federation(sizes=(20, 20, 20), names=names, tests=0)
    plan = federation.plan.model_dump(exclude_unset=True)
    for number, member in enumerate(plan["clients"]):
        rows = as_frame(federation.fleets[member["name"]].train).reset_index(drop=True)
        rows.assign(hum=rows["hum"].mask(rows.index % 50 == 49)).to_csv(tmp_path / f"{number}.csv")
        member["train"] = f"{number}.csv"
    (tmp_path / "plan.toml").write_text(tomli_w.dumps(plan))
    options = ["--model", "trend", "--rounds", "20", "--out", str(tmp_path / "run")]
    assert execute(["run", str(tmp_path / "plan.toml"), *options]) == 0

    output, report = capsys.readouterr().out, (tmp_path / "run/report.html").read_text()
    for text in (output, report):
        assert "There are no test assets, so the scores are on held-out training assets" in text
        assert " of 3 clients." in text
        assert text.count("and 2 more like it") == 1
    assert "[red]b" in output
    assert "<b>$a" not in report
    assert report.index(" of 3 clients.") < report.index("<h2>")
    assert re.findall("<h2>(.*)</h2>", report)[:3] == [
        "Calibration",
        "Single assets",
        "Warning time against false alarms",
    ]
    stored = json.loads((tmp_path / "run/result.json").read_text())["evidence"]
    assert json.loads((tmp_path / "run/clients/c/evidence.json").read_text()) == stored["c"]


def test_the_reports_band_is_the_interval_that_predict_gives():
    federation = make_federation()
    asset = federation.fleets["plant-0"].test[0]
    result = securefed.run(federation, rounds=40, evidence=False)
    predicted = result.predictors["plant-0"].predict(as_frame([asset]), every_row=True)
    # Far from a failure both quantiles lie at the horizon, and `predict` widens the interval to hold `rul`.
    assert (predicted["low"] == predicted["rul"]).any()
    (band,) = (
        _bands(result.plan, {"plant-0": result.predictors["plant-0"].table([asset])})[0].axes[0].collections
    )
    corners = pd.DataFrame(band.get_paths()[0].vertices).groupby(0)[1].agg(["min", "max"])
    np.testing.assert_allclose(corners, predicted[["low", "high"]])


def without_test_file(tmp_path, name):
    """The site gets 40 training assets, and no test assets."""
    (fleet,) = make_federation(sizes=[40], seed=1).fleets.values()
    as_frame(fleet.train).to_csv(tmp_path / f"{name}-train.csv")
    site = tmp_path / name / "site.toml"
    site.write_text(re.sub(r"(?m)^test = .*$", "", site.read_text()))
    return site


@pytest.mark.parametrize(("poisons", "has_tests"), [(False, False), (True, False), (True, True)])
def test_a_site_finds_out_that_a_member_has_poisoned_the_model(tmp_path, poisons, has_tests):
    deployment = Deployment(tmp_path, **QUICK)
    if has_tests:
        tests = make_federation(tests=12).fleets["plant-0"].test
        truth = np.concatenate([asset.rul for asset in tests])
        as_frame(tests).assign(rul=truth).to_csv(tmp_path / "plant-0-test.csv", index=False)
    else:
        without_test_file(tmp_path, "plant-0")
    with ExitStack() as stack:
        sites = {name: stack.enter_context(deployment.open_site(name)) for name in deployment.names}
        if poisons:  # It is honest in the trial training and the calibration, which follow.
            learner = sites["plant-2"].task.stages.training
            honest = learner.contribute
            learner.contribute = lambda: np.append(-20 * (vector := honest())[:-1], vector[-1])
        coordinator = stack.enter_context(deployment.open_coordinator()).coordinator
        while requests := coordinator.requests():
            for name, request in requests.items():
                coordinator.receive(sites[name].handle(request))
        result = sites["plant-0"].keep_results(evidence=False)
    assert result.evidence["plant-0"]["worse_than_age"] == poisons
    assert ["may have poisoned" in warning for warning in result.warnings] == [True] * poisons
    report = (result.folder / "report.html").read_text()
    assert ('class="verdict bad">The shared model is WORSE' in report) == poisons


def test_a_deployed_site_without_tests_gets_the_evidence_of_a_simulation_and_keeps_it(tmp_path):
    deployment = Deployment(tmp_path)
    del deployment.tables["clients"][1]["test"]
    deployment.write_plan(rounds=20)
    site = without_test_file(tmp_path, "plant-1")
    simulated = securefed.run(deployment.plan).evidence
    assert simulated["plant-1"]["crps"].keys() == {"shared", "age", "alone"}
    for name, result in deployment.run_here().items():
        assert result.evidence == {name: simulated[name]}

    with deployment.open_site("plant-1") as participant:
        participant.journal.status.released = True
    stored = deployment.folder("plant-1") / "clients/plant-1/evidence.json"
    assert "alone" not in join(deployment.plan, site, evidence=False).evidence["plant-1"]["crps"]
    assert json.loads(stored.read_text()) == simulated["plant-1"]
    stored.unlink()
    join(deployment.plan, site)
    assert json.loads(stored.read_text()) == simulated["plant-1"]
