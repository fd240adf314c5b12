"""A run that is over leaves no key, in its client's memory or in the bytes of its files."""

import gc
from contextlib import closing
from types import FunctionType, ModuleType

import msgpack
import pytest
from summing import Sites, Summer, reach, summers

from securefed.audit.drill_stage import with_other_sum
from securefed.crypto.hybrid import HybridKey
from securefed.files import client_folder
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.refusals import Ended
from securefed.protocol.store import CLIENT_FILE, Store
from securefed.transport.inprocess import Simulation

SCHEMES = pytest.mark.parametrize(
    "rules",
    [Aggregation(), Aggregation(dropouts=1, accept_exposure=True), Aggregation(scheme="ckks")],
    ids=str,
)


def keys_of(client):
    memory = client._memory
    return {
        memory.secret,
        memory.round_secret,
        memory.key_seed,
        memory.group_key,
        *memory.pair_secrets.values(),
    } - {b""}


def keys_until(sites, round, stage):
    """Every key that the first client has had on the way."""
    keys = set()
    while (sites.coordinator.round, sites.coordinator.stage) != (round, stage):
        for name, request in sites.coordinator.requests().items():
            sites.coordinator.receive(sites.clients[name].handle(request))
        keys |= keys_of(sites.clients["c0"])
    return keys


def on_disk(sites, keys):
    stored = b"".join(path.read_bytes() for path in client_folder(sites.folder, "c0").iterdir())
    return sum(key in stored for key in keys)


def in_memory(client, keys):
    seen, waiting, found = set(), [client], 0
    while waiting:
        thing = waiting.pop()
        if id(thing) in seen or isinstance(thing, type | ModuleType | FunctionType):
            continue
        seen.add(id(thing))
        found += isinstance(thing, HybridKey) or (isinstance(thing, bytes) and thing[:256] in keys)
        # The frames of a kept error are followed as far as they are the library's.
        if not hasattr(thing, "f_globals") or thing.f_globals["__name__"].startswith("securefed."):
            waiting += gc.get_referents(thing)
    return found


@SCHEMES
@pytest.mark.parametrize("finished", [False, True])
def test_a_run_that_is_over_keeps_no_key(rules, finished, tmp_path):
    sites = Sites(tmp_path, rules, rounds=12)
    keys, client = keys_until(sites, 10, "upload"), sites.clients["c0"]
    assert on_disk(sites, keys)
    assert in_memory(client, keys)
    if finished:
        keys |= keys_until(sites, 12, "finish")
        sites.until()
    else:
        request = sites.coordinator.requests()["c0"]
        client.handle(request)
        keys |= keys_of(client)
        client.handle(with_other_sum(request))
        assert isinstance(client.error, Ended)
    assert (on_disk(sites, keys), in_memory(client, keys)) == (0, 0)


def test_a_running_clients_files_hold_no_secret_of_an_earlier_rounds_noise(tmp_path):
    sites, secrets = Sites(tmp_path, Aggregation(), rounds=12), []
    for round in range(1, 12):
        sites.until(round, "upload")
        secrets.append(sites.clients["c0"]._memory.round_secret)
    assert (on_disk(sites, secrets[:-1]), on_disk(sites, secrets[-1:])) == (0, 1)


def test_a_closed_ckks_client_keeps_no_product_of_a_key():
    with Simulation(Aggregation(scheme="ckks"), summers(3)) as simulation:
        reach(simulation, "upload", round=1)
        (opening,) = simulation.clients["c0"]._scheme._openings.values()
        assert opening.base is None
    assert not simulation.clients["c0"]._scheme._openings


@SCHEMES
def test_a_sum_that_fails_its_check_leaves_no_key_in_its_error(rules, tmp_path):
    sites = Sites(tmp_path, rules)
    keys, client = keys_until(sites, 1, "upload"), sites.clients["c0"]
    client.handle(with_other_sum(sites.coordinator.requests()["c0"], lambda honest: honest[::-1]))
    assert isinstance(client.error, Ended)
    assert (on_disk(sites, keys), in_memory(client, keys)) == (0, 0)


@SCHEMES
def test_a_folder_that_ended_with_its_keys_loses_them_when_it_is_opened(rules, tmp_path):
    sites = Sites(tmp_path, rules)
    keys = keys_until(sites, 1, "upload")
    sites.clients["c0"].close()
    with closing(Store(client_folder(tmp_path, "c0") / CLIENT_FILE, sites.manifest, durable=True)) as store:
        memory = msgpack.unpackb(store["memory"], strict_map_key=False)
        store.put("memory", msgpack.packb(memory | {"ended": ["Fork", "shown two sums"]}))
        store.commit()
    assert on_disk(sites, keys)
    sites.restart("c0")
    assert (on_disk(sites, keys), in_memory(sites.clients["c0"], keys)) == (0, 0)
    sites.clients["c0"].handle(sites.coordinator.requests()["c0"])
    assert str(sites.clients["c0"].error) == "shown two sums"


@pytest.mark.parametrize("fails", [False, True])
def test_a_client_without_a_folder_keeps_no_key_once_it_is_closed_or_has_failed(fails, monkeypatch):
    simulation = Simulation(Aggregation(), summers(3))
    reach(simulation, "upload", round=1)
    keys = keys_of(client := simulation.clients["c0"])
    if fails:
        monkeypatch.setattr(Summer, "contribute", lambda _: 1 / 0)
        client.handle(simulation.coordinator.requests()["c0"])
    else:
        client.close()
    assert in_memory(client, keys) == 0
