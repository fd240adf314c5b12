"""A user's own model in a deployment."""

import hashlib
import re
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import safetensors.numpy
from deployments import Deployment, Party
from own_networks import Cnn
from small_fleets import same_tensors
from torch import nn

import securefed
from securefed import InputError
from securefed.cli.main import execute
from securefed.deployment.apps import client_app
from securefed.deployment.plan import read_plan
from securefed.transport.flower import adapter

OPTIONS = {"model": "agreed:cnn", "window": 6, "rounds": 2}  # nobody has a module of that name
LOCAL = "own_networks:Cnn"


def pinned(root, **options):
    deployment = Deployment(root, **OPTIONS, **options)
    with pytest.raises(InputError, match="adds this line") as refusal:
        read_plan(deployment.plan, LOCAL)
    (pin,) = re.findall(r'architecture = "(.*)"$', str(refusal.value))
    deployment.write_plan(**OPTIONS, **options, architecture=pin)
    return deployment, pin


def test_sites_train_it_over_loopback_and_the_coordinator_needs_no_module(tmp_path):
    deployment, _ = pinned(tmp_path)
    commands = {"hub": ["serve", "--listen", deployment.address]}
    commands |= dict.fromkeys(deployment.names, ("join", "--model", LOCAL))
    with ExitStack() as stack:
        parties = []
        for name, command in commands.items():
            parties.append(Party(tmp_path / f"{name}.log", *command, deployment.plan, tmp_path / name))
            stack.callback(parties[-1].end)
        for party in parties:
            party.ends_with(0)
    expected = securefed.run(deployment.plan, model=Cnn)
    for name in deployment.names:
        assert same_tensors(deployment.model(name), expected.predictors[name].learnt)
    assert execute(["status", str(deployment.plan)]) == 0
    assert execute(["audit", str(deployment.folder("hub")), "--no-simulate"]) == 0


@pytest.mark.parametrize(
    ("model", "words"), [(None, "give your copy"), (partial(Cnn, activation=nn.Tanh), "another forward")]
)
def test_a_site_without_the_agreed_module_does_not_join(tmp_path, model, words):
    deployment, _ = pinned(tmp_path)
    with pytest.raises(InputError, match=words), deployment.open_site("plant-0", model=model):
        pass
    assert not deployment.folder("plant-0").exists()


def test_a_later_run_starts_from_its_shared_layers(tmp_path):
    options = {"strategy": "fedper", "epsilon": 3}
    deployment, pin = pinned(tmp_path, **options)
    deployment.run_here(model=Cnn)
    file = deployment.folder("plant-0") / "shared.safetensors"
    shared = safetensors.numpy.load_file(file)
    assert sorted(shared) == ["network.body.0.bias", "network.body.0.weight"]
    start = {"start": hashlib.sha256(file.read_bytes()).hexdigest()}
    deployment.write_plan(tables=start, **OPTIONS | options | {"model": "renamed:cnn", "architecture": pin})
    with deployment.open_site("plant-1", model=Cnn, start=file) as site:
        assert same_tensors(shared, {name: site.task.learner.export()[name] for name in shared})


def test_the_client_app_takes_the_module_from_its_node_config(tmp_path, caplog):
    deployment, _ = pinned(tmp_path)
    config = {"site": str(tmp_path / "plant-0"), "plan": str(deployment.plan)}
    with deployment.open_coordinator() as orchestrator:
        question = adapter.question(orchestrator.coordinator.requests()["plant-0"], 1, 2)
    app = client_app()
    assert app(question, SimpleNamespace(node_config=config, run_config={"model": LOCAL})).has_error()
    assert "never causes an import" in caplog.text
    assert not app(question, SimpleNamespace(node_config=config | {"model": LOCAL})).has_error()
