"""The audit lists the sums that buy reference values, replays them, and finds their faults."""

from dataclasses import replace

import numpy as np
from audited_fleets import run_into
from small_fleets import make_federation

import securefed
from securefed.audit import mechanism
from securefed.audit.fleets import FleetSimulator
from securefed.audit.sums import UNKNOWN
from securefed.experiments.run import prepare
from securefed.learning.medians import Medians

FEDERATION = make_federation((60, 60, 60), tests=0)
PRIVATE = {"rounds": 10, "epsilon": 3, "intervals": False}
LABELS = ["spread", "coarse", "typical"]


def test_every_check_and_the_attack_on_the_model_cover_a_run_that_buys_them(tmp_path):
    audit = securefed.audit(run_into(tmp_path, FEDERATION, **PRIVATE), data=FEDERATION, write=False)
    assert audit.summary["verdict"]["level"] == "passed"
    sums = audit.summary["sums"]
    assert [(own["label"], own["charged"]) for own in sums[:3]] == [(label, 1) for label in LABELS]
    assert UNKNOWN not in [own["reveals"] for own in sums]
    checks = {own["name"]: own["detail"] for own in audit.summary["checks"]}
    assert all(f"in the {label!r} sums" in checks["noise"] for label in LABELS)
    assert {own["name"]: own["status"] for own in audit.summary["measurements"]}["model"] == "measured"


def test_the_attacks_see_the_votes_and_the_levels_that_the_run_had():
    simulator = FleetSimulator(prepare(FEDERATION, **PRIVATE))
    queries, _, learner = simulator.opening
    ends = np.cumsum([query.length for query in queries])
    assert all(own.any() for own in np.split(simulator.opening_vector(simulator.assets[:2]), ends[:-1]))
    assert learner.export()["spread"].any()
    given = simulator.for_small_fleets().data.reference
    np.testing.assert_array_equal(np.array(given["heat"])[:, 0], learner.export()["typical"][:, 0])


def test_a_sampled_run_with_some_public_values_is_replayed_without_buying_the_others():
    data = FEDERATION.plan.data.model_copy(update={"reference": {"wear": (40, 20)}})
    federation = replace(FEDERATION, plan=FEDERATION.plan.model_copy(update={"data": data}))
    simulator = FleetSimulator(prepare(federation, sampling_rate=0.5, **PRIVATE))
    assert simulator.plan.training.features == "levels"
    assert [query.label for query in simulator.opening[0]] == ["gradient"]
    assert mechanism.measure_clipping(simulator, simulator.plan.privacy).check.status == "passed"


def test_votes_beyond_their_bound_are_found(monkeypatch):
    honest = Medians.contribute
    monkeypatch.setattr(Medians, "contribute", lambda learner: np.ceil(honest(learner)))
    simulator = FleetSimulator(prepare(FEDERATION, **PRIVATE))
    assert mechanism.measure_clipping(simulator, simulator.plan.privacy).check.status == "failed"
