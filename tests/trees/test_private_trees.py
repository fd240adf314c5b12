"""The neighbour test for private trees and for the thesis's charged sensor selection."""

from dataclasses import replace

import numpy as np
import pytest
from deployments import Deployment
from small_fleets import make_asset, make_federation, same_tensors

import securefed
from securefed.experiments.run import prepare
from securefed.learning import clipping

TREES = {"model": "gbdt", "rounds": 3, "depth": 3, "feature_share": 1.0}
CASES = {
    "trees": TREES,
    "trees under local trust": TREES | {"trust": "local"},
    "trees on thesis features": TREES | {"features": "thesis"},
    "mlp on thesis features": {"model": "mlp", "features": "thesis", "rounds": 2, "hidden": 2},
}
ODD = make_asset("odd", np.random.default_rng(7))
LONG = np.arange(5000.0)
NEIGHBOURS = {
    "ordinary": ODD,
    "huge": replace(ODD, sensors=ODD.sensors * 1e150 * ODD.age[:, None], rul=ODD.rul * 1e150),
    "long": replace(
        ODD,
        stamps=LONG,
        age=LONG,
        sensors=np.outer(LONG, [1, -1, 1]),
        regime=0 * LONG.astype(int),
        rul=0 * LONG,
    ),
    "constant": replace(ODD, sensors=np.ones_like(ODD.sensors)),
    "nan": replace(ODD, sensors=np.full_like(ODD.sensors, np.nan)),
    "unlabelled": replace(ODD, rul=np.full_like(ODD.rul, np.nan)),
    "running": replace(ODD, failed=False),
    "one row": ODD.until(1),
}


def moves(extra, **options):
    """How far these extra assets move each of one client's vectors, in clips, given the same totals."""
    federation = make_federation(tests=1)  # Without test assets, an extra one might be held out.
    fleet = federation.fleets["plant-0"]
    larger = replace(fleet, train=[*fleet.train[:3], *extra, *fleet.train[3:]])
    learners, neighbours = (
        prepare(own, epsilon=3, zero_noise=True, noise_seed=1, **options).learners()
        for own in (federation, replace(federation, fleets=federation.fleets | {"plant-0": larger}))
    )
    neighbour, found = neighbours["plant-0"], {}
    while query := learners["plant-0"].describe():
        assert neighbour.describe() == query
        assert query.charge is not None
        vectors, moved = [learner.contribute() for learner in learners.values()], neighbour.contribute()
        assert moved.shape == (query.length,)
        assert np.abs(moved).max() <= query.segments[0].bound
        found.setdefault(query.label, []).append(np.linalg.norm(moved - vectors[0]) / query.clip)
        for learner in (*learners.values(), neighbour):
            learner.absorb(sum(vectors))
    assert neighbour.describe() is None
    return {label: np.max(own) for label, own in found.items()}


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
@pytest.mark.parametrize("case", CASES)
def test_one_asset_moves_each_vector_by_at_most_its_clip(case, neighbour):
    assert all(move <= 1 + 1e-4 for move in moves([NEIGHBOURS[neighbour]], **CASES[case]).values())


def test_without_clipping_every_kind_of_vector_moves_further(monkeypatch):
    monkeypatch.setattr(clipping, "clip_factors", lambda norms, clip: np.ones_like(norms))
    found = moves([NEIGHBOURS["long"]], **CASES["trees on thesis features"])
    assert found.keys() == {"trends", "bins", "histogram"}
    assert min(found.values()) > 1.1


def test_assets_are_clipped_alike_in_blocks_of_any_size(monkeypatch):
    whole = moves([ODD], **TREES)
    monkeypatch.setattr(clipping, "VALUES_A_BLOCK", 1)
    assert moves([ODD], **TREES) == pytest.approx(whole)


def test_a_whole_client_is_within_the_clip_when_it_is_the_unit():
    options = CASES["trees on thesis features"] | {"epsilon": 3, "unit": "client", "clip": 0.01}
    learner = prepare(make_federation(), **options).learners()["plant-1"]
    while query := learner.describe():
        vector = learner.contribute()
        assert 0 < np.linalg.norm(vector) <= query.clip * (1 + 1e-9)
        learner.absorb(vector)


@pytest.mark.parametrize(
    ("case", "options", "sums"),
    [
        ("trees", {}, 10),
        ("trees", {"aggregation": "ckks"}, 10),
        ("trees", {"strategy": "central"}, 10),
        ("trees", {"dropouts": 1, "colluders": 0}, 10),
        ("trees on thesis features", {}, 11),
        ("mlp on thesis features", {}, 3),
    ],
)
def test_every_sum_is_charged_and_together_they_spend_epsilon(case, options, sums):
    privacy = securefed.run(make_federation(), epsilon=3, **CASES[case], **options).privacy
    assert sum(charge["steps"] for charge in privacy["charges"]) == sums
    assert 2.99 < privacy["epsilon"] <= 3


@pytest.mark.parametrize("features", ["trend", "thesis"])
def test_cohorts_stay_within_epsilon(features):
    federation = make_federation((4,) * 6, tests=0)
    assert (
        2.5
        < securefed.run(federation, epsilon=3, cohorts=2, features=features, **TREES).privacy["epsilon"]
        <= 3
    )


def test_deployed_sites_resume_private_trees_within_their_cap(tmp_path, monkeypatch):
    monkeypatch.setattr("securefed.reports.run.run_report", lambda *_: "")
    deployment = Deployment(tmp_path, cap=3.0, epsilon=3, **CASES["trees on thesis features"])
    assert not deployment.run_here(exchanges=9)
    assert len(deployment.run_here(exchanges=20)) == 3
    first, *others = map(deployment.model, deployment.names)
    assert "trees.roots" in first
    assert all(same_tensors(first, other) for other in others)


def test_private_trees_learn_from_a_large_fleet():
    result = securefed.run(make_federation((100,) * 3, tests=10), model="gbdt", epsilon=8, noise_seed=0)
    truth = result.predictions["truth"].clip(upper=30)
    assert result.metrics["mean"]["rmse_capped"] < 0.5 * truth.std()
