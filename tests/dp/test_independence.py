"""At weights where the last bit of float32 decides a gradient, one asset still moves a sum by one clip."""

import numpy as np
import pytest
import torch
from embedded import MEMBERS, client
from small_fleets import make_asset, make_federation
from torch import nn

from securefed import Agreement
from securefed.experiments.run import prepare
from securefed.rul.models import model_of
from securefed.rul.task import FleetTask

CLIP = 0.01
FLOAT64 = 1e-9


def assert_one_clip_apart(whole, *neighbours):
    moves = [np.linalg.norm(whole - other) / CLIP for other in neighbours]
    assert 0.99 < max(moves) <= 1 + FLOAT64, moves


@pytest.mark.parametrize("model", ["lstm", "convgru"])
def test_a_chaotic_built_in_network(model):
    """A coordinator that forges sums can steer the weights anywhere."""
    plan = prepare(make_federation(), model=model, epsilon=3, assets=200, clip=CLIP, hidden=24).plan
    random = np.random.default_rng(0)
    fleet = [make_asset(f"a{number}", random) for number in range(130)]
    longest = max(fleet, key=len)

    def contribution(assets):
        learner = FleetTask(plan, "site", assets, model_of(plan)).learner
        torch.manual_seed(0)
        with torch.no_grad():
            learner.objective.module.memory.weight_hh_l0.normal_(std=3)
            learner.weights.copy_(nn.utils.parameters_to_vector(learner.parameters))
        return learner.contribute()

    neighbours = fleet[1:], fleet[:-1], [asset for asset in fleet if asset is not longest]
    assert_one_clip_apart(*map(contribution, (fleet, *neighbours)))


class Chaotic(nn.Module):
    """Folds a number forty times over, so that its last bit decides the gradient's sign."""

    def __init__(self, tamper=lambda module, values, rows: values):
        super().__init__()
        self.first, self.tamper = nn.Linear(37, 5), tamper
        self.table = nn.Embedding(3, 5, padding_idx=1)

    def forward(self, rows):
        values = self.tamper(self, self.first(rows).sigmoid(), rows)
        for _ in range(40):
            values = 3.9 * values * (1 - values)
        return values.mean(-1)


def looks_up(module, values, rows):
    """An index beyond the table is an error for that asset."""
    return values * module.table(rows[..., 0].abs().div(4).long()).sigmoid()


TAMPERINGS = {
    "as it is": lambda module, values, rows: values,
    "an embedding": looks_up,
    "a series that torch chooses by the batch": lambda module, values, rows: (
        values
        * torch.linalg.matrix_exp(rows[..., :9].unflatten(-1, (3, 3))).mean((-1, -2)).sigmoid()[..., None]
    ),
}


def learner_of(module, data):
    agreement = Agreement.draft(module, MEMBERS, epsilon=3, assets=400, clip=CLIP)
    return client(agreement, module, data=data)._learner


def fleet_of(count):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(3, 37, generator=generator), torch.rand(3, generator=generator)) for _ in range(count)
    ]


@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize("name", TAMPERINGS)
def test_a_users_chaotic_module(name, count):
    torch.manual_seed(0)
    module, fleet = Chaotic(TAMPERINGS[name]), fleet_of(count)
    assert_one_clip_apart(*(learner_of(module, own).contribute() for own in (fleet, fleet[1:], fleet[:-1])))


@pytest.mark.parametrize("value", [14.0, 1e6, torch.nan])
def test_an_asset_that_fails_in_mid_run_changes_nothing_for_the_others(value):
    torch.manual_seed(0)
    module, fleet = Chaotic(looks_up), fleet_of(30)
    whole, without = learner_of(module, fleet), learner_of(module, fleet[1:])
    expected = without.contribute()
    fleet[0][0][:, 0] = value  # after joining, as if the weights had led it there
    assert np.linalg.norm(whole.contribute() - expected) <= FLOAT64 * CLIP
    assert expected.any()


def test_the_padding_row_of_an_embedding_gets_no_gradient():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(9, 4, padding_idx=0), nn.Flatten(), nn.Linear(24, 1))
    fleet = [(torch.randint(9, (6,)) * (torch.arange(6) < 3), 5 + torch.rand(1)) for _ in range(60)]
    whole, without = (learner_of(module, own).contribute() for own in (fleet, fleet[1:]))
    assert not whole[:4].any()
    assert_one_clip_apart(whole, without)
