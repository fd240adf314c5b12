"""Whole runs over Flower with TLS on loopback, each party in its own process."""

import shutil
import signal
from contextlib import ExitStack
from itertools import count

import pytest
from deployments import Deployment, Party
from small_fleets import same_tensors

import securefed
from securefed.cli.main import execute
from securefed.deployment.journal import Status
from securefed.deployment.site import Site
from securefed.deployment.status import status
from securefed.files import client_folder
from securefed.protocol.transcript import Transcript

KILLED = -signal.SIGKILL


@pytest.fixture
def start(tmp_path):
    parties, numbers = [], count()

    def start(deployment, name, *more, plan=None, **options):
        command = ["serve", "--listen", deployment.address] if name == "hub" else ["join"]
        arguments = [*command, plan or deployment.plan, deployment.root / name, *more]
        parties.append(Party(tmp_path / f"{next(numbers)}.log", *arguments, **options))
        return parties[-1]

    yield start
    for party in parties:
        party.end()


def assert_as_in_process(deployment):
    expected = securefed.run(deployment.plan)
    transcript = Transcript(deployment.folder("hub") / "coordinator")
    assert transcript.verify().closed
    for name in deployment.names:
        assert same_tensors(deployment.model(name), expected.predictors[name].learnt)
        assert not transcript.compare(client_folder(deployment.folder(name), name)).differing
    return expected


def test_a_masked_run_outlives_a_killed_site_and_a_killed_coordinator(tmp_path, start, capsys):
    deployment = Deployment(tmp_path, strategy="fedper", rounds=8)
    first, *others = deployment.names
    site = start(deployment, first, killed_in_round=2)
    sites = [start(deployment, name) for name in others]
    hub = start(deployment, "hub", killed_in_round=15)  # in the training, and the site before it

    site.ends_with(KILLED)
    hub.wait_for(f"Round 3, no differential privacy. Waiting: '{first}' is ")
    assert "The run waits" in "".join(status(deployment.folder("hub")))
    assert "Run the same `securefed join` again" in "".join(status(tmp_path / first))
    sites.append(start(deployment, first))

    hub.ends_with(KILLED)
    sites[0].wait_for("cannot be reached")
    for party in (start(deployment, "hub"), *sites):
        party.ends_with(0)

    expected = assert_as_in_process(deployment)
    assert f"Finished after {expected.cost['rounds']} rounds" in "".join(status(tmp_path / "hub"))
    folder = deployment.folder(first)
    assert execute(["predict", str(folder), str(tmp_path / f"{first}-test.csv")]) == 0
    assert capsys.readouterr().out.startswith("asset,time,rul,low,high\nt0,")
    assert "PHM08" in (folder / "report.html").read_text()
    for party in ("hub", first):
        files = [tmp_path / party, *(path for path in (tmp_path / party).rglob("*") if path.is_file())]
        assert [path for path in files if path.stat().st_mode & 0o077] == []
    start(deployment, first).ends_with(0)  # a finished site needs no coordinator


def test_a_lost_run_folder_is_reported_and_no_site_gives_up_its_state(tmp_path, start):
    deployment = Deployment(tmp_path, rounds=4)
    first, *others = deployment.names
    site = start(deployment, first, killed_in_round=2)
    sites, hub = [start(deployment, name) for name in others], start(deployment, "hub")
    site.ends_with(KILLED)
    folder = deployment.folder(first)
    folder.rename(tmp_path / "mislaid")

    start(deployment, first).ends_with(1)
    words = f"'{first}' has lost its run folder. The run cannot go on without it (dropouts = 0)."
    hub.wait_for(words)
    for text in (hub.output, "".join(status(tmp_path / "hub"))):
        assert words in text
        assert "restore nothing from a backup, and start a new run" in text
    for party in sites:
        party.wait_for(f"the coordinator says that '{first}' has stopped. The run cannot go on without it")

    shutil.rmtree(folder)
    (tmp_path / "mislaid").rename(folder)
    for party in (start(deployment, first), *sites, hub):
        party.ends_with(0)
    assert_as_in_process(deployment)
    assert "lost" not in Status.read(deployment.folder("hub")).text


def test_a_ckks_run_goes_on_once_a_differing_plan_is_mended(tmp_path, start):
    deployment = Deployment(tmp_path, aggregation="ckks")
    other_plan = deployment.write_plan(tmp_path / "other.toml", aggregation="ckks", rounds=4)
    hub, odd = start(deployment, "hub"), start(deployment, deployment.names[0], plan=other_plan)

    odd.ends_with(2)
    assert "plan.training.rounds is 4 here and 3 there" in odd.output
    hub.wait_for("the plan of 'plant-0' differs: plan.training.rounds is 3 here and 4 there")
    for party in (*[start(deployment, name) for name in deployment.names], hub):
        party.ends_with(0)
    assert_as_in_process(deployment)
    sent = [Status.read(deployment.folder(name)).uploaded for name in deployment.names]
    assert max(sent) - min(sent) < 5000  # no upload went twice


def test_a_run_starts_without_a_site_which_is_told_so_when_it_comes(tmp_path, start):
    deployment = Deployment(tmp_path, sites=4, allow=(), epsilon=3, dropouts=1, rounds=2)
    late, *others = deployment.names
    with ExitStack() as stack:
        sites = {name: stack.enter_context(deployment.open_site(name)) for name in deployment.names}
        coordinator = stack.enter_context(deployment.open_coordinator()).coordinator
        for _ in ("hello", "setup"):
            for name, request in coordinator.requests().items():
                if (name, coordinator.stage) != (late, "setup"):
                    coordinator.receive(sites[name].handle(request))
        assert sites[late].ledger.reservations()
    sites = [start(deployment, name, killed_in_round=1 if name == others[0] else None) for name in others]
    hub = start(deployment, "hub", "--patience", "0.5")
    hub.wait_for(f"The run began without '{late}'")
    (refused := start(deployment, late)).ends_with(1)
    assert "has begun without this site" in refused.output
    site, home = Site.locate(tmp_path / late)
    assert not site.open_ledger(home).reservations()
    sites[0].ends_with(KILLED)
    for party in (start(deployment, others[0]), *sites[1:]):
        party.ends_with(0)
    assert same_tensors(deployment.model(others[0]), deployment.model(others[1]))


def test_a_private_run_goes_on_without_a_dead_site_which_catches_up_later(tmp_path, start):
    deployment = Deployment(tmp_path, sites=4, allow=(), epsilon=3, dropouts=1, rounds=2)
    last, *others = reversed(deployment.names)
    dying, sites = start(deployment, last, killed_in_round=1), [start(deployment, name) for name in others]
    hub = start(deployment, "hub", "--patience", "2")
    for party in (*sites, hub):
        party.ends_with(0)
    dying.end()
    assert f"Not yet told: '{last}'" in hub.output

    for party in (start(deployment, last), start(deployment, "hub")):
        party.ends_with(0)
    assert "Not yet told" not in Status.read(deployment.folder("hub")).text
    assert same_tensors(deployment.model(last), deployment.model(others[0]))
    declared = Transcript(deployment.folder("hub") / "coordinator").charges()
    assert len(declared[last]) < 2
    for name in deployment.names:
        site, home = Site.locate(tmp_path / name)
        assert len(declared[name]) <= len(site.open_ledger(home).entries()) <= 2
    assert any(len(charges) == 2 for charges in declared.values())
    assert "epsilon 3 of 3 spent" in hub.output
