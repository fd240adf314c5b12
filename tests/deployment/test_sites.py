"""A site's keys, policy, ledger and folders, without a network."""

import hashlib
import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from deployments import Deployment
from small_fleets import same_tensors

import securefed
from securefed.cli.main import execute
from securefed.deployment.fleet import read_fleet
from securefed.deployment.keys import load_key
from securefed.deployment.plan import read_plan
from securefed.deployment.site import Site, split_address
from securefed.deployment.start import SHARED_MODEL
from securefed.deployment.status import status
from securefed.errors import InputError
from securefed.protocol.refusals import SetBack

SITE = "plant-0"


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("securefed.reports.run.run_report", lambda *_: "")


def refused(deployment, words, **options):
    with pytest.raises(InputError, match=words), deployment.open_site(SITE, **options):
        pass


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_keygen_prints_the_plans_entry_and_overwrites_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("train.csv").touch()
    assert execute(["keygen", "a", "--name", 'Plant "A"', "--train", "train.csv"]) == 0
    assert execute(["keygen", "hub", "--coordinator"]) == 0
    printed, key = capsys.readouterr(), load_key(Path("a/identity.pem")).public
    assert tomllib.loads(printed.out) == {
        "clients": [{"name": 'Plant "A"', "key": key.text}],
        "coordinator": {"key": load_key(Path("hub/identity.pem")).public.text},
    }
    assert key.fingerprint in printed.err
    site, _ = Site.locate(Path("a"))
    assert (site.data.train, tuple(site.policy.allow), site.policy.colluders) == ("../train.csv", (), 1)

    assert execute(["keygen", "a"]) == 0
    assert key.text in capsys.readouterr().out
    assert execute(["keygen", "a", "--cap", "100"]) == 2
    assert execute(["keygen", "b", "--train", "missing.csv"]) == 2
    assert execute(["keygen", "b", "--address", "http://host"]) == 2
    assert not Path("b").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, 'no differential privacy.*policy.allow = ."no-dp"'),
        ({"epsilon": 3, "aggregation": "plain"}, 'policy.allow = ."plain"'),
        ({"epsilon": 3, "noise_seed": 1}, "never deployed"),
        ({"epsilon": 3, "zero_noise": True}, "never deployed"),
        ({"epsilon": 9}, "above its cap of 8"),
        ({"epsilon": 3, "delta": 1e-3}, "delta"),
        ({"epsilon": 3, "colluders": 0}, "colluders = 0"),
        ({"epsilon": 3, "unit": "client"}, "protects each asset"),
        ({"epsilon": 3, "assets": 7}, "more than privacy.assets"),
        ({"epsilon": 3, "strategy": "central"}, "deploy another strategy"),
    ],
)
def test_a_default_site_refuses_a_weaker_plan_and_leaves_no_folder(tmp_path, options, words):
    refused(Deployment(tmp_path, allow=(), **options), words, folder=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_each_risk_is_allowed_by_its_own_name(tmp_path):
    deployment = Deployment(tmp_path, sites=4, aggregation="plain", dropouts=1, accept_exposure=True)
    for word in ("plain", "exposure"):
        refused(deployment, f'policy.allow = .*"{word}"')
        edit(tmp_path / SITE / "site.toml", '"no-dp",', f'"no-dp", "{word}",')
    with deployment.open_site(SITE) as site:
        assert site.client.run is None


def test_one_ledger_caps_all_runs_and_outlives_a_new_key(tmp_path, capsys):
    deployment = Deployment(tmp_path, cap=3.0, epsilon=2)
    assert deployment.run_here(exchanges=5) == {}
    result = deployment.run_here()[SITE]  # resuming does not ask for the whole budget again
    assert result.privacy["epsilon"] == pytest.approx(2, rel=0.01)
    extract = json.loads((result.folder / "clients" / SITE / "ledger.json").read_text())
    assert extract["charged_rounds"] == 3
    assert "in 1 private run" in "".join(status(tmp_path / SITE))

    (tmp_path / SITE / "identity.pem").unlink()
    assert execute(["keygen", str(tmp_path / SITE)]) == 0
    refused(deployment, "but this site's is")
    deployment.tables["clients"][0] |= tomllib.loads(capsys.readouterr().out)["clients"][0]
    deployment.write_plan(epsilon=2.5)
    refused(deployment, "above its cap of 3")
    (tmp_path / SITE / "ledger.sqlite").unlink()
    refused(deployment, "ledger.sqlite is missing")


def test_a_run_folder_serves_one_process_one_party_one_plan_and_one_set_of_data(tmp_path):
    deployment = Deployment(tmp_path)
    deployment.run_here(exchanges=4)
    folder = deployment.folder(SITE)
    with deployment.open_site(SITE):
        refused(deployment, "in use by another process")
        assert "No process" not in "".join(status(folder))
    refused(deployment, "belongs to plant-1", folder=deployment.folder("plant-1"))
    refused(deployment, "cannot lie in the run folder", folder=tmp_path)
    refused(deployment, "already holds files", folder=tmp_path / "hub")

    train = tmp_path / f"{SITE}-train.csv"
    rows = train.read_text()
    train.write_text("".join(rows.splitlines(keepends=True)[:-1]))
    refused(deployment, "began with other data")
    assert "Stopped: this folder's run began with other data" in "".join(status(folder))
    train.write_text(rows)
    assert SITE in deployment.run_here()

    deployment.write_plan(rounds=4)
    refused(deployment, "another plan", folder=folder)


def test_a_folder_from_a_backup_makes_no_other_upload_under_the_same_mask(tmp_path, monkeypatch):
    deployment = Deployment(tmp_path)
    deployment.run_here(exchanges=4)
    shutil.copytree(deployment.folder(SITE), tmp_path / "backup")
    with deployment.open_coordinator() as orchestrator, deployment.open_site(SITE) as site:
        site.handle(request := orchestrator.coordinator.requests()[SITE])
        assert site.client.error is None
    with deployment.open_site(SITE, tmp_path / "backup") as site:
        contribute = site.task.learner.contribute
        monkeypatch.setattr(site.task.learner, "contribute", lambda: contribute() / 2)
        site.handle(request)
        assert isinstance(site.client.error, SetBack)


def test_bad_site_files_are_named(tmp_path):
    deployment, key = Deployment(tmp_path), tmp_path / SITE / "identity.pem"
    key.chmod(0o644)
    refused(deployment, "open to other users")
    key.chmod(0o600)
    for old, new, words in (
        ('"cpu"', '"cuda:99"', "cannot use 'cuda:99'"),
        (f'name = "{SITE}"', 'name = "plant-9"', "no client named 'plant-9'"),
        ("[data]", '[data]\ndataset = "turbofan"', "either train and test, or a dataset"),
        ("colluders", "coluders", "policy.coluders"),
    ):
        edit(tmp_path / SITE / "site.toml", old, new)
        refused(deployment, words)
        edit(tmp_path / SITE / "site.toml", new, old)


def test_all_parties_resolve_the_same_bytes_whatever_their_paths(tmp_path):
    deployment = Deployment(tmp_path, epsilon=3)
    plan = read_plan(deployment.plan)
    clients = [{"name": own["name"], "key": own["key"].upper()} for own in deployment.tables["clients"]]
    theirs = deployment.write_plan(tmp_path / "theirs.toml", {"clients": clients}, epsilon=3)
    (resolved := tmp_path / "resolved.toml").write_text(plan.to_toml())
    assert {read_plan(path).manifest().document for path in (theirs, resolved)} == {plan.manifest().document}
    lines = list(status(theirs))
    assert lines[0].startswith(plan.manifest().fingerprint)
    assert lines[2] == f"{plan.manifest().roster[SITE].fingerprint}  site '{SITE}'"

    for tables, words in (
        ({"clients": [*clients, {"name": "new"}]}, "new has no key"),
        ({"coordinator": {"key": clients[0]["key"][:-1]}}, "the key of the coordinator"),
        ({"data": deployment.tables["data"] | {"features": []}}, "data.features is missing"),
    ):
        with pytest.raises(InputError, match=words):
            read_plan(deployment.write_plan(tables=tables))


def test_a_site_can_be_a_client_of_a_built_in_data_set(tmp_path, real_data):
    example = Path(__file__).parents[2] / "examples" / "turbofan.toml"
    plan = securefed.Plan.parse(tomllib.loads(example.read_text()) | {"clients": [{"name": "a"}]})
    site = Site.parse({"name": "a", "data": {"dataset": "turbofan", "client": "FD002"}})
    assert len(read_fleet(plan, site, tmp_path).train) == 260
    with pytest.raises(InputError, match=r"data\.features must be"):
        data = plan.data.model_copy(update={"features": plan.data.features[::-1]})
        read_fleet(plan.model_copy(update={"data": data}), site, tmp_path)


def pin(path):
    return {"start": hashlib.sha256(path.read_bytes()).hexdigest()}


@pytest.mark.parametrize("strategy", ["fedavg", "fedper"])
def test_a_run_starts_from_the_shared_model_that_its_plan_pins(tmp_path, strategy):
    deployment = Deployment(tmp_path, strategy=strategy, epsilon=2)
    earlier = [result.folder / SHARED_MODEL for result in deployment.run_here().values()]
    assert len({path.read_bytes() for path in earlier}) == 1
    shared = safetensors.numpy.load_file(earlier[0])
    assert ("head" in shared) == (strategy == "fedavg")
    refused(deployment, "the plan needs its hash", start=earlier[0])

    deployment.write_plan(tables=pin(earlier[0]), strategy=strategy, epsilon=2, learning_rate=1e-9)
    refused(deployment, "and the site its file")
    refused(deployment, "not the plan's", start=deployment.plan)
    with pytest.raises(InputError, match="only a deployed run"):
        securefed.run(deployment.plan)
    result = deployment.run_here(start=earlier[0].parent)[SITE]
    for name, tensor in shared.items():
        np.testing.assert_allclose(result.predictors[SITE].learnt[name], tensor, atol=1e-6)
    assert "not the model that it started from" in result.notes[-1]


def test_a_start_must_mean_the_same_and_be_private_if_the_run_is(tmp_path):
    deployment = Deployment(tmp_path, hidden=4)
    earlier = deployment.run_here()[SITE].folder / SHARED_MODEL
    for options, words in (
        ({"epsilon": 3}, "trained without differential privacy"),
        ({"target": "fraction"}, "another training.target"),
        ({"model": "gbdt"}, "apply to networks"),
    ):
        deployment.write_plan(tables=pin(earlier), hidden=4, **options)
        refused(deployment, words, start=earlier, folder=tmp_path / "run")
    deployment.write_plan(tables=pin(deployment.root / f"{SITE}-test.csv"))
    refused(deployment, "is not the shared.safetensors", start=deployment.root / f"{SITE}-test.csv")


def test_a_private_model_is_no_start_where_privacy_changes_what_its_weights_mean(tmp_path):
    options = {"model": "trend", "features": "wear", "hidden": 4}
    deployment = Deployment(tmp_path, epsilon=3, **options)
    earlier = deployment.run_here()[SITE].folder / SHARED_MODEL
    deployment.write_plan(tables=pin(earlier), **options)
    refused(deployment, "was trained with differential privacy", start=earlier, folder=tmp_path / "run")


def test_a_private_run_resumes_in_every_sum_and_spends_its_epsilon_once(tmp_path):
    # This epsilon buys reference values and a calibration.
    deployment = Deployment(tmp_path, cap=20.0, epsilon=20, assets=100, rounds=2)
    results = next(filter(None, (deployment.run_here(exchanges=1) for _ in range(40))))
    learnt = results[SITE].predictors[SITE].learnt
    assert {"typical", "spread", "calibration.shifts"} <= learnt.keys()
    assert all(np.isfinite(tensor).all() for tensor in learnt.values())
    assert all(same_tensors(deployment.model(name), learnt) for name in deployment.names)
    assert 19.9 < results[SITE].privacy["epsilon"] <= 20


def test_trees_deploy_too(tmp_path):
    deployment = Deployment(tmp_path, model="gbdt", rounds=2)
    deployment.run_here()
    assert same_tensors(deployment.model(SITE), securefed.run(deployment.plan).predictors[SITE].learnt)


def test_addresses():
    assert split_address("[::1]:1") == ("::1", 1)
    assert split_address("hub.example:9443") == ("hub.example", 9443)
    for address in ("hub", "hub:0", "hub:70000", "user@hub:1", "hub:1/path", ":1"):
        with pytest.raises(InputError, match="not an address"):
            split_address(address)


def test_without_flower_the_commands_name_the_extra(tmp_path):
    script = """
import sys
sys.modules["flwr"] = None
from securefed.cli.main import execute
commands = ["serve", "plan", "hub"], ["join", "plan", "a"], ["keygen", "a"], ["status", "a"]
assert [execute(command) for command in commands] == [2, 2, 0, 0]
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("pip install 'securefed[flower]'") == 2
