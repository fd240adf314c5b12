"""What a user's module keeps beside its trainable weights reaches no private model, and stops no run."""

from functools import partial

import pytest
import torch
from embedded import MEMBERS, client, drive, items
from own_networks import Cnn
from small_fleets import make_federation, same_tensors
from torch import nn

import securefed
from securefed import Agreement, Coordinator, InputError
from securefed.experiments.run import prepare

pytestmark = pytest.mark.filterwarnings("ignore:.*too few for epsilon")
FLEETS = make_federation(sizes=(5, 6, 4), tests=1)
CLIENT_PRIVATE = {"epsilon": 3, "unit": "client"}


class Remembering(nn.Linear):
    """Keeps the mean of its inputs, on those calls that `when` picks."""

    def __init__(self, features, when, kind=nn.Buffer):
        super().__init__(features, 1)
        self.when, self.level, self.start = when, kind(torch.zeros(())), self.weight.detach().clone()

    def forward(self, rows):
        if self.training and self.when(self, rows):
            self.level.copy_(rows.mean())
        return super().forward(rows).squeeze(-1)


KINDS = pytest.mark.parametrize("kind", [nn.Buffer, partial(nn.Parameter, requires_grad=False)])


@KINDS
def test_a_statistic_that_only_real_data_changes_is_refused(kind):
    factory = partial(Remembering, when=lambda _, rows: rows.shape[1] > 32, kind=kind)
    with pytest.raises(InputError, match=r"keeps statistics in 'network\.level'"):
        prepare(FLEETS, model=factory, **CLIENT_PRIVATE).learners()


@KINDS
@pytest.mark.parametrize("features", ["trend", "thesis"])
def test_a_statistic_that_changes_after_the_trial_stays_out_of_the_model(kind, features):
    taken = []

    def has_moved(module, rows):
        taken.append(rows.shape[1] > 32 and not torch.equal(module.weight, module.start))
        return taken[-1]

    factory = partial(Remembering, when=has_moved, kind=kind)
    result = securefed.run(FLEETS, model=factory, rounds=2, features=features, **CLIENT_PRIVATE)
    assert any(taken)
    assert [own.learnt["network.level"] for own in result.predictors.values()] == [0, 0, 0]


def test_spectral_normalisation_does_not_remember_a_clients_own_steps():
    def factory(features):
        network = Cnn(features)
        layer = network.body[0]
        nn.init.orthogonal_(layer.weight)  # The power iteration forgets slowly here.
        nn.utils.parametrizations.spectral_norm(layer)
        return network

    options = {"window": 4, "rounds": 2, "local_epochs": 3, "clip": 0.001, **CLIENT_PRIVATE}
    first, second, _ = securefed.run(FLEETS, model=factory, **options).predictors.values()
    assert same_tensors(first.learnt, second.learnt)


class Positions(nn.Linear):
    """Grows its table when a longer history comes, and keeps a view of it."""

    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("table", torch.zeros(2, 4), persistent=False)

    def forward(self, rows):
        if len(self.table) < rows.shape[1]:
            self.table = torch.arange(4.0 * rows.shape[1]).view(4, -1).sin().T
        return super().forward(rows + self.table[: rows.shape[1]])


@pytest.mark.parametrize("options", [{}, CLIENT_PRIVATE], ids=["exact", "private"])
def test_a_buffer_that_the_data_reshapes_is_saved_and_restored(options, tmp_path):
    agreement = Agreement.draft(Positions(), MEMBERS, rounds=3, **options)
    coordinator, clients = Coordinator(agreement), {own: client(agreement, Positions(), own) for own in "bc"}
    for until in (2, None):
        with client(agreement, Positions(), data=items(), folder=tmp_path / "a") as clients["a"]:
            drive(coordinator, clients, until)
            model = clients["a"].model() if clients["a"].done else None
    assert torch.equal(model.weight, clients["b"].model().weight)
    assert torch.equal(model.table, clients["b"].model().table)


def test_clients_agree_on_a_buffer_that_first_changes_in_the_last_round():
    factory = partial(Remembering, when=lambda module, _: not torch.equal(module.weight, module.start))
    first, second, _ = securefed.run(FLEETS, model=factory, rounds=2).predictors.values()
    assert same_tensors(first.learnt, second.learnt)
