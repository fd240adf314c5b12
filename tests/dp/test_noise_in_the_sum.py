"""The noise that is left in a sum after the real protocol, when clients drop out and colluders add none."""

import math

import numpy as np
import pytest
from scipy import stats
from small_fleets import make_federation

from securefed.dp import accounting
from securefed.dp.events import Gaussian
from securefed.dp.noise import ALLOWANCE, Noise
from securefed.experiments.run import prepare, run
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.learner import Query, Segment
from securefed.transport.inprocess import run_alone, simulate

LENGTH, CLIP, MULTIPLIER = 100_000, 0.3, 5.0
ACCOUNTED = CLIP * MULTIPLIER * (1 + ALLOWANCE)


class Zeros:
    def __init__(self, distributed, rounds=2):
        self.totals, self._rounds = [], rounds
        self._query = Query("zeros", (Segment(LENGTH, 10.0),), Gaussian(MULTIPLIER), CLIP, distributed)

    def describe(self):
        return self._query if len(self.totals) < self._rounds else None

    def contribute(self):
        return np.zeros(LENGTH)

    def absorb(self, total):
        self.totals.append(total.copy())

    def save(self):
        return b""


class Known(Noise):
    """A colluder's noise protects nobody, since the coordinator can take it out again."""

    def integers(self, length, deviation_in_steps):
        return np.zeros(length, np.int64)


@pytest.mark.parametrize(
    ("rules", "clients", "dropped", "distributed", "variance"),
    [
        (Aggregation(), 4, 0, True, 1),
        (Aggregation(colluders=0), 2, 0, True, 1),
        (Aggregation(scheme="ckks", colluders=2), 4, 0, True, 1),
        (Aggregation(dropouts=2), 7, 2, True, 1),
        (Aggregation(dropouts=2), 7, 0, True, 6 / 4),
        (Aggregation(dropouts=1, colluders=2), 5, 1, True, 1),
        (Aggregation(dropouts=1), 4, 1, False, 2),
        (Aggregation(scheme="plain"), 4, 0, True, 3),
    ],
)
def test_honest_survivors_alone_bring_the_accounted_noise(rules, clients, dropped, distributed, variance):
    learners = {str(place): Zeros(distributed) for place in range(clients)}
    simulate(
        rules,
        learners,
        plan=b"{}",
        noise=lambda name: Known() if int(name) < rules.colluders else Noise(int(name)),
        away=lambda name, _, stage: stage == "upload" and int(name) >= clients - dropped,
    )
    first, second = totals = np.array(learners["0"].totals) / (ACCOUNTED * math.sqrt(variance))
    assert totals.std() == pytest.approx(1, rel=0.01)
    assert stats.kstest(totals.ravel(), "norm").pvalue > 1e-4
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.015


def test_each_cohort_brings_the_accounted_noise():
    learners = {str(place): Zeros(True) for place in range(7)}
    simulate(Aggregation(cohorts=2), learners, plan=b"{}", noise=lambda name: Noise(int(name)))
    variances = sorted(np.var(learners["0"].totals, axis=1) / ACCOUNTED**2)
    assert variances == pytest.approx([4 / 3, 3 / 2], rel=0.02)


def test_a_client_alone_adds_all_of_the_noise():
    learner = Zeros(True)
    run_alone(learner, noise=Noise(0))
    assert np.std(learner.totals) == pytest.approx(ACCOUNTED, rel=0.01)


def watch(learner, sent, totals):
    contribute, absorb = learner.contribute, learner.absorb

    def watched_contribute():
        sent.append(contribute().copy())
        return sent[-1].copy()

    def watched_absorb(total):
        totals.append((learner.describe(), total.copy()))
        absorb(total)

    learner.contribute, learner.absorb = watched_contribute, watched_absorb


@pytest.mark.parametrize(
    "options",
    [
        {"model": "trend", "strategy": "fedper", "hidden": 256},
        {"model": "lstm", "unit": "client", "hidden": 32},
        {"model": "gbdt", "depth": 3, "bins": 64, "feature_share": 1.0},
    ],
    ids=lambda options: options["model"],
)
def test_the_noise_measured_in_a_real_run_gives_its_epsilon(options):
    """Of five clients one stays away and one colludes. Nothing is seeded, as in a deployment."""
    federation = make_federation(sizes=[3] * 5, tests=0)
    experiment = prepare(federation, epsilon=2, dropouts=1, rounds=8, **options)
    plan, learners = experiment.plan, experiment.learners()
    colluder, *_, absent = learners
    sent, totals = {name: [] for name in learners}, {name: [] for name in learners}
    for name, learner in learners.items():
        watch(learner, sent[name], totals[name])
    simulate(
        plan.aggregation,
        learners,
        plan=plan.public_bytes(),
        noise=lambda name: Known() if name == colluder else Noise(),
        away=lambda name, _, stage: name == absent and stage == "upload",
    )
    true_sums = map(sum, zip(*(own for name, own in sent.items() if name != absent), strict=True))
    measured = [
        Gaussian(float((total - true).std()) / query.clip / (1 + ALLOWANCE))
        for (query, total), true in zip(totals[colluder], true_sums, strict=True)
    ]
    assert accounting.epsilon(measured, plan.privacy.delta) == pytest.approx(2, rel=0.04)


def test_an_empty_poisson_batch_is_noised_and_charged():
    """At this rate nearly every batch of a one-asset client is empty."""
    result = run(make_federation(sizes=(1, 1, 1), tests=1), epsilon=3, rounds=20, sampling_rate=0.05)
    [charge] = result.privacy["charges"]
    assert (charge["steps"], charge["sampling_rate"]) == (20, 0.05)
    assert 2.99 < result.privacy["epsilon"] <= 3
    assert np.isfinite(result.metrics["mean"]["rmse"])


@pytest.mark.parametrize(
    ("options", "gap"),
    [
        ({"colluders": 0}, "not against another client"),
        ({"unit": "client", "strategy": "fedper"}, "own model"),
    ],
)
def test_a_result_says_what_the_noise_leaves_open(options, gap):
    federation = make_federation(sizes=(1, 1, 1), tests=0)
    assert gap in run(federation, epsilon=3, rounds=1, **options).protection
    assert gap not in run(federation, epsilon=3, rounds=1, strategy="fedper").protection
