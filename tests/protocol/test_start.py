"""A run starts with live members, and without up to `dropouts` of the others."""

import numpy as np
import pytest
from summing import Sites, summers, true_sum

from securefed.audit.drill_stage import DrillRun, edited, field
from securefed.crypto.hybrid import PUBLIC_BYTES
from securefed.errors import RunError
from securefed.protocol import handshake, messages, refusals
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.messages import STATEMENT_BYTES
from securefed.protocol.transcript import Transcript
from securefed.transport.inprocess import Simulation

RECOVERY = Aggregation(dropouts=2, accept_exposure=True)


@pytest.mark.parametrize("options", [{}, {"scheme": "plain"}, {"cohorts": 2}])
@pytest.mark.parametrize("stages", [("hello", "hello"), ("hello", "setup"), ("setup", "setup")])
def test_a_run_starts_without_up_to_its_dropouts(options, stages, tmp_path):
    rules, gone = RECOVERY.model_copy(update=options), dict(zip(("c0", "c4"), stages, strict=True))
    learners = summers(6 * rules.cohorts)
    with Simulation(rules, learners, folder=tmp_path) as simulation:
        simulation.run(lambda name, _, stage: gone.get(name) == stage)
        assert sorted(simulation.coordinator.left_out) == ["c0", "c4"]
        assert [name for name, client in simulation.clients.items() if not client.done] == ["c0", "c4"]
    members = [name for name in list(learners)[:: rules.cohorts] if name not in gone]
    assert np.array_equal(learners["c1"].totals[2], true_sum(learners, 2, members))
    verified = Transcript(tmp_path / "coordinator").verify()
    assert (verified.problems, verified.closed) == ((), True)


@pytest.mark.parametrize("rules", [Aggregation(), RECOVERY])
@pytest.mark.parametrize("stage", ["hello", "setup", "group"])
def test_with_one_more_away_it_waits(rules, stage):
    with Simulation(rules, summers(6)) as simulation:
        with pytest.raises(RunError, match=f"paused in the {stage} stage"):
            simulation.run(lambda name, _, now: now == stage and int(name[1:]) <= rules.dropouts)
        assert simulation.run().rounds == 3
        assert simulation.coordinator.left_out == ()


def test_a_member_that_misses_the_dealing_of_the_group_key_still_gets_it():
    learners = summers(6)
    Simulation(RECOVERY, learners).run(lambda name, _, stage: (name, stage) == ("c0", "group"))
    assert list(learners["c0"].sent) == [0, 1, 2]
    assert np.array_equal(learners["c0"].totals, learners["c1"].totals)


def test_a_late_hello_is_harmless_and_its_sender_can_withdraw(tmp_path):
    sites = Sites(tmp_path, Aggregation(dropouts=1, accept_exposure=True))
    *early, late = [sites.clients[name].handle(ask) for name, ask in sites.coordinator.requests().items()]
    for reply in early:
        sites.coordinator.receive(reply)
    assert sites.coordinator.move_on()
    sites.coordinator.receive(late)
    sites.restart(None)
    sites.until(1, "upload")
    with pytest.raises(RunError, match="peers count on it"):
        sites.clients["c0"].withdraw()
    sites.clients["c3"].withdraw()
    sites.restart("c3")
    assert isinstance(sites.clients["c3"].ended, refusals.LeftOut)
    assert sites.until() == {}
    assert Transcript(tmp_path / "coordinator").verify().problems == ()


def test_a_replayed_hello_of_an_absent_member_is_dealt_no_part_of_the_group_key():
    """Whoever kept that member's keys from an earlier run could otherwise read the sums."""
    run = DrillRun(Aggregation(dropouts=1), 4)
    old, fresh, live = run.earlier_run().introductions(), run.introductions(), run.cohort[:-1]
    hellos = field(fresh, "hellos")[:-STATEMENT_BYTES] + field(old, "hellos")[-STATEMENT_BYTES:]
    keys = field(fresh, "public_keys")[:-PUBLIC_BYTES] + field(old, "public_keys")[-PUBLIC_BYTES:]
    run_id = messages.run_id(run.manifest, messages.read_statements(hellos, run.manifest))
    request = edited(fresh, run=run_id, hellos=hellos, public_keys=keys)
    setups = b"".join(run.statement(name, request) for name in live)
    reply = run.clients[run.victim].handle(edited(request, ask="group", setups=setups))
    scheme, sent = run.clients[run.victim].disclose().scheme, messages.read_frame(reply[STATEMENT_BYTES:])
    assert len(sent.payload) == 3 * handshake.SEED_BOX_BYTES + scheme.offer_bytes(3)
    assert 3 not in run.clients[run.victim].disclose().session.memory.pair_secrets


def test_an_altered_capsule_is_refused_and_the_sound_one_still_taken():
    run = DrillRun(Aggregation(), 3)
    run.until("group", round=0)
    request, client = run.request("client 2"), run.clients["client 2"]
    client.handle(edited(request, capsules=field(request, "capsules")[::-1]))
    assert isinstance(client.error, refusals.Forgery)
    assert run.simulation.run().rounds == 4
