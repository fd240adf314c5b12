"""What transport/flower/adapter.py assumes of Flower's internals. Run this first after upgrading Flower."""

import ast
import inspect
import ssl
import subprocess
import sys
from datetime import datetime, timedelta
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import httpx
import pytest
from fastapi import HTTPException, Request
from fastapi.testclient import TestClient
from flwr.app import Message

import securefed
from securefed.transport.flower import envelope

SOURCE = Path(securefed.__file__).parent
ADAPTER = SOURCE / "transport" / "flower" / "adapter.py"
PUBLIC = ("flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy")
# The adapter passes these arguments by position.
POSITIONS = {
    "flwr.app:Metadata": "run_id message_id src_node_id dst_node_id reply_to_message_id group_id created_at "
    "ttl message_type",
    "flwr.server.superlink.linkstate:LinkStateFactory": "database federation_manager objectstore_factory",
    "flwr.server.superlink.linkstate:LinkState.create_node": "self owner_aid owner_name public_key "
    "heartbeat_interval",
    "flwr.server.superlink.linkstate:LinkState.create_run": "self fab_id fab_version fab_hash "
    "override_config federation_id federation_config flwr_aid primary_task_type",
    "flwr.supernode.node_auth_http_interceptor:NodeAuthHttpInterceptor": "private_key public_key",
}


def imports_from_flower(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((name.name, None) for name in node.names if name.name.split(".")[0] == "flwr")
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "flwr":
            yield from ((node.module, name.name) for name in node.names)


def find(place):
    try:
        return resolve_name(place)
    except ImportError, AttributeError:
        pytest.fail(f"Flower {version('flwr')} has no {place}: update {ADAPTER.name}", pytrace=False)


def test_only_the_adapter_goes_beyond_flowers_public_api():
    private = {
        path
        for path in SOURCE.rglob("*.py")
        for module, name in imports_from_flower(path)
        if module not in PUBLIC or name not in import_module(module).__all__
    }
    assert private == {ADAPTER}


def test_a_site_loads_none_of_the_superlink():
    script = (
        "import sys, securefed.transport.flower.supernode, securefed.transport.flower.grid\n"
        "server = 'flwr.superlink', 'flwr.server.superlink.linkstate', 'uvicorn'\n"
        "print([name for name in sys.modules if name.startswith(server)])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_every_name_that_the_adapter_uses_exists():
    homes = {}
    for node in ast.walk(tree := ast.parse(ADAPTER.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("flwr"):
            homes |= {name.asname or name.name: f"{node.module}.{name.name}" for name in node.names}
    homes |= dict.fromkeys(["self._state", "state"], "flwr.server.superlink.linkstate.LinkState")
    homes["self._api"] = homes["FleetHttpClient"]
    used = {
        f"{homes[ast.unparse(node.value)]}.{node.attr}"
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in homes and node.attr != "_client"
    }
    assert "flwr.common.constant.TIMESTAMP_HEADER" in used
    for place in sorted({*homes.values(), *used}):
        find(place)


@pytest.mark.parametrize("place", POSITIONS)
def test_positional_arguments_keep_their_places(place):
    expected = POSITIONS[place].split()
    assert list(inspect.signature(find(place)).parameters)[: len(expected)] == expected


@pytest.fixture
def adapter():
    return import_module("securefed.transport.flower.adapter")


@pytest.fixture
def fleet(adapter):
    """An active node and its server, with no network between them. `sent` holds the node's requests."""
    server, client, sent = adapter.FleetServer(), adapter.FleetClient("hub", ssl.create_default_context()), []
    assert isinstance(client.http, httpx.Client), "sites set limits and hooks on Flower's httpx client"
    web = TestClient(server.app)

    def carry(request):
        sent.append(request)
        answer = web.post(request.url.path, headers=dict(request.headers), content=request.content)
        return httpx.Response(answer.status_code, headers=dict(answer.headers), content=answer.content)

    client.http._transport, client.http._mounts = httpx.MockTransport(carry), {}
    node = server.add_node(client.key)
    server.keep_run()
    client.activate()
    return SimpleNamespace(server=server, client=client, node=node, sent=sent, web=web)


def exchange(fleet, request):
    with fleet.server.visit():
        fleet.server.post(fleet.node, request)
        assert fleet.server.take(fleet.node) is None
        message = fleet.client.pull()
    with fleet.server.visit():
        fleet.client.push(Message(envelope.content(envelope.payload_of(message).upper()), reply_to=message))
        return envelope.payload_of(fleet.server.take(fleet.node))


def test_bytes_travel_inside_messages_on_the_routes_that_the_gate_opens(fleet):
    assert fleet.client.pull() is None
    assert exchange(fleet, b"ping") == b"PING"
    fleet.client.beat()
    fleet.client.deactivate()
    routes = import_module("securefed.transport.flower.gate").ROUTES
    assert tuple(dict.fromkeys(request.url.path for request in fleet.sent)) == routes


def test_a_message_can_be_replaced_and_leaves_nothing_behind(fleet):
    fleet.server.post(fleet.node, b"outdated")
    assert exchange(fleet, b"ping") == b"PING"
    state = fleet.server._state
    assert (state.num_message_ins(), state.num_message_res(), len(state.object_store)) == (0, 0, 0)


def test_a_run_lives_on_heartbeats_has_no_app_and_can_be_replaced(fleet):
    state, first = fleet.server._state, fleet.server._run
    fleet.server.keep_run()
    assert [(run.run_id, run.fab_hash) for run in state.get_run_info()] == [(first, "")]
    state.stop_run(first)
    assert exchange(fleet, b"ping") == b"PING"
    assert fleet.server._run != first


def test_a_node_is_online_from_its_heartbeat_until_it_leaves_and_its_key_serves_once(fleet):
    assert fleet.server.online() == {fleet.client.node.node_id} == {fleet.node}
    fleet.client.deactivate()
    assert fleet.server.online() == set()
    fleet.server.keep_node(fleet.node)
    assert fleet.server.online() == {fleet.node}
    fleet.server.remove_node(fleet.node)
    assert fleet.server.online() == set()
    with pytest.raises(ValueError):
        fleet.server.add_node(fleet.client.key)


def test_the_app_has_only_fleet_routes_and_each_needs_the_nodes_own_signature(fleet):
    routes = [path for _, path in find("flwr.supercore.protobuf.translation:PROTOBUF_REQUEST_TYPES")]
    headers = {"content-type": "application/protobuf"}
    answers = {
        (path.startswith("/v1/fleet/"), fleet.web.post(path, headers=headers).status_code) for path in routes
    }
    assert answers == {(True, 401), (False, 404)}
    fleet.client.node.node_id += 1
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        fleet.client.pull()


def test_the_headers_alone_prove_the_key_for_as_long_as_the_gate_remembers_them(adapter, fleet, monkeypatch):
    headers = fleet.sent[0].headers
    assert {adapter.KEY_HEADER, adapter.TIME_HEADER} < set(headers)

    def accepted(age, key=fleet.client.key):
        node_auth = find("flwr.superlink.routers.fleet.node_auth")
        monkeypatch.setattr(node_auth, "now", lambda: signed + timedelta(seconds=age))
        raw = [(name.lower(), value) for name, value in headers.raw]
        try:
            fleet.server.check_signature(Request({"type": "http", "headers": raw}), key)
        except HTTPException:
            return False
        return True

    signed = datetime.fromisoformat(headers[adapter.TIME_HEADER])
    assert accepted(-4.9) and accepted(300), "a site tells its user of these two limits"
    assert not accepted(-5) and not accepted(adapter.SIGNATURE_SECONDS - 5)
    assert not accepted(0, b"another key")


def test_flower_knows_the_variables_that_keep_it_from_calling_home():
    source = "".join(path.read_text() for path in Path(find("flwr:__file__")).parent.rglob("*.py"))
    assert [name for name in securefed.transport.flower.NO_CALLS_HOME if f'"{name}"' not in source] == []
