"""A run that is admitted can finish, and what it does not spend is not lost."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from summing import Sites, Summer, statement

from securefed.audit.drill_stage import with_other_sum
from securefed.dp.accounting import epsilon
from securefed.dp.events import Gaussian
from securefed.dp.ledger import WITHOUT_DP, Ledger, OverBudget, Policy, Terms
from securefed.errors import InputError, RunError
from securefed.files import client_folder
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.client import ProtocolClient
from securefed.protocol.learner import Query, Segment

STEP = Gaussian(5.0)
QUERY = Query("step", (Segment(5, 4.0),), STEP, 1.0, distributed=True)
TERMS = Terms((Gaussian(5.0, steps=10),), 1e-5)
POLICY = Policy(3.5)  # room for 14 steps


class Run(Sites):
    """Ten rounds, in which the first client has the ledger."""

    def __init__(self, folder, ledger, terms=TERMS, query=QUERY):
        self.terms = terms
        super().__init__(folder, Aggregation(), 3, lambda _: ledger, query=query, rounds=10)

    def build(self, name, learner, durable=True):
        own = {"ledger": self.ledger(name), "terms": self.terms} if name == "c0" else {}
        folder = client_folder(self.folder, name) if durable else None
        return ProtocolClient(self.manifest, self.identities[name], learner, folder=folder, **own)

    def ask(self):
        reply = self.clients["c0"].handle(self.coordinator.requests()["c0"])
        return statement(reply, self.manifest).kind


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger", POLICY)


def test_of_two_runs_that_do_not_fit_the_second_spends_nothing_and_the_first_finishes(tmp_path, ledger):
    first, second = Run(tmp_path / "first", ledger), Run(tmp_path / "second", Ledger(ledger.path, POLICY))
    assert ledger.reservations() == ()  # neither has joined
    assert (first.ask(), second.ask()) == ("hello", "stop")
    [held] = ledger.reservations()
    assert (held.events, held.folder) == (TERMS.events, client_folder(tmp_path / "first", "c0"))
    assert held.id in str(second.clients["c0"].error)
    with pytest.raises(InputError, match="above its cap"):
        Run(tmp_path / "third", ledger)
    first.until(4, "upload")
    first.restart("c0")
    first.until()
    assert [entry.run for entry in ledger.entries()] == [first.clients["c0"].run] * 10
    assert ledger.reservations() == ()


def test_an_ended_run_frees_the_rest_by_itself(tmp_path, ledger):
    first, second = Run(tmp_path / "first", ledger), Run(tmp_path / "second", ledger)
    request = first.until(1, "upload")["c0"]
    assert second.ask() == "stop"
    for version in (request, with_other_sum(request)):
        first.clients["c0"].handle(version)
    second.until()
    assert len(ledger.entries()) == 2 + 10


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("spent", [0, 3])
def test_a_released_run_never_charges_again(tmp_path, ledger, spent, restarted):
    first = Run(tmp_path / "first", ledger)
    first.until(spent, "upload")
    [held] = ledger.reservations()
    with pytest.raises(InputError, match=f"it has {held.id}"):
        ledger.release("mistyped")
    for _ in range(2):
        Ledger(ledger.path, POLICY).release(held.id)
    if restarted:
        first.restart("c0")
    assert first.ask() == "stop"
    assert "released" in str(first.clients["c0"].ended)
    Run(tmp_path / "second", ledger).until()
    assert len(ledger.entries()) == spent + 10


def test_a_client_that_is_closed_after_its_hello_keeps_its_budget_since_its_peers_may_spend(tmp_path, ledger):
    run = Run(tmp_path / "run", ledger)
    assert run.ask() == "hello"
    run.clients["c0"].close()
    with pytest.raises(OverBudget):
        ledger.admit(TERMS)
    run.restart("c0")
    run.until()
    assert (len(ledger.entries()), ledger.reservations()) == (10, ())


def test_a_client_without_a_folder_frees_its_budget_when_it_is_closed(tmp_path, ledger):
    run = Run(tmp_path / "run", ledger)
    with run.build("c0", Summer(0, query=QUERY), durable=False) as run.clients["c0"]:
        run.until(1, "upload")
        assert len(ledger.reservations()) == 1
    assert (ledger.reservations(), len(ledger.entries())) == ((), 1)


def test_no_charge_eats_into_another_runs_reservation(ledger):
    ledger.reserve("big", TERMS)
    ledger.reserve("small", Terms((STEP,), 1e-5))
    ledger.charge(b"small", 0, STEP, reservation="small")
    with pytest.raises(RunError, match="more than the run has reserved"):
        ledger.charge(b"small", 1, STEP, reservation="small")
    with pytest.raises(RunError, match="above its cap"):
        ledger.charge(b"unreserved", 0, Gaussian(5.0, steps=5))
    ledger.charge(b"big", 0, *TERMS.events, reservation="big")
    assert 3 < ledger.epsilon() < 3.5


def test_neither_the_accountant_nor_the_cap_changes_under_a_reservation(ledger):
    whole = Terms((Gaussian(5.0, steps=15),), 1e-5)  # it fits only as the sole plan
    ledger.reserve("whole", whole)
    with pytest.raises(OverBudget):
        ledger.admit(Terms((STEP,), 1e-5))
    with pytest.raises(InputError, match="holds a reservation"):
        Ledger(ledger.path, Policy(1))
    ledger.charge(b"run", 0, *whole.events, reservation="whole")
    assert ledger.epsilon() == epsilon(whole.events, 1e-5) < 3.5


RESERVE = """
import sys
from securefed.dp.events import Gaussian
from securefed.dp.ledger import Ledger, OverBudget, Policy, Terms

ledger = Ledger(sys.argv[1], Policy(3.5))
print(flush=True)
for id in input().split():
    try:
        ledger.reserve(id, Terms((Gaussian(5.0),), 1e-5))
    except OverBudget:
        pass
"""


def test_processes_and_threads_together_reserve_what_fits_and_no_more(ledger):
    def reserve(id):
        try:
            ledger.reserve(f"thread-{id}", Terms((STEP,), 1e-5))
        except OverBudget:
            return

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    others = [subprocess.Popen([sys.executable, "-c", RESERVE, ledger.path], **pipes) for _ in range(2)]
    for other in others:
        other.stdout.readline()
    with ThreadPoolExecutor(6) as pool:
        jobs = [pool.submit(own.communicate, " ".join(f"{own.pid}-{n}" for n in range(10))) for own in others]
        for job in [*jobs, *(pool.submit(reserve, id) for id in range(10))]:
            job.result()
    assert [other.returncode for other in others] == [0, 0]
    assert len(ledger.reservations()) == 14


def test_a_run_without_dp_is_on_record_once_it_uploads_and_takes_none_of_the_cap(tmp_path, ledger):
    run = Run(tmp_path / "open", ledger, WITHOUT_DP, Query("step", (Segment(5, 4.0),)))
    run.until(0, "upload")
    assert ledger.epsilon() == 0
    assert run.ask() == "upload"
    Run(tmp_path / "private", ledger).until()
    reopened = Ledger(ledger.path, POLICY)
    assert reopened.runs_without_dp() == (run.clients["c0"].run,)
    assert reopened.epsilon() == math.inf
    assert reopened.counted() == pytest.approx(2.9, abs=0.1)


def test_a_run_goes_on_with_no_other_ledger_even_before_its_first_charge(tmp_path, ledger):
    run = Run(tmp_path / "run", ledger)
    run.until(0, "upload")
    for other, cause in (
        (Ledger(tmp_path / "other", POLICY), "the one that it began"),
        (None, "ledger again"),
    ):
        run.ledger = lambda _, other=other: other
        with pytest.raises(InputError, match=cause):
            run.restart("c0")


def test_a_client_that_is_killed_just_after_reserving_finds_its_reservation(tmp_path, ledger, monkeypatch):
    run = Run(tmp_path / "run", ledger)
    with monkeypatch.context() as killed:
        killed.setattr(ProtocolClient, "_send", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            run.ask()
    assert len(ledger.reservations()) == 1
    run.clients["c0"] = run.build("c0", Summer(0, rounds=10, query=QUERY))
    run.until()
    assert (len(ledger.entries()), ledger.reservations()) == (10, ())


def test_closing_a_client_that_was_built_again_leaves_its_successor_the_budget(tmp_path, ledger):
    run = Run(tmp_path / "run", ledger)
    assert run.ask() == "hello"
    with run.clients["c0"]:
        run.clients["c0"] = run.build("c0", Summer(0, rounds=10, query=QUERY))
        run.until(0, "upload")
        assert run.ask() == "upload"
    with pytest.raises(OverBudget):
        ledger.admit(TERMS)


def test_a_reservation_follows_a_folder_that_was_moved(tmp_path, ledger):
    run = Run(tmp_path / "here", ledger)
    run.until(2, "upload")
    [before] = ledger.reservations()
    run.clients["c0"].close()
    run.folder = tmp_path / "there"
    client_folder(run.folder, "c0").parent.mkdir(parents=True)
    before.folder.rename(client_folder(run.folder, "c0"))
    run.restart("c0")
    assert ledger.reservations() == (replace(before, folder=client_folder(run.folder, "c0")),)
    run.until()
    assert (len(ledger.entries()), ledger.reservations()) == (10, ())
