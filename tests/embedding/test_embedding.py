import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import securefed
from securefed import Agreement, Client, Coordinator, Identity, InputError, RunError

EXAMPLES = Path(__file__).parents[2] / "examples"
IDENTITIES = {name: Identity.generate() for name in "abc"}
MEMBERS = {name: identity.public for name, identity in IDENTITIES.items()}


class BothWays(nn.Module):
    """Reads a whole history in both directions, so that padding would change its answer."""

    def __init__(self):
        super().__init__()
        self.memory = nn.GRU(2, 3, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(6, 1)

    def forward(self, rows):
        return self.head(self.dropout(self.memory(rows)[0][:, -1])).squeeze(-1)


def ragged(name):
    random = np.random.default_rng(ord(name))
    return [(random.normal(size=(rows, 2)), random.normal()) for rows in (3, 5, 5, 4)]


def client(agreement, name="a", module=None, data=None, **options):
    options = {"allow": ["no-dp", "no-ledger"]} | options
    return Client(
        agreement, IDENTITIES[name], module or BothWays(), nn.MSELoss(), data or ragged(name), **options
    )


def drive(coordinator, clients, until=None):
    while not coordinator.done and coordinator.round != until:
        for name, request in coordinator.requests().items():
            coordinator.receive(clients[name].handle(request))
    return clients


def weights(trained):
    return nn.utils.parameters_to_vector(trained.model().parameters())


@pytest.mark.parametrize("options", [{}, {"epsilon": 3, "assets": 12}, {"aggregation": "ckks"}])
def test_differently_initialised_modules_end_with_one_backbone_and_their_own_heads(options, capsys):
    module = BothWays()
    agreement = Agreement.draft(module, MEMBERS, personal=["head"], rounds=3, **options)
    agreement = Agreement.from_bytes(agreement.to_bytes())
    seen, modules = [], {name: BothWays() for name in MEMBERS}
    untouched, generator = modules["a"].head.weight.clone(), torch.get_rng_state()
    clients = {name: client(agreement, name, modules[name], on_round=seen.append) for name in MEMBERS}
    drive(Coordinator(agreement), clients)
    first, second = clients["a"].model(), clients["b"].model()
    assert torch.equal(first.memory.weight_ih_l0, second.memory.weight_ih_l0)
    assert not torch.equal(first.memory.weight_ih_l0, module.memory.weight_ih_l0)
    assert not torch.equal(first.head.weight, second.head.weight)
    assert sorted(progress.round for progress in seen) == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert clients["a"].epsilon == pytest.approx(options.get("epsilon", np.inf), rel=1e-3)
    assert torch.equal(modules["a"].head.weight, untouched)
    assert torch.equal(torch.get_rng_state(), generator)
    assert capsys.readouterr() == ("", "")


def test_parties_built_again_from_their_folders_end_with_the_same_model(tmp_path):
    agreement = Agreement.draft(BothWays(), MEMBERS, rounds=4)
    steady = drive(Coordinator(agreement), {name: client(agreement, name) for name in MEMBERS})
    for until in (3, None):
        clients = {name: client(agreement, name, folder=tmp_path / name) for name in MEMBERS}
        assert clients["a"].round == (0 if until else 2)
        with pytest.raises(RunError, match="has not ended"):
            clients["a"].model()
        with Coordinator(agreement, folder=tmp_path / "server") as coordinator:
            drive(coordinator, clients, until)
        for own in clients.values():
            own.close()
    assert torch.equal(weights(clients["b"]), weights(steady["b"]))


@pytest.mark.parametrize("is_repeatable", [True, False])
def test_a_folder_restored_from_a_backup_sends_no_second_upload_under_one_mask(is_repeatable, tmp_path):
    agreement = Agreement.draft(BothWays(), MEMBERS, rounds=4, epsilon=3, assets=12)
    coordinator, folder = Coordinator(agreement), tmp_path / "a"
    clients = {name: client(agreement, name, folder=tmp_path / name) for name in MEMBERS}
    drive(coordinator, clients, until=2)
    shutil.copytree(folder, tmp_path / "backup")
    request = coordinator.requests()["a"]
    upload = clients["a"].handle(request)
    clients["a"].close()
    shutil.rmtree(folder)
    (tmp_path / "backup").rename(folder)
    with client(agreement, folder=folder) as restored:
        if not is_repeatable:
            contribute = restored._learner.contribute
            restored._learner.contribute = lambda: contribute() / 2
        assert (restored.handle(request) == upload) == is_repeatable
        assert ("restored from a backup" in str(restored.error)) != is_repeatable
    assert not list(tmp_path.glob("*.sqlite"))  # The witness is not among what a site backs up.


def test_a_restart_needs_the_ledger_and_the_items_that_the_run_began_with(tmp_path):
    agreement = Agreement.draft(BothWays(), MEMBERS, rounds=5, epsilon=3, assets=12)
    paid, empty = (securefed.Ledger(tmp_path / name, securefed.Policy(cap=8)) for name in ("paid", "empty"))
    with client(agreement, folder=tmp_path / "a", ledger=paid) as first:
        clients = {"a": first, "b": client(agreement, "b"), "c": client(agreement, "c")}
        drive(Coordinator(agreement), clients, until=3)
    for given, cause in (
        ({}, "pass that ledger again"),
        ({"ledger": empty}, "lacks this run's earlier charges"),
        ({"ledger": paid, "data": ragged("a")[:2]}, "began with 4 assets"),
    ):
        with pytest.raises(InputError, match=cause):
            client(agreement, folder=tmp_path / "a", **given)
    assert client(agreement, folder=tmp_path / "a", ledger=paid).round == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_host_that_has_gradients_off_still_trains(mode):
    agreement = Agreement.draft(BothWays(), MEMBERS, rounds=2)
    clients = {name: client(agreement, name) for name in MEMBERS}
    with mode():
        drive(Coordinator(agreement), clients)
    assert clients["a"].done


def test_other_starting_weights_are_refused_by_name():
    ours, theirs = (Agreement.draft(BothWays(), MEMBERS) for _ in range(2))
    assert ours.fingerprint != theirs.fingerprint
    with pytest.raises(RunError, match="starting_weights"):
        drive(Coordinator(theirs), {"a": client(ours)})


def test_a_ledger_is_charged_and_refuses_what_its_policy_forbids(tmp_path):
    ledger = securefed.Ledger(tmp_path / "ledger", securefed.Policy(cap=4))
    with pytest.raises(InputError, match="no differential privacy"):
        client(Agreement.draft(BothWays(), MEMBERS), ledger=ledger, allow=[])
    agreement = Agreement.draft(BothWays(), MEMBERS, rounds=2, epsilon=3, assets=12)
    clients = {name: client(agreement, name, ledger=ledger if name == "a" else None) for name in MEMBERS}
    drive(Coordinator(agreement), clients)
    assert len(ledger.entries()) == 2
    with pytest.raises(InputError, match="above its cap"):
        client(agreement, ledger=ledger)


@pytest.mark.parametrize(
    ("drafted", "given", "cause"),
    [
        ({}, {"module": nn.Linear(2, 1)}, "not the agreement's"),
        ({}, {"data": [np.ones((2, 2))]}, "item 0 .* not a pair"),
        ({}, {"data": [(np.ones((2, 2)), 1.0), (np.ones((2, 2)), np.nan)]}, "item 1 .* NaN"),
        ({}, {"data": [(np.ones((2, 2)), 1.0), (np.ones((2, 7)), 1.0)]}, "fails on this data"),
        ({}, {"data": [(np.ones((2, 2)), np.ones(1))] * 2}, r"targets of \(2, 1\).*target size"),
        ({}, {"data": torch.utils.data.DataLoader([1])}, "not a DataLoader"),
        ({}, {"ledger": "ledger.sqlite"}, "must be a securefed.Ledger"),
        ({}, {"device": "cuda:99"}, "cuda:99"),
        ({"personal": ["tail"]}, {}, "'tail'"),
        ({"aggregation": "plain"}, {}, 'allow=.*"plain"'),
        ({"epsilon": 3}, {}, "assets is missing"),
        ({"epsilon": 3, "assets": 2}, {}, "more than privacy.assets"),
        ({"epsilon": 3, "assets": 9, "noise_seed": 1}, {}, "simulations only"),
        ({"model": "lstm"}, {}, "no option 'model'"),
    ],
)
def test_what_cannot_work_is_refused_before_joining(drafted, given, cause):
    with pytest.raises(InputError, match=cause):
        client(Agreement.draft(BothWays(), MEMBERS, **drafted), **given)


def test_a_layer_that_mixes_assets_is_refused_by_name_under_privacy():
    module = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    agreement = Agreement.draft(module, MEMBERS, epsilon=3, assets=9)
    with pytest.raises(InputError, match="BatchNorm1d"):
        client(agreement, module=module, data=[(np.ones(2), np.ones(1))])


def test_a_coordinator_needs_no_torch(tmp_path):
    (tmp_path / "agreement").write_bytes(Agreement.draft(BothWays(), MEMBERS, epsilon=3, assets=9).to_bytes())
    code = (
        "import sys, securefed; agreement = securefed.Agreement.from_bytes(open('agreement', 'rb').read());"
        "assert len(securefed.Coordinator(agreement).requests()) == 3; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def test_the_custom_model_example_is_short_and_learns(capsys):
    path = EXAMPLES / "custom_model.py"
    assert len(path.read_text().splitlines()) < 30
    runpy.run_path(str(path))
    error = re.fullmatch(r"squared error (\S+) on simulated data, at epsilon 3.00\n", capsys.readouterr().out)
    assert float(error[1]) < 0.04  # the best constant has 0.088


def test_the_queue_example_runs():
    output = subprocess.check_output([sys.executable, EXAMPLES / "over_queues.py"], text=True, timeout=300)
    assert output.count("round 20 of 20") == 3
    assert "done after 21 secure sums" in output
