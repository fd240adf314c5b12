"""The audit of an embedded run, on a user's module, loss and simulated items. Planted faults stay for it."""

import numpy as np
import pytest
import torch
from embedded import MEMBERS, client, drive, items
from torch import nn

import securefed
from securefed.audit import mechanism
from securefed.audit.items import ItemSimulator
from securefed.crypto import masking
from securefed.dp import gradients
from securefed.dp.noise import Noise

PRIVATE = {"epsilon": 8, "assets": 36}
DATA = {name: items(12, seed=seed) for seed, name in enumerate(MEMBERS)}


def network(hidden=32, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 1))


@pytest.fixture(autouse=True)
def seeded_choices(monkeypatch):
    monkeypatch.setattr("securefed.audit.simulator.default_rng", lambda: np.random.default_rng(0))


def run_into(folder, **options):
    agreement = securefed.Agreement.draft(network(), MEMBERS, **{"rounds": 10, **options})
    with securefed.Coordinator(agreement, folder=folder) as server:
        drive(server, {name: client(agreement, network(), name, data=DATA[name]) for name in MEMBERS})
    return agreement


def audit_of(folder, **given):
    return securefed.audit(folder, **{"module": network(), "loss": nn.MSELoss(), "data": DATA} | given)


def simulator_of(module=None, loss=None, data=DATA, **options):
    module = module or network()
    agreement = securefed.Agreement.draft(module, MEMBERS, **{"rounds": 4, **PRIVATE, **options})
    return ItemSimulator(agreement.manifest, data, module, loss or nn.MSELoss())


def measured(measure, **options):
    simulator = simulator_of(**options)
    return measure(simulator, simulator.configuration.privacy)


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    return folder, run_into(folder, rounds=2)


def test_a_sound_run_passes_every_check(tmp_path):
    run_into(tmp_path, **PRIVATE)
    audit = audit_of(tmp_path)
    unpassed = {own["name"]: own["status"] for own in audit.summary["checks"] if own["status"] != "passed"}
    assert unpassed == {"plan": "not promised", "sites": "not checked"}
    privacy = audit.summary["privacy"]
    assert privacy["status"] == "declared, and borne out in simulation"
    assert privacy["largest_move_in_clips"] == pytest.approx(1, abs=1e-3)
    assert privacy["noise_ratio"] == pytest.approx(1, abs=0.1)
    skipped = {
        own["name"]: own["detail"] for own in audit.summary["measurements"] if own["status"] != "measured"
    }
    assert skipped.keys() == {"regime", "readings", "isolation"}
    assert "no operating regimes" in skipped["regime"]
    assert "are readings" in skipped["readings"]
    assert "Canaries show that epsilon is at least" in audit.page.read_text()


def test_an_unmasked_upload(tmp_path, monkeypatch):
    monkeypatch.setattr(masking, "apply", lambda *_, **__: None)
    run_into(tmp_path, rounds=2)
    assert {"hiding", "uploads"} <= {finding["name"] for finding in audit_of(tmp_path, write=False).findings}


def test_the_lower_bound_has_teeth_although_the_model_fits():
    figure = measured(mechanism.bound_epsilon, rounds=60, clip=10.0)
    assert figure.check.status == "passed"
    assert 3 < figure.value < 8


def test_noise_at_a_quarter_of_its_size(monkeypatch):
    integers = Noise.integers
    monkeypatch.setattr(Noise, "integers", lambda own, length, width: integers(own, length, width / 4))
    for options in ({}, {"local_steps": 2}, {"unit": "client"}):
        figure = measured(mechanism.measure_noise, **options)
        assert figure.check.status == "failed"
        assert figure.value == pytest.approx(0.25, abs=0.04)
    assert measured(mechanism.bound_epsilon, rounds=40).check.status == "failed"


@pytest.mark.parametrize("options", [{}, {"clip": 100.0}, {"personal": ["2"]}])
def test_clipping_switched_off(monkeypatch, options):
    assert measured(mechanism.measure_clipping, **options).check.status == "passed"
    clipped = gradients.ClippedGradients.sum
    monkeypatch.setattr(
        gradients.ClippedGradients, "sum", lambda *given, **rest: clipped(*given[:3], 1e9, **rest)
    )
    assert measured(mechanism.measure_clipping, **options).check.status == "failed"


def test_canaries_suit_a_loss_that_takes_only_some_targets():
    tokens = torch.randint(20, (36, 5), generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.TensorDataset(tokens, tokens[:, 0] % 3)
    module = nn.Sequential(nn.Embedding(20, 4), nn.Flatten(), nn.Dropout(0.2), nn.Linear(20, 3))
    figure = measured(mechanism.measure_clipping, module=module, loss=nn.CrossEntropyLoss(), data=data)
    assert figure.value == pytest.approx(1, abs=1e-3)


def test_one_sequence_is_shared_out():
    class Reusing:
        """It fills one array anew for each item."""

        array = torch.zeros(3, 4)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return self.array.fill_(index), torch.ones(3, 1)

    simulator = simulator_of(data=Reusing())
    assert simulator.sizes == [3, 3, 2]
    assert sorted(inputs.mean().item() for inputs, _ in simulator.assets) == list(range(8))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kinds = network(8), nn.Embedding(3, 4)

    def forward(self, readings, kind):
        return self.body(readings + self.kinds(kind)[:, None])


@pytest.mark.parametrize(
    "item",
    [
        lambda readings, kind, targets: (readings, kind, targets),
        lambda readings, kind, targets: {"readings": readings, "kind": kind, "labels": targets},
    ],
)
def test_items_of_several_inputs_with_a_penalty(item):
    module, data = TwoInputs(), [item(x.numpy(), number % 3, y) for number, (x, y) in enumerate(items())]
    manifest = securefed.Agreement.draft(module, MEMBERS, rounds=2, **PRIVATE).manifest
    calls = []

    def penalty(own):
        calls.append(own)
        return own.kinds.weight.square().sum()

    simulator = ItemSimulator(manifest, data, module, nn.MSELoss(), penalty)
    figure = mechanism.measure_clipping(simulator, simulator.configuration.privacy)
    assert figure.value == pytest.approx(1, abs=1e-3)
    assert calls


def test_the_agreement_stands_in_for_the_starting_weights(short_run):
    folder, agreement = short_run
    with torch.no_grad():  # as a host may have it
        audit = audit_of(folder, module=network(seed=1), agreement=agreement, write=False)
    assert (audit.status("rerun"), audit.status("uploads")) == ("passed", "passed")


def test_without_the_module_the_audit_says_what_it_needs(short_run):
    checks = securefed.audit(short_run[0], write=False).summary["checks"]
    assert "module=..., loss=..., data=..." in next(own["detail"] for own in checks if own["name"] == "rerun")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"module": network(seed=1)}, "not the one that was signed: its weights.*agreement="),
        ({"module": network(hidden=3)}, "not the one that was signed: its weights, or their shapes"),
        ({"module": network().append(nn.Linear(1, 1))}, "only this module trains 3.bias"),
        ({"module": network()[:1]}, "only the run trains 2.bias"),
        ({"module": nn.Linear}, "instance of torch.nn.Module"),
        (
            {"agreement": securefed.Agreement.draft(network(), MEMBERS, rounds=3)},
            "rounds is 3 here and 2 there",
        ),
        ({"agreement": b"bytes"}, "must be a securefed.Agreement"),
        ({"loss": None}, "module=..., loss=..., data=..."),
        ({"data": {"a": items()}}, r"the run's clients, \['a', 'b', 'c'\]"),
        ({"data": "plan.toml"}, "sequence of items"),
        ({"data": torch.utils.data.DataLoader(items())}, "not a DataLoader"),
        ({"data": items(2)}, "'c' has no assets"),
        ({"data": [(torch.ones(3, 5), torch.ones(3, 1))] * 3}, "fails on this data"),
        ({"model": "package:factory"}, "model is for a run with a plan"),
    ],
)
def test_what_does_not_belong_to_the_run_is_named(short_run, given, cause):
    with pytest.raises(securefed.InputError, match=cause):
        audit_of(short_run[0], **given)


def test_a_module_that_does_not_fit_the_agreement_is_named(short_run):
    with pytest.raises(securefed.InputError, match=r"not the agreement's.*0\.weight"):
        audit_of(short_run[0], module=network(hidden=3), agreement=short_run[1])
