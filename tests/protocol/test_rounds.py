import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from summing import Summer, reach, statement, summers, true_sum

from securefed.crypto.identity import PublicIdentity
from securefed.errors import InputError, RunError
from securefed.protocol import messages
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.learner import Query, Segment
from securefed.transport.inprocess import Simulation, run_alone, simulate

RECOVERY = Aggregation(dropouts=2, accept_exposure=True)
STAGES = ("keys", "upload", "confirm", "reveal", "close", "finish")


def totals(learners):
    (agreed,) = {np.array(learner.totals).tobytes() for learner in learners.values()}
    return agreed


@pytest.mark.parametrize(
    ("rules", "set_up", "each_round"),
    [
        (Aggregation(), 3, 1),
        (Aggregation(reveal="coordinator"), 3, 1),
        (Aggregation(scheme="ckks"), 3, 1),
        (RECOVERY, 3, 3),
        (RECOVERY.model_copy(update={"scheme": "plain"}), 3, 1),
    ],
)
def test_every_scheme_follows_plain_bit_for_bit(rules, set_up, each_round, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain, hidden, seen = summers(6), summers(6), []
    simulate(Aggregation(scheme="plain"), plain, plan=b"{}")
    summary = simulate(rules, hidden, plan=b"{}", on_round=lambda round, query: seen.append(round))
    assert totals(hidden) == totals(plain)
    assert np.array_equal(hidden["c0"].totals[2], true_sum(hidden, 2))
    assert (summary.rounds, summary.exchanges, seen) == (3, set_up + 3 * each_round + 2, [0, 1, 2])
    assert not list(tmp_path.iterdir())


absences = st.dictionaries(st.integers(0, 5), st.sampled_from(STAGES), max_size=2)


@given(st.lists(absences, min_size=4, max_size=4))
def test_clients_vanish_at_any_stage_and_catch_up(schedule):
    def away(name, round, stage):
        leaves = schedule[round].get(int(name[1:]))
        return stage in STAGES and leaves is not None and STAGES.index(stage) >= STAGES.index(leaves)

    learners = summers(6)
    with Simulation(RECOVERY, learners) as simulation:
        simulation.run(away)
        simulation.run()
    assert all(client.done for client in simulation.clients.values())
    totals(learners)
    for round in range(3):
        stayed = [name for name in learners if not away(name, round, "upload")]
        assert np.array_equal(learners["c0"].totals[round], true_sum(learners, round, stayed))


def test_a_client_that_was_away_for_a_whole_round_costs_only_itself_an_exchange():
    learners, asked = summers(4), Counter()
    simulate(
        Aggregation(dropouts=1, accept_exposure=True),
        learners,
        away=lambda name, round, stage: name == f"c{round}" and stage in STAGES[:4],
        tap=lambda name, request, _: asked.update([(name, messages.read_frame(request).fields["ask"])]),
    )
    assert [list(learners[name].sent) for name in learners] == [[1, 2], [0, 2], [0, 1], [0, 1, 2]]
    assert [asked[name, "keys"] for name in learners] == [1, 1, 1, 0]


def test_a_round_takes_three_exchanges_while_other_clients_drop_out_of_each():
    learners = summers(6)
    summary = simulate(
        RECOVERY, learners, away=lambda name, round, stage: stage == "upload" and int(name[1:]) // 2 == round
    )
    assert summary.exchanges == 3 + 3 * 3 + 2
    assert [list(learners[name].sent) for name in ("c0", "c2", "c4")] == [[1, 2], [0, 2], [0, 1]]


@pytest.mark.parametrize(
    ("rules", "stage"), [(Aggregation(), "upload"), *((RECOVERY, s) for s in STAGES[1:3])]
)
def test_too_many_dropouts_pause_the_run_with_nothing_revealed(rules, stage):
    learners, replies = summers(6), []
    gone = tuple(learners)[: rules.dropouts + 1]
    with Simulation(rules, learners, tap=lambda name, request, reply: replies.append(reply)) as simulation:
        with pytest.raises(RunError, match=f"round 1 is paused in the {stage} stage.*'c0'"):
            simulation.run(lambda name, *moment: name in gone and moment == (1, stage))
        assert simulation.coordinator.missing == gone
        assert ("reveal", 1) not in {statement(reply, simulation.manifest)[:2] for reply in replies}
        simulation.run()
    assert np.array_equal(learners["c0"].totals[1], true_sum(learners, 1))


def test_a_long_absence_is_made_up_in_several_requests(monkeypatch):
    monkeypatch.setattr(messages, "CATCH_UP_BYTES", 2000)
    learners, asked = summers(6, rounds=8), []

    def tap(name, request, reply):
        asked.append(messages.read_frame(request).fields["ask"])

    simulate(
        RECOVERY,
        learners,
        plan=b"{}",
        tap=tap,
        away=lambda name, round, stage: name == "c3" and stage in STAGES and round < 7,
    )
    totals(learners)
    assert asked.count("sync") >= 2
    assert list(learners["c3"].sent) == [7]


@pytest.mark.parametrize("options", [{}, {"scheme": "ckks"}, {"dropouts": 1}])
def test_cohorts_take_turns_and_everyone_gets_every_sum(options):
    learners = summers(9, rounds=5)
    simulate(Aggregation(cohorts=2, accept_exposure=True, **options), learners, plan=b"{}")
    totals(learners)
    assert (list(learners["c0"].sent), list(learners["c1"].sent)) == ([0, 2, 4], [1, 3])
    for round in range(5):
        cohort = list(learners)[round % 2 :: 2]
        assert np.array_equal(learners["c0"].totals[round], true_sum(learners, round, cohort))


@pytest.mark.parametrize("scheme", ["mask", "ckks"])
def test_a_replica_that_is_off_in_the_last_bit_does_not_stop_the_run(scheme):
    class OtherHardware(Summer):
        def absorb(self, total):
            super().absorb(np.nextafter(total, np.inf))

    learners = summers(3, query=Query("step", (Segment(5, 4.0),)))
    learners["c1"] = OtherHardware(1, query=Query("step", (Segment(5, float(np.nextafter(4.0, 0))),)))
    assert simulate(Aggregation(scheme=scheme), learners, plan=b"{}").rounds == 3
    assert np.array_equal(learners["c0"].totals[2], true_sum(learners, 2))


@pytest.mark.parametrize("other", [{"query": Query("step", (Segment(8, 4.0),))}, {"rounds": 2}])
def test_clients_that_describe_different_sums_stop_the_run(other):
    with pytest.raises(RunError, match=r"different sums|close message"):
        simulate(Aggregation(), summers(3) | {"c1": Summer(1, **other)}, plan=b"{}")


def test_dropouts_without_privacy_must_be_accepted_by_name():
    with pytest.raises(InputError, match="accept_exposure"):
        simulate(Aggregation(dropouts=1), summers(4), plan=b"{}")


def test_the_coordinator_adds_uploads_as_they_come():
    length = 100_000
    with Simulation(Aggregation(), summers(12, query=Query("big", (Segment(length, 4.0),)))) as simulation:
        reach(simulation, "upload")
        replies = [
            simulation.clients[name].handle(ask) for name, ask in simulation.coordinator.requests().items()
        ]
        tracemalloc.start()
        for reply in replies:
            simulation.coordinator.receive(bytes(bytearray(reply)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert simulation.coordinator.round == 1
    assert peak < 4 * 4 * length


def test_alone_a_learner_gets_its_own_vector_back():
    learner, seen = Summer(0), []
    assert run_alone(learner, on_round=lambda round, query: seen.append(round)).rounds == 3
    assert np.array_equal(learner.totals, list(learner.sent.values()))
    assert seen == [0, 1, 2]


def test_simulated_parties_check_each_signature_once_between_them(monkeypatch):
    verify, checked = PublicIdentity.verify, []
    monkeypatch.setattr(PublicIdentity, "verify", lambda *given: checked.append(given[1]) or verify(*given))
    simulate(Aggregation(), summers(5))
    assert len(checked) == len(set(checked))
