"""Large messages over slow and dying lines, on loopback and with the limits scaled down."""

import asyncio.constants
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import httpx
import numpy as np
import pytest
from deployments import DEADLINE, wait_until
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.proto.node_pb2 import Node
from flwr.server.superlink.linkstate import in_memory_linkstate
from flwr.supercore.corestate import in_memory_corestate
from flwr.supercore.date import now
from flwr.superlink.routers.fleet import node_auth
from flwr.supernode import node_auth_http_interceptor
from slow_lines import Line, open_hub, run_with_a_slow_site
from summing import true_sum

from securefed.crypto.identity import Identity
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.learner import Query, Segment
from securefed.transport import pace
from securefed.transport.flower import adapter, envelope, gate, relay, supernode
from securefed.transport.flower.supernode import Connection, Disconnected

RATE = 2e6  # bytes a second
LARGE = secrets.token_bytes(20_000_000)  # ten seconds' worth


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Every limit in time is four seconds or less, and no heartbeat of the site gets through."""
    monkeypatch.setattr(pace, "STALL_SECONDS", 4.0)
    monkeypatch.setattr(asyncio.constants, "SSL_SHUTDOWN_TIMEOUT", 0.5)
    monkeypatch.setattr(node_auth, "TIMESTAMP_TOLERANCE", 4 - node_auth.SYSTEM_TIME_TOLERANCE)
    monkeypatch.setattr(in_memory_linkstate, "HEARTBEAT_PATIENCE", 0.4)  # of 10 s, for a node
    monkeypatch.setattr(in_memory_corestate, "HEARTBEAT_DEFAULT_INTERVAL", 2)  # twice, for Flower's run
    monkeypatch.setattr(relay, "RUN_HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(supernode, "HEARTBEAT_SECONDS", DEADLINE)
    member = Identity.generate()
    with open_hub(tmp_path, {"plant": member.public}) as hub:
        hub.connect = lambda address=hub.address: Connection(address, member, hub.key)
        yield hub


def exchange(hub, line, request, reply):
    """What the site was asked."""
    asked = []
    with hub.connect(line.address) as connection:
        hub.link.offer({"plant": request})
        connection.exchange(lambda request: asked.append(request) or reply)
    return asked


def test_an_upload_outlasts_the_time_out_its_signature_and_the_heartbeats(hub):
    with Line(hub.address, RATE) as line, ThreadPoolExecutor() as site:
        upload = site.submit(exchange, hub, line, b"upload", LARGE)
        wait_until(lambda: upload.done() or line.carried["up"] > 0.6 * len(LARGE))
        connected = hub.link.connected()
        upload.result()
    assert connected == {"plant"}
    assert hub.link.collect(0) == [("plant", LARGE)]


def test_a_download_outlasts_the_servers_limit_on_idle_connections(hub):
    with Line(hub.address, RATE) as line:
        assert exchange(hub, line, LARGE, b"thanks") == [LARGE]
    assert hub.link.collect(0) == [("plant", b"thanks")]


@pytest.mark.parametrize(("request_", "reply"), [(b"upload", LARGE), (LARGE, b"")], ids=["up", "down"])
def test_both_ends_give_up_a_dead_line_and_the_next_try_succeeds(hub, request_, reply):
    with Line(hub.address, 10 * RATE, dies_after=10**6) as line:
        with pytest.raises(Disconnected, match="cannot be reached"):
            exchange(hub, line, request_, reply)
        wait_until(lambda: not hub.link.transferring())
        assert hub.link.collect(0) == []
        line.dies_after = 10**9
        assert exchange(hub, line, request_, reply) == [request_]
    assert hub.link.collect(0) == [("plant", reply)]


@pytest.mark.parametrize(("request_", "reply"), [(b"upload", LARGE), (LARGE, b"")], ids=["up", "down"])
def test_a_transfer_below_the_least_rate_is_given_up(hub, monkeypatch, request_, reply):
    monkeypatch.setattr(pace, "LEAST_RATE", 100 * RATE)
    with Line(hub.address, RATE) as line, pytest.raises(Disconnected):
        exchange(hub, line, request_, reply)
    assert hub.link.collect(0) == []


def push(connection, node):
    request = PushMessagesRequest(node=Node(node_id=node))
    with pytest.raises(httpx.HTTPStatusError) as caught:
        connection._fleet._api.PushMessages(request)
    return caught.value.response.status_code


def test_an_upload_needs_a_fresh_signature_of_its_own_node(hub, monkeypatch):
    with hub.connect() as connection:
        own = connection._fleet.node.node_id
        assert push(connection, own) == 500  # let in, and found to be empty
        assert push(connection, own + 1) == 401
        monkeypatch.setattr(gate, "_read", None)  # the body is not read
        monkeypatch.setattr(node_auth_http_interceptor, "now", lambda: now() - timedelta(seconds=5))
        assert push(connection, own) == 401


def test_a_signed_request_is_not_taken_twice(hub, monkeypatch):
    monkeypatch.setattr(node_auth, "TIMESTAMP_TOLERANCE", DEADLINE)
    with hub.connect() as connection:
        http, sent = connection._fleet.http, []
        http.event_hooks["request"].append(sent.append)
        hub.link.offer({"plant": b"ping"})
        connection.exchange(bytes.upper)
        assert [http.send(request).status_code for request in list(sent)] == [401, 401]


def test_a_strangers_upload_is_cut_off_unread(hub):
    sent = []

    def body():
        for piece in pace.pieces(LARGE * 5):
            sent.append(len(piece))
            yield piece

    headers = {"content-length": str(5 * len(LARGE))}
    with suppress(httpx.TransportError):
        url = f"https://{hub.address}{gate.PUSH}"
        httpx.post(url, content=body(), headers=headers, verify=supernode.client_context(hub.key))
    assert 0 < sum(sent) < 2 * len(LARGE)


def test_a_large_payload_travels_in_records_that_a_stock_supernode_can_send_in_time():
    message = adapter.question(LARGE, 1, 2)
    assert max(len(record["bytes"]) for record in message.content.values()) == 2**19
    assert envelope.payload_of(message) == LARGE
    del message.content["securefed-1"]
    assert envelope.payload_of(message) is None


@pytest.mark.parametrize("dropouts", [0, 1])
def test_a_slow_site_counts_in_the_sum_and_no_message_travels_twice(tmp_path, dropouts):
    """Its upload and its download each take twice the coordinator's patience."""
    rules, words = Aggregation(dropouts=dropouts, accept_exposure=True), 1_500_000
    query = Query("step", (Segment(words, 4.0),))
    sites, line = run_with_a_slow_site(tmp_path, rules, words, patience=2, rounds=1, query=query)
    assert np.array_equal(sites.learners["c0"].totals[0], true_sum(sites.learners, 0))
    assert sites.clients["c0"].done
    assert [round(size / (4 * words), 1) for size in line.carried.values()] == [1, 1]
