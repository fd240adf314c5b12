"""The audit lists the sums that calibrate a model, replays them, and finds their faults."""

import numpy as np
import pytest
from audited_fleets import run_into, two_regime_federation

import securefed
from securefed.audit import mechanism
from securefed.audit.fleets import FleetSimulator
from securefed.audit.sums import CONTENTS
from securefed.experiments.run import prepare
from securefed.rul import calibration
from securefed.rul.models import MODULES
from securefed.rul.training import foreign_settings

FEDERATION = two_regime_federation()
PRIVATE = {"model": "trend", "rounds": 10, "epsilon": 3, "assets": 200}


def test_the_audit_lists_and_replays_the_calibration(tmp_path):
    audit = securefed.audit(run_into(tmp_path, FEDERATION, **PRIVATE), data=FEDERATION)
    assert not audit.findings
    kinds = [(own["label"], own["count"], own["charged"]) for own in audit.summary["sums"]]
    assert kinds == [("gradient", 10, 10), ("calibration", 5, 5)]
    checks = {own["name"]: own["detail"] for own in audit.summary["checks"]}
    assert checks["rerun"].startswith("15 sums")
    assert "in the 'calibration' sums" in checks["noise"]
    assert 2.99 < audit.summary["privacy"]["declared_epsilon"] <= 3
    assert CONTENTS["calibration"][-40:] in audit.page.read_text(encoding="utf-8")


def test_a_calibration_beyond_its_bound_is_found(monkeypatch):
    monkeypatch.setattr(calibration, "clip_factors", lambda load, bound: np.full_like(load, 5))
    simulator = FleetSimulator(prepare(FEDERATION, **PRIVATE))
    assert {seen.query.label for seen in simulator.updates} == {"gradient"}
    assert mechanism.measure_clipping(simulator, simulator.plan.privacy).check.status == "failed"


@pytest.mark.parametrize("privacy", [{}, {"epsilon": 3, "assets": 5000}], ids=str)
@pytest.mark.parametrize("model", [name for name in MODULES if "intervals" not in foreign_settings(name)])
def test_every_sum_of_a_built_in_model_is_described(model, privacy):
    learner, labels = prepare(FEDERATION, model=model, rounds=2, **privacy).learners()["plant-0"], set()
    while query := learner.describe():
        labels.add(query.label)
        learner.absorb(learner.contribute())
    assert {"calibration"} < labels <= CONTENTS.keys()
