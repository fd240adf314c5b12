"""A client and its ledger, used from several threads and from asyncio."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from summing import Sites, Summer, statement

from securefed.dp.events import Gaussian
from securefed.dp.ledger import Ledger, Policy
from securefed.errors import RunError
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.client import ProtocolClient
from securefed.protocol.learner import Query, Segment

PRIVATE = Query("step", (Segment(5, 4.0),), Gaussian(50.0), 1.0, distributed=True)


@pytest.mark.parametrize("name", ["ledger", None])
def test_threads_that_share_a_ledger_lose_no_charge_and_count_none_twice(tmp_path, name):
    shared, alone = Ledger(name and tmp_path / name, Policy(8)), Ledger(None, Policy(8))

    def work(round):
        shared.charge(b"run", round // 2, PRIVATE.charge)
        return shared.epsilon(), shared.entries()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(100)))
    alone.charge(b"run", 0, Gaussian(50.0, steps=50))
    assert (len(shared.entries()), shared.epsilon()) == (50, alone.epsilon())


def test_asyncio_may_deliver_every_request_twice_at_once(tmp_path):
    sites = Sites(
        tmp_path, Aggregation(), ledger=lambda name: Ledger(tmp_path / name, Policy(8)), query=PRIVATE
    )

    async def drive():
        while requests := list(sites.coordinator.requests().items()):
            calls = (asyncio.to_thread(sites.clients[name].handle, request) for name, request in requests * 2)
            for reply in await asyncio.gather(*calls):
                sites.coordinator.receive(reply)
        await asyncio.gather(*(asyncio.to_thread(own.close) for own in [*sites.clients.values()] * 2))

    asyncio.run(drive())
    assert np.array_equal(sites.learners["c0"].totals, sites.learners["c3"].totals)
    assert (sites.clients["c0"].done, len(sites.ledger("c0").entries())) == (True, 3)


def test_close_waits_for_the_step_under_way(tmp_path, monkeypatch):
    sites = Sites(tmp_path, Aggregation())
    request, client, contribute = sites.until(1, "upload")["c0"], sites.clients["c0"], Summer.contribute
    closer = threading.Thread(target=client.close)

    def interrupted(learner):
        closer.start()
        closer.join(0.2)
        return contribute(learner)

    monkeypatch.setattr(Summer, "contribute", interrupted)
    assert statement(client.handle(request), sites.manifest).kind == "upload"
    closer.join()
    client.handle(request)
    assert str(client.error) == "this client is closed"


def test_on_round_may_read_the_client_from_any_thread_and_not_drive_it(tmp_path):
    sites, seen = Sites(tmp_path, Aggregation()), []

    def look():
        return client.round, client.done, client.ended, client.forced, client.run is None

    def on_round(*_):
        with ThreadPoolExecutor(1) as pool:
            seen.extend([look(), pool.submit(look).result()])
        for call in (client.close, lambda: client.handle(b"")):
            with pytest.raises(RunError, match="inside its own on_round"):
                call()

    client = ProtocolClient(sites.manifest, sites.identities["c0"], Summer(0), folder=None, on_round=on_round)
    sites.clients["c0"] = client
    sites.until()
    assert seen == [(round, False, None, 0, False) for round in (1, 1, 2, 2, 3, 3)]
