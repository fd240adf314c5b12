"""A private total is scaled down to its public norm, and an honest one is left alone."""

import math

import numpy as np
import pytest
import torch
from embedded import MEMBERS, client, drive, items
from small_fleets import make_federation
from summing import Summer, true_sum
from torch import nn

import securefed
from securefed.dp.events import Gaussian
from securefed.dp.generator import OwnGenerator
from securefed.dp.noise import Noise
from securefed.experiments.run import prepare
from securefed.learning.budget import Budget
from securefed.learning.private import SharedSteps
from securefed.learning.settings import Privacy
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.release import Release, plan_release
from securefed.transport.inprocess import simulate

ASSETS, CLIP, LENGTH = 10, 0.5, 2500


class Constant(Summer):
    def __init__(self, vector, query):
        super().__init__(0, rounds=1, query=query)
        self.sent[0] = vector

    def contribute(self):
        return self.sent[0]


def query_of(multiplier, unit="asset", senders=3, length=LENGTH):
    budget = Budget(Privacy(epsilon=3, assets=ASSETS, unit=unit), 3, senders, senders - 1)
    return budget.query("step", length, Gaussian(multiplier), CLIP)


def summed(query, vectors, scheme="mask"):
    learners = {f"c{index}": Constant(vector, query) for index, vector in enumerate(vectors)}
    simulate(Aggregation(scheme=scheme), learners)
    first, *others = (learner.totals[0] for learner in learners.values())
    assert all(np.array_equal(first, other) for other in others)
    return first, true_sum(learners, 0)


@pytest.mark.parametrize("scheme", ["mask", "ckks"])
@pytest.mark.parametrize(("unit", "units"), [("asset", 3 * ASSETS), ("client", 3)])
def test_a_huge_upload_is_scaled_down_to_the_norm_of_all_units(unit, units, scheme):
    query = query_of(0.0, unit)
    huge = np.resize([1.0, -0.5], LENGTH) * query.segments[0].bound
    total, _ = summed(query, [huge, np.zeros(LENGTH), np.zeros(LENGTH)], scheme)
    np.testing.assert_allclose(total, huge * units * CLIP / np.linalg.norm(huge), rtol=0.003)


@pytest.mark.parametrize(("unit", "units"), [("asset", ASSETS), ("client", 1)])
def test_the_longest_honest_total_is_left_alone(unit, units):
    """Each client has as many assets as the rough total, and all of them point the same way."""
    query = query_of(0.0, unit, senders=4)
    total, true = summed(query, [np.full(LENGTH, units * CLIP / math.sqrt(LENGTH))] * 4)
    step = 2.0 ** plan_release(query, 4, 3).layout.grids[0].exponent
    np.testing.assert_array_equal(total, 4 * np.rint(true / 4 / step) * step)


def test_noise_far_above_the_signal_is_left_alone():
    total, _ = summed(query_of(100.0), [np.zeros(LENGTH)] * 3)
    assert total.std() == pytest.approx(100 * CLIP * math.sqrt(3 / 2), rel=0.1)


def test_the_projection_does_not_depend_on_the_order_in_which_hardware_adds():
    release, random = plan_release(query_of(0.0), 3, 2), np.random.default_rng(0)
    for _ in range(20):
        vector, order = random.uniform(-10, 10, LENGTH), random.permutation(LENGTH)
        one, other = (release.total(release.quantise(own, Noise())[0]) for own in (vector, vector[order]))
        np.testing.assert_array_equal(one[order], other)


@pytest.fixture
def scaled(monkeypatch):
    """Whether each total was scaled down."""
    found, total = [], Release.total

    def watched(release, tally):
        found.append(not np.array_equal(own := total(release, tally), release.layout.decode(tally)))
        return own

    monkeypatch.setattr(Release, "total", watched)
    return found


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "trend", "l1_penalty": 1.0, "l2_penalty": 1.0},
        {"model": "trend", "unit": "client", "clip": 1e-3},
        {"model": "gbdt", "depth": 2},
    ],
)
def test_no_total_of_an_honest_run_is_scaled(options, scaled):
    experiment = prepare(make_federation(), epsilon=3, zero_noise=True, rounds=2, **options)
    simulate(experiment.plan.aggregation, experiment.learners())
    assert scaled
    assert not any(scaled)


def moved(own=None):
    """How far one private step of plain SGD moves a module, in learning rates times clips."""
    with OwnGenerator(0):
        module = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 1))
    options = {"epsilon": 1000, "assets": 360, "clip": 0.01, "optimiser": "sgd", "learning_rate": 1.0}
    agreement = securefed.Agreement.draft(module, MEMBERS, rounds=1, **options)
    clients = {name: client(agreement, module, name, data=items(2), **own or {}) for name in MEMBERS}
    model = drive(securefed.Coordinator(agreement), clients)["b"].model()
    before, after = (nn.utils.parameters_to_vector(each.parameters()) for each in (module, model))
    return torch.dist(before, after).item() / 0.01


def test_one_client_cannot_move_the_model_beyond_the_bound(monkeypatch):
    honest = SharedSteps.contribute

    def contribute(learner):
        is_poisoner = learner.objective.client == MEMBERS["a"].text
        return honest(learner) + 1e9 * is_poisoner

    monkeypatch.setattr(SharedSteps, "contribute", contribute)
    assert moved() == pytest.approx(3 + 4, rel=0.01)  # for three clients' assets, and for penalties


def test_a_clients_own_penalty_fits_into_the_bound(scaled):
    def penalty(module):
        return 1e6 * sum(weight.sum() for weight in module.parameters())

    assert moved({"penalty": penalty}) == pytest.approx(4, rel=0.02)
    assert not any(scaled)
