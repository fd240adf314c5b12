"""Who gets through to the SuperLink, and what a site lets a coordinator do. All on loopback."""

import hashlib
import ssl
import threading
import time
from base64 import b64encode
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest
from deployments import DEADLINE, free_port
from fastapi import Response
from fastapi.testclient import TestClient
from flwr.app import Message
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest, RegisterNodeFleetRequest
from flwr.supercore.fab import Fab
from flwr.supercore.primitives.asymmetric import generate_key_pairs, public_key_to_bytes
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from flwr.superlink.main import create_app
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from slow_lines import open_hub

from securefed.crypto.identity import Identity
from securefed.errors import InputError
from securefed.transport.flower import adapter, envelope, gate, relay, supernode
from securefed.transport.flower.superlink import superlink
from securefed.transport.flower.supernode import Connection, Disconnected
from securefed.transport.flower.tls import client_context

PROTOBUF = {"content-type": "application/protobuf"}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    key_file, port = tmp_path_factory.mktemp("hub") / "identity.pem", free_port()
    own, member, address = Identity.generate(), Identity.generate(), f"127.0.0.1:{port}"
    own.save(key_file)
    with superlink({"plant": member.public}, key_file, "127.0.0.1", port) as link:
        yield SimpleNamespace(
            link=link,
            state=link.fleet._state,
            key=own.public,
            member=member,
            address=address,
            connect=lambda: Connection(address, member, own.public),
        )


@contextmanager
def node_client(hub, vouch=None):
    """Flower's own client with a fresh node key, for which `vouch` may give a word."""
    private, public = generate_key_pairs()
    key, signer = public_key_to_bytes(public), NodeAuthHttpInterceptor(private, public)
    with FleetHttpClient(
        f"https://{hub.address}", interceptors=[signer], verify=client_context(hub.key)
    ) as fleet:
        if vouch:
            fleet._client.headers[envelope.MEMBER_HEADER] = b64encode(vouch(key)).decode()
        yield fleet, ActivateNodeRequest(public_key=key, heartbeat_interval=10)


def round_trip(hub, connection, request=b"ping"):
    hub.link.offer({"plant": request})
    connection.exchange(bytes.upper)
    return hub.link.collect(DEADLINE)


def test_only_five_fleet_routes_exist_even_for_a_member(hub):
    routes = [path for _, path in PROTOBUF_REQUEST_TYPES if path not in gate.ROUTES]
    assert {"/v1/control/start-run", "/v1/control/register-node", "/v1/fleet/get-fab"} < set(routes)
    routes += ["/docs", "/openapi.json", "/health", "/v1/fleet/pull-messages/%2e%2e/%2e%2e/control/list-runs"]
    with hub.connect() as connection, httpx.Client(verify=client_context(hub.key)) as stranger:
        for http in (stranger, connection._fleet.http):
            answers = {
                http.post(f"https://{hub.address}{path}", headers=PROTOBUF).status_code for path in routes
            }
            assert answers == {404}
        with pytest.raises(httpx.HTTPStatusError, match="404"):
            request = ActivateNodeRequest()
            connection._fleet._api._unary_unary(
                path="/v1/control/list-runs", rpc_method="", request=request, response_type=type(request)
            )


def test_behind_the_gate_is_no_control_api_but_flowers_node_authentication(hub, monkeypatch):
    control = "/v1/control/list-runs"
    assert TestClient(create_app()).post(control, headers=PROTOBUF).status_code == 200  # a stock SuperLink

    monkeypatch.setattr(gate.Gate, "__call__", lambda self, *call: self._relay.fleet.app(*call))
    with httpx.Client(base_url=f"https://{hub.address}", verify=client_context(hub.key)) as stranger:
        assert stranger.post(control, headers=PROTOBUF).status_code == 404
        assert stranger.post(gate.PULL, headers=PROTOBUF).status_code == 401
    with node_client(hub) as (fleet, request), pytest.raises(httpx.HTTPStatusError):
        fleet.RegisterNode(RegisterNodeFleetRequest(public_key=request.public_key))


def test_an_unlisted_node_is_refused_and_not_registered(hub):
    nodes, other = len(hub.state.get_node_info()), Identity.generate()
    with pytest.raises(InputError, match="does not list this key"), Connection(hub.address, other, hub.key):
        pass
    for vouch in (
        None,
        lambda key: hub.member.public.key + envelope.vouch(other, hub.key.key, key)[32:],
        lambda key: envelope.vouch(hub.member, hub.key.key, b"another node's key"),
        lambda key: envelope.vouch(hub.member, other.public.key, key),  # given to another coordinator
    ):
        with node_client(hub, vouch) as (fleet, request), pytest.raises(httpx.HTTPStatusError, match="403"):
            fleet.ActivateNode(request)
    assert len(hub.state.get_node_info()) == nodes


def test_a_members_public_headers_do_not_open_its_requests(hub):
    with hub.connect() as connection, httpx.Client(verify=client_context(hub.key)) as stranger:
        headers = {
            envelope.MEMBER_HEADER: connection._fleet.http.headers[envelope.MEMBER_HEADER],
            "flwr-public-key": b64encode(connection._fleet.key).decode(),
        }
        body = PullMessagesRequest(node=connection._fleet.node).SerializeToString()
        url = f"https://{hub.address}{gate.PULL}"
        assert stranger.post(url, headers=headers | PROTOBUF, content=body).status_code == 401
        assert stranger.post(url, headers=headers | PROTOBUF, content=bytes(5000)).status_code == 413


def test_a_site_refuses_a_server_without_the_plans_key_and_old_tls(hub):
    with (
        pytest.raises(InputError, match="does not hold the key"),
        Connection(hub.address, hub.member, Identity.generate().public),
    ):
        pass
    old = client_context(hub.key)
    old.minimum_version = old.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"https://{hub.address}/", verify=old)


@pytest.mark.parametrize("message_type", ["train", "query", "system"])
def test_a_foreign_app_is_neither_fetched_nor_answered(hub, monkeypatch, message_type):
    """This coordinator has opened every route, and its run has an app for nodes to fetch."""
    routes, handled, admit, fab = [], [], gate.Gate._admit, b"an app"

    question = adapter.question

    def foreign(*arguments):
        message = question(*arguments)
        message.metadata.message_type = message_type
        hub.state.run_ids[message.metadata.run_id].run.fab_hash = hub.state.store_fab(
            Fab(hashlib.sha256(fab).hexdigest(), fab, {})
        )
        return message

    def watch(self, request):
        routes.append(request.url.path)
        return admit(self, request)

    monkeypatch.setattr(gate, "ROUTES", [path for _, path in PROTOBUF_REQUEST_TYPES])
    monkeypatch.setattr(gate.Gate, "_admit", watch)
    monkeypatch.setattr(adapter, "question", foreign)
    with hub.connect() as connection:
        hub.link.offer({"plant": b"train on this"})
        connection.exchange(handled.append)
    assert hub.link.collect(DEADLINE) == [("plant", b"")]
    assert not handled
    assert [route.removeprefix("/v1/fleet/") for route in routes if "heartbeat" not in route] == [
        "activate-node",
        "pull-messages",
        "push-messages",
        "deactivate-node",
    ]


@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [
        (307, {"location": "/elsewhere"}, "HTTP status 307"),
        (200, {"content-encoding": "gzip"}, "not a Flower message"),
        (200, {"content-length": str(2**31)}, "not a Flower message"),
    ],
)
def test_a_site_follows_no_redirect_and_reads_no_unbounded_body(hub, monkeypatch, status, headers, words):
    monkeypatch.setattr(gate.Gate, "__call__", lambda _, *call: Response(b"", status, headers)(*call))
    with pytest.raises(Disconnected, match=words), hub.connect():
        pass


def test_a_request_is_delivered_until_it_is_answered(hub):
    with hub.connect() as dead:
        hub.link.offer({"plant": b"ping"})
        with pytest.raises(ZeroDivisionError):
            dead.exchange(lambda _: 1 / 0)
        with hub.connect() as restarted:  # at once, while Flower still counts the old node as online
            restarted.exchange(bytes.upper)
            assert hub.link.collect(DEADLINE) == [("plant", b"PING")]
            assert not hub.link.is_asked("plant")
            with pytest.raises(Disconnected):
                dead.exchange(bytes.upper)


def test_a_reply_is_taken_before_the_site_hears_so_and_pulls_again(hub, monkeypatch):
    take_reply = hub.link.take_reply
    monkeypatch.setattr(hub.link, "take_reply", lambda name: time.sleep(0.2) or take_reply(name))
    with hub.connect() as connection:
        hub.link.offer({"plant": b"ping"})
        connection.exchange(bytes.upper)
        assert hub.link.collect(0) == [("plant", b"PING")]


def test_a_late_reply_withdraws_a_request_that_was_written_without_it(hub, monkeypatch):
    monkeypatch.setattr(relay, "LONG_POLL_SECONDS", 0.01)
    with hub.connect() as connection:
        hub.link.offer({"plant": b"old"})
        connection.exchange(lambda request: hub.link.offer({"plant": b"outdated"}) or request)
        connection.exchange(pytest.fail)
        assert hub.link.collect(DEADLINE) == [("plant", b"old")]
        assert not hub.link.is_asked("plant")
        assert round_trip(hub, connection, b"new") == [("plant", b"NEW")]


def test_large_messages_pass_and_leave_nothing_behind_even_after_flower_ended_its_run(hub):
    with hub.connect() as connection:
        assert hub.link.connected() == {"plant"}
        hub.state.stop_run(hub.link.fleet._run)
        assert round_trip(hub, connection, b"x" * 2**23) == [("plant", b"X" * 2**23)]
    assert hub.link.connected() == set()
    assert hub.state.num_message_ins() == hub.state.num_message_res() == 0
    assert len(hub.state.object_store) == len(hub.state._object_push_sessions) == 0


def test_a_waiting_site_hears_which_other_members_hold_up_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(relay, "LONG_POLL_SECONDS", 0.01)
    members = {name: Identity.generate() for name in "abc"}
    with (
        open_hub(tmp_path, {name: own.public for name, own in members.items()}) as hub,
        Connection(hub.address, members["b"], hub.key) as connection,
    ):
        for stopped, places in (("abc", {0, 2}), ("b", set()), ("c", {2}), ("", set())):
            hub.link.announce(stopped)
            connection.exchange(pytest.fail)
            assert connection.stopped == places


def test_a_busy_site_keeps_beating(hub, monkeypatch):
    beaten, acknowledge = threading.Event(), hub.state.acknowledge_node_heartbeat
    monkeypatch.setattr(supernode, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(
        hub.state, "acknowledge_node_heartbeat", lambda *node: beaten.set() or acknowledge(*node)
    )
    with hub.connect():
        assert beaten.wait(DEADLINE)


def test_only_bytes_in_securefeds_own_record_are_a_payload():
    message = adapter.question(b"request", 1, 2)
    assert envelope.payload_of(Message(envelope.content(b"reply"), reply_to=message)) == b"reply"
    assert envelope.payload_of(envelope.refusal(message)) is None
    message.content.config_records[envelope.ACTION]["bytes"] = "text"
    assert envelope.payload_of(message) is None
