import random
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from summing import Sites, Summer, statement, summers

from securefed.audit.drill_stage import edited, field, with_other_sum
from securefed.dp.events import Gaussian
from securefed.dp.ledger import Ledger, Policy
from securefed.errors import InputError, RunError
from securefed.files import client_folder
from securefed.protocol import messages, refusals
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.client import ProtocolClient
from securefed.protocol.coordinator import ProtocolCoordinator
from securefed.protocol.learner import Query, Segment
from securefed.protocol.manifest import Manifest
from securefed.protocol.schemes import ckks, mask
from securefed.protocol.store import CLIENT_FILE, Store
from securefed.protocol.transcript import Transcript
from securefed.protocol.witness import Witness
from securefed.transport.inprocess import simulate

RECOVERY = Aggregation(dropouts=1, accept_exposure=True)
PRIVATE = Query("step", (Segment(7, 4.0),), Gaussian(20.0), clip=1.0, distributed=True)


class Killed(BaseException):
    pass


def private_sites(folder, cap=10.0):
    return Sites(
        folder,
        Aggregation(),
        ledger=lambda name: Ledger(folder / f"{name}.ledger", Policy(cap)),
        query=PRIVATE,
    )


@pytest.mark.parametrize(
    "rules",
    [
        Aggregation(),
        RECOVERY,
        Aggregation(scheme="ckks"),
        Aggregation(cohorts=2, colluders=0, accept_exposure=True),
    ],
)
def test_kills_before_and_after_any_commit_lose_nothing(rules, tmp_path, monkeypatch):
    expected, chance, commit = summers(4), random.Random(1), Store.commit
    simulate(rules, expected, plan=b"{}")
    sites, sent, kills = Sites(tmp_path, rules, witnessed=True), {}, 0

    def fragile_commit(store):
        if chance.random() < 0.2:
            raise Killed
        commit(store)
        if chance.random() < 0.2:
            raise Killed

    def restart(name):
        """A start commits too, when it erases the keys of a run that is over."""
        while True:
            with suppress(Killed):
                return sites.restart(name)

    monkeypatch.setattr(Store, "commit", fragile_commit)
    while requests := sites.coordinator.requests():
        name = running = chance.choice(list(requests))
        try:
            reply = sites.clients[name].handle(requests[name])
            assert sent.setdefault(statement(reply, sites.manifest)[:3], reply) == reply
            running = None
            sites.coordinator.receive(reply)
            if chance.random() < 0.1:
                raise Killed
        except Killed:
            kills += 1
            restart(running)
    assert kills > 10
    for name in expected:
        restart(name)
        assert sites.clients[name].done
        assert np.array_equal(sites.learners[name].totals, expected[name].totals)
    verified = Transcript(tmp_path / "coordinator").verify()
    assert (verified.problems, verified.closed) == ((), True)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.sqlite*")} == {0o600}


def test_a_restart_does_not_allow_a_second_upload_or_the_other_share(tmp_path):
    for rules, stage, refusal in (
        (Aggregation(), "upload", refusals.SecondUpload),
        (RECOVERY, "reveal", refusals.BothShares),
    ):
        sites = Sites(tmp_path / stage, rules)
        request = sites.until(1, stage)["c0"]
        sites.clients["c0"].handle(request)
        forged = (
            edited(request, survivors=field(request, "survivors")[:-1])
            if rules.dropouts
            else with_other_sum(request)
        )
        for attempt in (forged, request):  # after the first, the client has left the run for good
            sites.restart("c0")
            sites.clients["c0"].handle(attempt)
            assert isinstance(sites.clients["c0"].error, refusal)


@pytest.mark.parametrize("scheme", ["mask", "ckks"])
def test_a_failed_check_ends_the_run_for_good(scheme, tmp_path):
    sites = Sites(tmp_path, Aggregation(scheme=scheme))
    request = sites.until(1, "upload")["c0"]
    for attempt in (with_other_sum(request, lambda honest: honest[::-1]), request):
        sites.restart("c0")
        sites.clients["c0"].handle(attempt)
        assert isinstance(sites.clients["c0"].error, refusals.BadSum)


@pytest.mark.parametrize("scheme", ["mask", "ckks"])
@pytest.mark.parametrize("failure", [RunError("training diverged"), Killed()])
def test_a_restart_gives_no_second_try_with_another_sum(scheme, failure, tmp_path, monkeypatch):
    sites = Sites(tmp_path, Aggregation(scheme=scheme))
    request = sites.until(1, "upload")["c0"]

    def fail(*_):
        raise failure

    with monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(mask if scheme == "mask" else ckks, "check_tag", fail)
        sites.clients["c0"].handle(with_other_sum(request))
    sites.restart("c0")
    sites.clients["c0"].handle(request)
    assert isinstance(sites.clients["c0"].error, refusals.Fork)
    assert sites.learners["c0"].totals == []


def test_a_coordinator_that_could_not_save_a_stage_does_not_announce_it(tmp_path, monkeypatch):
    sites = Sites(tmp_path, RECOVERY)
    for name, request in list(sites.until(0, "upload").items())[:3]:
        sites.coordinator.receive(sites.clients[name].handle(request))

    def full(store):
        raise RunError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="full"):
        patch.setattr(Store, "commit", full)
        sites.coordinator.move_on()
    with pytest.raises(RunError, match="restart it"):
        sites.coordinator.requests()
    sites.restart(None)
    sites.until()
    assert sites.coordinator.done


def test_a_client_that_caught_up_is_not_lost_when_the_coordinator_forgets_it(tmp_path, monkeypatch):
    monkeypatch.setattr(messages, "CATCH_UP_BYTES", 0)
    sites = Sites(tmp_path, RECOVERY, witnessed=True, rounds=5)
    sites.until(0, "upload")
    while sites.coordinator.round < 4:
        requests = sites.coordinator.requests()
        for name in requests.keys() - {"c3"}:
            sites.coordinator.receive(sites.clients[name].handle(requests[name]))
        if sites.coordinator.missing == ("c3",) and sites.coordinator.round < 4:
            sites.coordinator.move_on()
    while field(request := sites.coordinator.requests()["c3"], "ask") == "sync":
        sites.coordinator.receive(sites.clients["c3"].handle(request))
    sites.restart(None)
    assert field(sites.coordinator.requests()["c3"], "round") < sites.clients["c3"].round
    sites.until()
    assert sites.clients["c3"].done
    assert list(sites.learners["c3"].sent) == [4]


def test_two_processes_on_one_folder_make_one_upload(tmp_path):
    sites = Sites(tmp_path, Aggregation(), query=PRIVATE)
    request, twin = sites.until(1, "upload")["c0"], sites.build("c0")
    sites.clients["c0"].handle(request)
    assert statement(twin.handle(request), sites.manifest).kind == "stop"
    twin = sites.build("c0")
    sites.until(3, "upload")
    twin.handle(b"junk")
    assert "in use by another process" in str(twin.error)
    sites.restart("c0")
    sites.until()
    assert sites.clients["c0"].done


def test_state_that_is_set_back_does_not_set_back_the_record(tmp_path):
    sites = Sites(tmp_path, Aggregation(), query=PRIVATE)
    request = sites.until(1, "upload")["c0"]
    with closing(sqlite3.connect(client_folder(tmp_path, "c0") / CLIENT_FILE)) as db:
        earlier = db.execute("SELECT * FROM state").fetchall()
        sites.clients["c0"].handle(request)
        db.execute("DELETE FROM state")
        db.executemany("INSERT INTO state VALUES (?, ?)", earlier)
        db.commit()
    sites.restart("c0")
    sites.clients["c0"].handle(request)
    assert "already records" in str(sites.clients["c0"].error)


def answer_and_restore(sites, request):
    """The first client's reply, after which its folder is set back to before it."""
    folder, backup = client_folder(sites.folder, "c0"), sites.folder / "backup"
    shutil.copytree(folder, backup)
    reply = sites.clients["c0"].handle(request)
    sites.clients.pop("c0").close()
    shutil.rmtree(folder)
    backup.rename(folder)
    sites.restart("c0")
    return reply


def test_the_ledger_notices_a_folder_restored_from_a_backup(tmp_path):
    sites = private_sites(tmp_path)
    request = sites.until(1, "upload")["c0"]
    answer_and_restore(sites, request)
    sites.learners["c0"].seed = 99  # as if training were not repeatable
    sites.clients["c0"].handle(request)
    assert isinstance(sites.clients["c0"].error, refusals.SecondUpload)


@pytest.mark.parametrize("witnessed", [False, True])
@pytest.mark.parametrize("stage", ["upload", "confirm"])
def test_only_a_witness_stops_a_restored_folder_from_contradicting_itself(stage, witnessed, tmp_path):
    sites = Sites(tmp_path, RECOVERY, witnessed=witnessed)
    request = sites.until(1, stage)["c0"]
    first = answer_and_restore(sites, request)
    sites.learners["c0"].seed = 99  # as if training were not repeatable
    if stage == "confirm":
        request = edited(request, survivors=field(request, "survivors")[:-1])
    for _ in range(2):
        second = sites.clients["c0"].handle(request)
        assert second != first
        assert statement(second, sites.manifest).kind == ("stop" if witnessed else stage)
        assert isinstance(sites.clients["c0"].error, refusals.SetBack) == witnessed
        sites.restart("c0")


@pytest.mark.parametrize("scheme", ["mask", "ckks"])
def test_a_restored_folder_gives_no_second_try_with_another_sum(scheme, tmp_path):
    sites = Sites(tmp_path, Aggregation(scheme=scheme), witnessed=True)
    request = sites.until(1, "upload")["c0"]
    assert statement(answer_and_restore(sites, with_other_sum(request)), sites.manifest).kind == "stop"
    sites.clients["c0"].handle(request)
    assert isinstance(sites.clients["c0"].error, refusals.SetBack)
    assert sites.learners["c0"].totals == []


def test_a_witness_stays_where_it_is_when_the_working_directory_changes(tmp_path, monkeypatch):
    sites = Sites(tmp_path, Aggregation())
    monkeypatch.chdir(tmp_path)
    client = ProtocolClient(
        sites.manifest, sites.identities["c0"], Summer(0), folder=None, witness=Path("sent")
    )
    monkeypatch.chdir(tmp_path / "coordinator")
    client.handle(sites.coordinator.requests()["c0"])
    assert client.error is None


def test_a_restored_folder_that_repeats_itself_goes_on(tmp_path):
    sites = Sites(tmp_path, Aggregation(), witnessed=True)
    answer_and_restore(sites, sites.until(1, "upload")["c0"])
    sites.until()
    assert sites.clients["c0"].done


def test_a_witness_inside_the_folder_or_of_another_kind_is_refused(tmp_path):
    Ledger(tmp_path / "ledger", Policy(1.0)).close()
    for path, cause in (("run/sent", "must lie outside"), ("ledger", "not a securefed witness")):
        with pytest.raises(InputError, match=cause):
            Witness(tmp_path / path, tmp_path / "run")


def test_an_upload_is_charged_once_and_before_it_leaves(tmp_path, monkeypatch):
    sites = private_sites(tmp_path)
    request = sites.until(1, "upload")["c0"]

    def die(*_):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Ledger, "charge", die)
        sites.clients["c0"].handle(request)
    for _ in range(2):
        sites.restart("c0")
        sites.clients["c0"].handle(request)
        assert [entry.round for entry in sites.ledger("c0").entries()] == [0, 1]
    sites.until()
    assert sites.clients["c0"].charges == [PRIVATE.charge] * 3


def test_nothing_leaves_past_the_cap_or_without_a_charge(tmp_path):
    sites = private_sites(tmp_path, cap=0.01)
    request = sites.until(0, "upload")["c0"]
    for _ in range(2):
        assert statement(sites.clients["c0"].handle(request), sites.manifest).kind == "stop"
        assert "above its cap" in str(sites.clients["c0"].error)
        sites.restart("c0")
    with pytest.raises(InputError, match="without a charge"):
        sites.build("c1", Summer(1))


def test_a_finished_client_keeps_no_key_of_the_run(tmp_path):
    sites = Sites(tmp_path, Aggregation(scheme="ckks"))
    sites.until(1, "upload")
    client = sites.clients["c0"]
    secrets = client._memory.secret, client._memory.group_key
    sites.until()  # and the client stays open, as it does in a service or when it is killed
    stored = b"".join(path.read_bytes() for path in client_folder(tmp_path, "c0").iterdir())
    assert not any(secret in stored for secret in secrets)
    client.handle(b"junk")  # emptying the log must not look like a second process
    assert isinstance(client.error, refusals.Malformed)


def test_a_folder_of_another_plan_or_kind_is_refused(tmp_path):
    sites = Sites(tmp_path, Aggregation())
    other = Manifest(Aggregation(colluders=0), {name: own.public for name, own in sites.identities.items()})
    with pytest.raises(InputError, match=r"rules\.colluders is 0 here and 1 there"):
        ProtocolCoordinator(other, folder=tmp_path / "coordinator")
    with pytest.raises(InputError, match="earlier run"):
        simulate(Aggregation(), summers(4), plan=b"{}", folder=tmp_path)
    (tmp_path / "transcript.sqlite").write_text("not a database, but long enough to be taken for one")
    with pytest.raises(InputError, match="not a database"):
        ProtocolCoordinator(other, folder=tmp_path)
