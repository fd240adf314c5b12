"""At weights where the last bit of float32 decides a gradient, one asset still moves a sum by one clip."""

import numpy as np
import pytest
import torch
from embedded import MEMBERS, client
from small_fleets import make_asset, make_federation
from torch import nn

from securefed import Agreement
from securefed.dp import gradients
from securefed.dp.gradients import ClippedGradients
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
        learner = FleetTask(plan, "site", assets, model_of(plan)).stages.fitting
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


class Steered(nn.Module):
    """Calm at the start, so that it is given slots. With `chaos` at 1, last bits decide its values."""

    def __init__(self, finish):
        super().__init__()
        self.first, self.chaos, self.finish = nn.Linear(37, 5), 0, finish

    def forward(self, rows):
        values = self.first(rows).sigmoid()
        for _ in range(40):
            values = values + self.chaos * (3.9 * values * (1 - values) - values)
        return self.finish(values, rows).mean(-1)


def fails_now_and_then(values, rows):
    return values * torch.ones(1).index_select(0, (values[0, -1, -1:] > 0.7).long())


def scripted_series(values, rows):
    return values * torch.linalg.matrix_exp(rows[..., :9].reshape(-1, 3, 3)).mean().sigmoid()


def steered(finish, count):
    torch.manual_seed(0)
    module = Steered(finish)
    inputs, targets = map(torch.stack, zip(*fleet_of(count), strict=True))
    clipped = ClippedGradients(module, lambda outputs, own: (outputs - own).square().mean(1), separable=False)
    return module, clipped, inputs, targets


def test_an_error_that_depends_on_the_slot_changes_nothing_for_the_others(monkeypatch):
    monkeypatch.setattr(gradients, "MOST_SLOTS", 8)
    module, clipped, inputs, targets = steered(fails_now_and_then, 48)
    with torch.no_grad():
        weight = module.first.weight.clone()
        module.first.weight.zero_()
        clipped.check(inputs, targets)
        module.first.weight.copy_(weight)
    module.chaos = 1
    assert clipped.slots(inputs, targets) == 8

    def total(assets):
        return clipped.sum(inputs[assets], targets[assets], CLIP, ids=np.array(assets, np.uint64))[0]

    each = [total([asset]) for asset in range(48)]
    assert any(part.any() for part in each)
    for first in range(0, 48, 2):
        assert (total([first, first + 1]) - each[first] - each[first + 1]).norm() <= FLOAT64 * CLIP


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_gets_no_slots_and_its_first_pass_is_like_the_later_ones():
    _, clipped, inputs, targets = steered(torch.jit._script.script(scripted_series), 1)
    assert clipped.slots(inputs, targets) == 1

    def gated(values, rows):
        return torch.sigmoid(values * 1.3) * torch.tanh(values) / (values * values + 1)

    _, clipped, inputs, targets = steered(torch.jit._script.script(gated), 1)
    clipped.slots = lambda *_: 1
    first, *later = (clipped.sum(inputs, targets, CLIP)[0] for _ in range(4))
    assert all(torch.equal(first, other) for other in later)


def test_a_compiled_module_runs_uncompiled():
    graphs = []
    module = torch.compile(
        Chaotic(lambda module, values, rows: values.sinh() / 2),
        backend=lambda graph, _: graphs.append(graph) or graph.forward,
    )
    clipped = ClippedGradients(module, lambda outputs, _: outputs.mean(1), separable=False)
    clipped.slots = lambda *_: 1
    assert clipped.sum(torch.ones(1, 3, 37), torch.ones(1), CLIP)[0].any()
    assert not graphs
