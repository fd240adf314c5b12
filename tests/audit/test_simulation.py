"""What the audit measures by running the plan again. Here a planted fault stays for the audit."""

import numpy as np
import pytest
from audited_fleets import run_into, two_regime_federation

import securefed
from securefed.audit import games, leakage, mechanism, verdict
from securefed.audit.evidence import CannotCheck
from securefed.audit.fleets import FleetSimulator
from securefed.crypto import ckks, masking
from securefed.dp import gradients
from securefed.dp.noise import Noise
from securefed.experiments.run import prepare
from securefed.learning import clipping
from securefed.protocol import messages, replica
from securefed.protocol.schemes.ckks import Encrypted

FEDERATION = two_regime_federation()


@pytest.fixture(autouse=True)
def seeded_choices(monkeypatch):
    """Keys and noise stay fresh, and the limits below leave several standard errors for them."""
    monkeypatch.setattr("securefed.audit.simulator.default_rng", lambda: np.random.default_rng(0))


def simulator_of(federation=FEDERATION, **options):
    return FleetSimulator(prepare(federation, **{"rounds": 6, **options}))


def audit_of(folder, **options):
    return securefed.audit(run_into(folder, FEDERATION, rounds=10, **options), data=FEDERATION, write=False)


def successes(audit, view):
    scored = (own for own in audit.summary["measurements"] if view in own.get("scores", {}))
    return {own["name"] for own in scored if own["scores"][view]["succeeds"]}


def measured(measure, **options):
    simulator = simulator_of(**{"epsilon": 3, **options})
    return measure(simulator, simulator.plan.privacy)


def test_every_measurement_succeeds_against_plain(tmp_path):
    audit = audit_of(tmp_path, aggregation="plain")
    assert {finding["name"] for finding in audit.findings} == {"hiding", "uploads"}
    assert successes(audit, "uploads") == {"update", "regime", "size", "readings", "membership"}
    assert "model" in successes(audit, "sums")


@pytest.mark.parametrize("options", [{}, {"reveal": "coordinator"}, {"aggregation": "ckks"}], ids=str)
def test_hidden_uploads_help_nothing_but_the_sums_leak_to_whoever_reads_them(tmp_path, options):
    audit = audit_of(tmp_path, **options)
    assert not audit.findings
    assert audit.status("uploads") == "passed"
    assert successes(audit, "control") == {"update", "regime", "size", "readings", "membership", "model"}
    assert not successes(audit, "uploads") | successes(audit, "allied_uploads")
    assert bool(successes(audit, "sums")) == ("reveal" in options)
    assert successes(audit, "allied_sums") >= {"update", "membership", "model"}
    assert "knowing the others (100% right" in audit.exposures[0]["text"]


def test_a_fault_that_only_a_colluder_can_use(tmp_path, monkeypatch):
    """With masks between neighbours only, the second client holds the first one's only mask."""
    pairwise = masking.pairwise

    def with_neighbours(owner, secrets, context):
        return pairwise(
            owner, {peer: own for peer, own in secrets.items() if abs(peer - owner) == 1}, context
        )

    monkeypatch.setattr(masking, "pairwise", with_neighbours)
    audit = audit_of(tmp_path)
    assert audit.status("uploads") == "failed"
    assert "update" in successes(audit, "allied_uploads") - successes(audit, "uploads")


def test_a_ckks_key_that_all_clients_share(monkeypatch):
    key = ckks.key_of([masking.Mask(bytes(32))])
    monkeypatch.setattr(Encrypted, "own_key", lambda *_: key)
    summed = ckks.key_of([masking.Mask(bytes(32))] * len(FEDERATION.fleets))
    monkeypatch.setattr(Encrypted, "summed_key", lambda *_: summed)
    scores = leakage.recover_update(simulator_of(aggregation="ckks")).scores
    assert scores["allied_uploads"].value > 0.99
    assert not scores["uploads"].succeeds


def test_dropping_a_client_isolates_it():
    federation = two_regime_federation((6, 6, 6, 6))
    scores = leakage.isolate_client(
        simulator_of(federation, dropouts=1, accept_exposure=True, rounds=9)
    ).scores
    assert scores["allied_sums"].succeeds
    assert not scores["sums"].succeeds
    assert not scores["allied_uploads"].succeeds
    with pytest.raises(CannotCheck, match="no dropouts"):
        leakage.isolate_client(simulator_of())


def test_noise_hides_whether_an_asset_took_part():
    scores = games.tell_membership_from_sums(simulator_of(epsilon=1)).scores
    assert scores["control"].value > 0.95
    assert scores["allied_sums"].value < 0.75


def test_a_client_that_dominates_is_an_exposure():
    simulator = simulator_of(two_regime_federation((30, 2, 2)), rounds=2)
    assert "'plant-0'" in verdict._dominance(simulator)["one client dominates"]
    assert not verdict._dominance(simulator_of(rounds=2, features="wear", intervals=False))


def test_cells_of_the_exact_reference_sums_that_hold_one_client_are_an_exposure():
    assert "('typical', 'spread'" in verdict._dominance(simulator_of(rounds=2))["entries from one client"]
    assert not verdict._dominance(simulator_of(rounds=2, epsilon=3, assets=200))


def test_a_sound_private_run_bears_out_its_epsilon(tmp_path):
    audit = audit_of(tmp_path, epsilon=3)
    privacy = audit.summary["privacy"]
    assert not audit.findings
    assert privacy["status"] == "declared, and borne out in simulation"
    assert privacy["largest_move_in_clips"] == pytest.approx(1, abs=1e-3)
    assert privacy["noise_ratio"] == pytest.approx(1, abs=0.1)


def test_the_lower_bound_has_teeth():
    figure = measured(mechanism.bound_epsilon, epsilon=8, rounds=60)
    assert figure.check.status == "passed"
    assert 4 < figure.value < 8


@pytest.fixture
def quarter_noise(monkeypatch):
    integers = Noise.integers
    monkeypatch.setattr(Noise, "integers", lambda own, length, width: integers(own, length, width / 4))


def test_noise_at_a_quarter_of_its_size(tmp_path, quarter_noise):
    audit = audit_of(tmp_path, epsilon=3)
    assert audit.status("noise") == "failed"
    assert audit.summary["privacy"]["noise_ratio"] == pytest.approx(0.25, abs=0.03)
    assert audit.summary["privacy"]["status"] == "refuted"
    assert measured(mechanism.bound_epsilon, epsilon=8, rounds=40).check.status == "failed"


@pytest.mark.parametrize("options", [{"local_steps": 2}, {"model": "gbdt", "rounds": 12}])
def test_too_little_noise_in_other_learners(quarter_noise, options):
    assert measured(mechanism.measure_noise, **options).check.status == "failed"


def test_noise_that_leaves_no_room_for_a_colluder(monkeypatch):
    plan_release = replica.plan_release
    monkeypatch.setattr(
        replica, "plan_release", lambda query, clients, _: plan_release(query, clients, clients)
    )
    figure = measured(mechanism.measure_noise, rounds=12)
    assert figure.check.status == "failed"
    assert figure.value == pytest.approx((2 / 3) ** 0.5, abs=0.06)


def test_noise_that_repeats(monkeypatch):
    integers = Noise.integers
    monkeypatch.setattr(Noise, "integers", lambda _, *size: integers(Noise(1), *size))
    assert "repeats" in measured(mechanism.measure_noise).check.detail


def test_clipping_switched_off(tmp_path, monkeypatch):
    clipped = gradients.ClippedGradients.sum
    monkeypatch.setattr(
        gradients.ClippedGradients, "sum", lambda *given, **rest: clipped(*given[:3], 1e9, **rest)
    )
    audit = audit_of(tmp_path, epsilon=3)
    assert audit.status("clipping") == "failed"
    assert audit.summary["who_learns_what"][1]["asset"] == "Not protected as claimed."
    for options in ({"clip": 100.0}, {"local_steps": 2, "strategy": "fedper"}):
        assert measured(mechanism.measure_clipping, rounds=2, **options).check.status == "failed"


def test_clipping_of_trees(monkeypatch):
    assert measured(mechanism.measure_clipping, model="gbdt").check.status == "passed"
    monkeypatch.setattr(clipping, "clip_factors", lambda norms, _: np.ones_like(norms))
    assert measured(mechanism.measure_clipping, model="gbdt").check.status == "failed"


def test_a_client_that_skips_signatures_fails_the_drills(tmp_path, monkeypatch):
    folder = run_into(tmp_path, FEDERATION, rounds=1)
    monkeypatch.setattr(messages, "check_signature", lambda *_: None)
    assert securefed.audit(folder, simulate=False, write=False).status("drills") == "failed"


def test_an_attack_that_a_large_epsilon_allows_is_an_exposure(tmp_path):
    audit = audit_of(tmp_path, epsilon=1000)
    assert not audit.findings
    assert audit.exposures[0]["name"] == "what epsilon allows"
    assert "whether one asset took part" in audit.exposures[0]["text"]
