"""The coordinator, agreements, audits and sweeps in a host that has threads and an event loop."""

import asyncio
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from audited_fleets import run_into, two_regime_federation
from small_fleets import make_federation
from summing import Sites, true_sum

import securefed
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.coordinator import ProtocolCoordinator
from securefed.protocol.learner import Query, Segment
from securefed.protocol.store import Store
from securefed.protocol.transcript import Transcript


@pytest.fixture(autouse=True)
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def together(*calls):
    """Each call in its own thread and inside a running event loop, all starting at once."""
    barrier = threading.Barrier(len(calls))

    async def in_loop(call):
        barrier.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: asyncio.run(in_loop(call)), calls))


def host_state():
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    return generators, torch.get_num_threads(), list(warnings.filters)


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("dropouts", [0, 1])
def test_replies_that_arrive_at_once_give_the_true_sums(durable, dropouts, tmp_path):
    sites = Sites(
        tmp_path,
        Aggregation(dropouts=dropouts, accept_exposure=True),
        query=Query("step", (Segment(100_000, 4.0),)),
    )
    coordinator = sites.coordinator if durable else ProtocolCoordinator(sites.manifest, folder=None)

    def deliver(reply):
        coordinator.receive(reply)
        return coordinator.requests(), coordinator.missing, coordinator.can_move_on

    while not coordinator.done:
        replies = [sites.clients[name].handle(request) for name, request in coordinator.requests().items()]
        together(*(lambda reply=reply: deliver(reply) for reply in replies * 2))
    together(coordinator.close, coordinator.close)
    for round in range(3):
        assert np.array_equal(sites.learners["c0"].totals[round], true_sum(sites.learners, round))
    if durable:
        verified = Transcript(tmp_path / "coordinator").verify()
        assert (verified.problems, verified.closed) == ((), True)


def test_no_thread_builds_on_a_reply_that_the_transcript_lacks(tmp_path, monkeypatch):
    sites = Sites(tmp_path, Aggregation())
    first, second, *_ = (sites.clients[name].handle(own) for name, own in sites.until(1, "upload").items())

    def full(*_):
        raise securefed.RunError("disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "log", full)
        with pytest.raises(securefed.RunError, match="disk is full"):
            sites.coordinator.receive(first)
    with pytest.raises(securefed.RunError, match=r"disk is full.*restart it from its folder"):
        sites.coordinator.receive(second)
    sites.restart(None)
    sites.until()
    assert Transcript(tmp_path / "coordinator").verify().problems == ()


def test_agreements_that_are_drafted_at_once_are_equal():
    module, members = torch.nn.Linear(2, 1), {name: securefed.Identity.generate().public for name in "abc"}
    expected, before = securefed.Agreement.draft(module, members).to_bytes(), host_state()
    assert together(*[lambda: securefed.Agreement.draft(module, members).to_bytes()] * 4) == [expected] * 4
    assert host_state() == before


def test_audits_and_sweeps_at_once_leave_the_host_alone(tmp_path):
    run_into(tmp_path / "run", two_regime_federation(), rounds=2, hidden=2)

    def audit():
        return securefed.audit(tmp_path / "run", data=two_regime_federation(), write=False).status("rerun")

    def sweep():
        options = {"epsilon": np.inf, "seeds": 2, "rounds": 3, "jobs": 1, "baselines": False}
        return list(securefed.sweep(make_federation(), **options)["rmse"])

    def sweep_into_folder():
        options = {"epsilon": np.inf, "seeds": 1, "rounds": 1, "jobs": 1, "baselines": False}
        return len(securefed.sweep(make_federation(), out=tmp_path / "sweep", **options))

    assert together(sweep_into_folder, sweep_into_folder) == [1, 1]
    expected, before = [audit(), sweep()], host_state()  # after the imports, which add filters
    assert together(audit, sweep, sweep) == [*expected, expected[1]]
    assert host_state() == before
