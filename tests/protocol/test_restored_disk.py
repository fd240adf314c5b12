"""A site whose folder, witness and ledger are all set back sends the same upload or none."""

import shutil

import numpy as np
import pytest
import torch
from summing import Sites, payload, statement

import securefed
from securefed.audit.drill_stage import edited, last_total
from securefed.dp.events import Gaussian
from securefed.dp.noise import Noise
from securefed.dp.sampling import AssetRandomness
from securefed.files import client_folder
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.learner import Query, Segment
from securefed.protocol.refusals import SetBack

PRIVATE = Query("step", (Segment(500, 4.0),), Gaussian(1.0), clip=1.0, distributed=True)


def backed_up(sites):
    """Back up the first client, and give the function that restores it."""
    folder, backup = client_folder(sites.folder, "c0"), sites.folder / "backup"
    shutil.copytree(folder, backup)

    def restore():
        sites.clients.pop("c0").close()
        shutil.rmtree(folder)
        shutil.copytree(backup, folder)
        sites.restart("c0")
        return sites.clients["c0"]

    return restore


@pytest.mark.parametrize("scheme", ["mask", "ckks"])
def test_it_repeats_every_later_message(scheme, tmp_path):
    sites, exchanged = Sites(tmp_path, Aggregation(scheme=scheme), query=PRIVATE), []
    sites.until(0, "group")
    restore = backed_up(sites)
    while requests := sites.coordinator.requests():
        replies = {name: sites.clients[name].handle(request) for name, request in requests.items()}
        exchanged.append((requests["c0"], replies["c0"]))
        for reply in replies.values():
            sites.coordinator.receive(reply)
    client = restore()
    assert [client.handle(request) for request, _ in exchanged] == [reply for _, reply in exchanged]


@pytest.mark.parametrize("dropouts", [0, 1])
def test_it_cannot_be_made_to_skip_a_round_that_it_took_part_in(dropouts, tmp_path):
    sites = Sites(tmp_path, Aggregation(dropouts=dropouts), query=PRIVATE)
    first = last_total(sites.until(1, "upload")["c0"])
    restore = backed_up(sites)
    request = sites.until(2, "upload")["c0"]
    sites.clients["c0"].handle(request)
    second, client = last_total(request), restore()
    reply = client.handle(edited(request, first + second, totals=[len(first), len(second)]))
    assert statement(reply, sites.manifest).kind == "stop"
    assert isinstance(client.ended, SetBack)


def test_set_back_to_before_its_capsules_it_uploads_nothing(tmp_path):
    sites = Sites(tmp_path, Aggregation())
    setup = sites.until(0, "setup")["c0"]
    restore = backed_up(sites)
    group, client = sites.until(0, "group")["c0"], restore()
    client.handle(setup)
    client.handle(group)
    assert isinstance(client.ended, SetBack)


def test_a_later_copy_of_the_folder_does_not_give_the_keys_of_earlier_noise(tmp_path):
    sites, keys = Sites(tmp_path, Aggregation(), query=PRIVATE), set()
    for round in (1, 2, 3):
        sites.until(round, "upload")
        keys.add(sites.clients["c0"]._session.round_key(b"noise", bytes(32)))
    assert len(keys) == 3


def test_another_vector_gets_other_noise(tmp_path):
    """Under the same noise, the two uploads would show the exact difference of the vectors."""
    sites = Sites(tmp_path, Aggregation(), query=PRIVATE)
    request = sites.until(0, "upload")["c0"]
    restore, noises = backed_up(sites), []
    for seed in (0, 1):
        client = restore()
        sites.learners["c0"].seed = seed
        words = np.frombuffer(payload(client.handle(request)), np.int32, 500)
        step = 2.0 ** client._replica.release.layout.grids[0].exponent
        noises.append(words - (sites.learners["c0"].sent[0] / step).astype(np.int32))
    assert np.std((noises[0] - noises[1]) * step) == pytest.approx((2 / 3) ** 0.5, rel=0.2)


@pytest.mark.parametrize("unbound", [None, Noise, AssetRandomness])
@pytest.mark.parametrize("options", [{"personal": ["1"]}, {"local_steps": 2}], ids=str)
def test_a_private_learner_repeats_its_sample_and_its_own_noise(options, unbound, tmp_path, monkeypatch):
    if unbound:
        monkeypatch.setattr(unbound, "bind", lambda *_: None)
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))
    data = [(torch.randn(5, 3), torch.randn(5, 1)) for _ in range(30)]
    identities = {name: securefed.Identity.generate() for name in "abc"}
    members = {name: own.public for name, own in identities.items()}
    agreement = securefed.Agreement.draft(
        module, members, epsilon=3, assets=90, rounds=3, sampling_rate=0.5, **options
    )

    def client(name, disk):
        files = {"folder": tmp_path / disk / "run", "witness": tmp_path / disk / "witness"}
        loss = torch.nn.MSELoss()
        return securefed.Client(agreement, identities[name], module, loss, data, allow=["no-ledger"], **files)

    clients, coordinator, exchanged = {n: client(n, n) for n in "abc"}, securefed.Coordinator(agreement), []
    while requests := coordinator.requests():
        if (coordinator.round, coordinator.stage) == (0, "upload"):
            shutil.copytree(tmp_path / "a", tmp_path / "backup")
        replies = {name: clients[name].handle(request) for name, request in requests.items()}
        exchanged += [(requests["a"], replies["a"])] * (coordinator.stage == "upload")
        for reply in replies.values():
            coordinator.receive(reply)
    restored = client("a", "backup")
    assert all(restored.handle(request) == reply for request, reply in exchanged) == (unbound is None)
