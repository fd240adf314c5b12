"""The coordinator alone reads no sum, and changes none."""

import numpy as np
import pytest
from summing import Summer, summers, true_sum

from securefed.audit.drill_stage import edited, field, last_total, with_last_total, with_other_sum
from securefed.errors import InputError
from securefed.protocol import messages
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.learner import Query, Segment
from securefed.protocol.refusals import BadSum
from securefed.protocol.schemes import mask
from securefed.transport.inprocess import Simulation

SMALL = Query("step", (Segment(2, 4.0), Segment(1, 2.0**40, 2.0**-10)))
HIDING = {
    "mask": {},
    "revealed": {"reveal": "coordinator"},
    "dropouts": {"dropouts": 1},
    "cohorts": {"cohorts": 2, "colluders": 0},
    "ckks": {"scheme": "ckks"},
}


def after_one_sum(options, query=SMALL):
    """A run whose first sum the clients have yet to see. With dropouts, one client is not in it."""
    learners = summers(4, query=query)
    simulation = Simulation(Aggregation(accept_exposure=True, **options), learners)
    while simulation.coordinator.round < 1:
        simulation.exchange(
            lambda name, _, stage: "dropouts" in options and (name, stage) == ("c2", "upload")
        )
    return simulation, learners


@pytest.mark.parametrize("options", HIDING.values(), ids=HIDING)
def test_a_change_in_any_byte_of_a_sum_is_refused_before_the_learner_sees_it(options):
    simulation, _ = after_one_sum(options)
    size = len(messages.read_frame(last_total(simulation.coordinator.requests()["c1"])).payload)
    for place in range(size):
        simulation, learners = after_one_sum(options)
        for name, bit in (("c1", 1), ("c3", 128)):
            flip = np.zeros(size, np.uint8)
            flip[place] = bit
            request = simulation.coordinator.requests()[name]
            simulation.clients[name].handle(
                with_other_sum(request, lambda old, flip=flip: bytes(np.frombuffer(old, np.uint8) ^ flip))
            )
            assert isinstance(simulation.clients[name].ended, BadSum)
            assert learners[name].totals == []


def test_without_the_check_a_changed_sum_reaches_the_learner(monkeypatch):
    monkeypatch.setattr(mask, "check_tag", lambda *_: None)
    simulation, learners = after_one_sum({})
    simulation.clients["c1"].handle(with_other_sum(simulation.coordinator.requests()["c1"]))
    assert not np.array_equal(learners["c1"].totals[0], true_sum(learners, 0))


@pytest.mark.parametrize("options", HIDING.values(), ids=HIDING)
def test_an_earlier_sum_does_not_pass_for_a_later_one(options):
    simulation, _ = after_one_sum(options)
    first = bytes(messages.read_frame(last_total(simulation.coordinator.requests()["c1"])).payload)
    while simulation.coordinator.round < 2:
        simulation.exchange()
    simulation.clients["c0"].handle(with_other_sum(simulation.coordinator.requests()["c0"], lambda _: first))
    assert isinstance(simulation.clients["c0"].ended, BadSum)


def test_a_survivor_cannot_be_left_out_of_a_sum_that_names_it():
    simulation, learners = after_one_sum({"dropouts": 1})
    request = simulation.coordinator.requests()["c2"]
    total = last_total(request)
    assert field(total, "contributors") == (0, 1, 3)
    simulation.clients["c2"].handle(with_last_total(request, edited(total, contributors=[0, 1, 2, 3])))
    assert simulation.clients["c2"].ended
    assert learners["c2"].totals == []


@pytest.mark.parametrize("name", HIDING)
def test_only_a_plan_that_reveals_the_sums_lets_the_coordinator_read_them(name):
    simulation, learners = after_one_sum(HIDING[name], Query("step", (Segment(2000, 4.0),)))
    coordinator, truth = simulation.coordinator, sum(own.sent.get(0, 0) for own in learners.values())
    total = messages.read_frame(last_total(coordinator.requests()["c1"])).payload
    correlation = np.corrcoef(np.frombuffer(total, np.int32, 2000), truth)[0, 1]
    if name == "revealed":
        assert correlation > 0.999
        assert coordinator.last_sum()[:2] == (0, "step")
        assert np.array_equal(coordinator.last_sum().values, truth)
    else:
        assert abs(correlation) < 0.15
        with pytest.raises(InputError, match='reveal = "coordinator"'):
            coordinator.last_sum()


def test_ckks_cannot_reveal_its_sums():
    with pytest.raises(InputError, match="use mask"):
        Simulation(Aggregation(scheme="ckks", reveal="coordinator"), {name: Summer(0) for name in "abc"})
