"""Optimisers, penalties, FedProx and FedAdam against torch's own arithmetic, under each kind of privacy."""

import copy

import numpy as np
import pytest
import torch
from small_fleets import same_tensors, sum_to_the_end
from torch import nn

from securefed.dp.generator import OwnGenerator
from securefed.learning.budget import Budget
from securefed.learning.examples import Sequences
from securefed.learning.network import Objective
from securefed.learning.optimiser import optimiser_of
from securefed.learning.randomness import Randomness
from securefed.learning.settings import Privacy, TrainingSettings
from securefed.learning.strategies import network_learner

with OwnGenerator(0):
    MODULE = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    FLEETS = [(torch.randn(4, 2, 2), level + torch.randn(4, 2, 1)) for level in (-1, 2)]
RATE, ROUNDS = 0.05, 3
# The clip is so high that nothing reaches it, and `assets` is the true total.
EXACT = {"epsilon": 3, "zero_noise": True, "noise_seed": 1, "assets": 8, "clip": 20}
TWO_STEPS = {"none": None, "client": EXACT | {"unit": "client"}, "local": EXACT | {"local_steps": 2}}
PRIVACY = TWO_STEPS | {"shared": EXACT}


class NoNoise:
    """It leaves out the rounding to a grid as well."""

    def add(self, values, clip, noise_multiplier):
        return values


def torch_optimiser(name, weights, decay=0.0):
    if name in ("adam", "adamw"):
        kind = torch.optim.Adam if name == "adam" else torch.optim.AdamW
        return kind(weights, lr=RATE, betas=(0.8, 0.999), weight_decay=decay)
    kind = torch.optim.SGD if name == "sgd" else torch.optim.RMSprop
    return kind(weights, lr=RATE, momentum=0.8, weight_decay=decay)


def losses(outputs, targets):
    return (outputs - targets).square().mean((1, 2))


def learners(privacy, penalties=(None, None), personal=(), **settings):
    common = {"rounds": ROUNDS, "learning_rate": RATE, "momentum": 0.8, "local_epochs": 2}
    budget = PRIVACY[privacy] and Budget(Privacy(**PRIVACY[privacy]), 3, senders=2)
    made = []
    for (inputs, targets), penalty in zip(FLEETS, penalties, strict=True):
        examples = Sequences(list("abcd"), list(inputs), list(targets))
        objective = Objective("c", copy.deepcopy(MODULE), losses, examples, personal, True, penalty=penalty)
        made.append(
            network_learner(
                objective, TrainingSettings(**common | settings), budget, Randomness.of(budget, "", NoNoise())
            )
        )
    return made


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters())


def by_hand(optimiser="adamw", extra=lambda module: 0, mu=0.0, server_rate=0.0, pooled=False):
    """The papers' algorithms with torch's optimisers: two local steps a round, or one on all data."""
    fleets = [tuple(map(torch.cat, zip(*FLEETS, strict=True)))] if pooled else FLEETS
    modules = [copy.deepcopy(MODULE) for _ in fleets]
    optimisers = [torch_optimiser(optimiser, module.parameters()) for module in modules]
    shared, first, second = flat(MODULE).detach(), 0, 1e-6
    for _ in range(ROUNDS):
        for module, own, (inputs, targets) in zip(modules, optimisers, fleets, strict=True):
            nn.utils.vector_to_parameters(shared.clone(), module.parameters())
            for _ in range(1 if pooled else 2):
                own.zero_grad()
                pull = mu / 2 * (flat(module) - shared).square().sum()
                (losses(module(inputs), targets).mean() + extra(module) + pull).backward()
                own.step()
        move = torch.stack([flat(module).detach() for module in modules]).mean(0) - shared
        first, second = 0.9 * first + 0.1 * move, 0.99 * second + 0.01 * move**2
        shared = shared + (server_rate * first / (second.sqrt() + 1e-3) if server_rate else move)
    return shared


def assert_trains_to(made, expected):
    first, second = sum_to_the_end(made)
    assert same_tensors(first.export(), second.export())
    torch.testing.assert_close(first.kept, expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "rmsprop"])
def test_each_optimiser_takes_torchs_steps(name):
    ours, theirs = torch.linspace(-1, 1, 5), torch.linspace(-1, 1, 5).requires_grad_()
    optimiser = optimiser_of(TrainingSettings(optimiser=name, momentum=0.8, weight_decay=0.1), ours)
    reference = torch_optimiser(name, [theirs], decay=0.1)
    for step in range(20):
        theirs.grad = torch.sin(torch.arange(5.0) + step)
        optimiser.step(ours, theirs.grad, RATE)
        reference.step()
        torch.testing.assert_close(ours, theirs.detach())


@pytest.mark.parametrize("privacy", PRIVACY)
@pytest.mark.parametrize("optimiser", ["adamw", "sgd", "rmsprop"])
def test_penalties_are_terms_of_the_mean_loss(optimiser, privacy):
    def own(module):
        return 0.2 * module[0].weight.sum() ** 2

    def extra(module):
        return own(module) + 0.03 * flat(module).abs().sum() + 0.1 * flat(module).square().sum()

    made = learners(privacy, (own, own), optimiser=optimiser, l1_penalty=0.03, l2_penalty=0.1)
    assert_trains_to(made, by_hand(optimiser, extra, pooled=privacy == "shared"))


@pytest.mark.parametrize("privacy", TWO_STEPS)
def test_fedprox_follows_its_paper(privacy):
    expected = by_hand("sgd", mu=2.0)
    assert (expected - by_hand("sgd")).abs().max() > 1e-3
    assert_trains_to(learners(privacy, optimiser="sgd", proximal=2.0), expected)


@pytest.mark.parametrize("privacy", TWO_STEPS)
def test_fedadam_follows_its_paper(privacy):
    assert_trains_to(learners(privacy, optimiser="sgd", server_rate=0.1), by_hand("sgd", server_rate=0.1))


def test_fedprox_does_not_pull_personal_layers():
    def after_a_round(mu):
        made = learners("none", personal=["2"], optimiser="sgd", proximal=mu, rounds=1)
        return sum_to_the_end(made)[0].export()

    pulled, free = after_a_round(5.0), after_a_round(0.0)
    assert np.array_equal(pulled["2.weight"], free["2.weight"])
    assert not np.allclose(pulled["0.weight"], free["0.weight"])


def test_clients_with_different_penalties_share_their_mean():
    def square(scale):
        return lambda module: scale * flat(module).square().sum()

    made = learners("shared", (square(0.1), square(0.3)), optimiser="sgd")
    assert_trains_to(made, by_hand("sgd", square(0.2), pooled=True))


@pytest.mark.parametrize("privacy", PRIVACY)
def test_a_learner_that_restarts_after_every_round_ends_with_the_same_model(privacy):
    settings = {"optimiser": "rmsprop", "l2_penalty": 0.1, "personal": ["2"]}
    if privacy != "shared":
        settings |= {"proximal": 0.5, "server_rate": 0.1}

    def rebuilt(running):
        fresh = learners(privacy, **settings)
        for new, old in zip(fresh, running, strict=True):
            new.restore(old.save())
        return fresh

    steady = sum_to_the_end(learners(privacy, **settings))
    restarted = sum_to_the_end(learners(privacy, **settings), rebuilt)
    assert same_tensors(steady[1].export(), restarted[1].export())
    assert np.array_equal(steady[0].export()["0.weight"], steady[1].export()["0.weight"])
    assert not np.allclose(steady[0].export()["2.bias"], steady[1].export()["2.bias"])
