"""All that securefed uses of Flower beyond its public API. test_flower_contract.py checks each assumption."""

import secrets
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Depends, FastAPI, Request
from flwr.app import Message, Metadata
from flwr.common import constant, serde
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2
from flwr.supercore import constant as core
from flwr.supercore.primitives.asymmetric import generate_key_pairs, public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from securefed.transport.flower import envelope

KEY_HEADER, TIME_HEADER = core.FLEET_HTTP_PUBLIC_KEY_HEADER, constant.TIMESTAMP_HEADER
# The longest that Flower accepts a node's signature.
SIGNATURE_SECONDS = constant.TIMESTAMP_TOLERANCE + 2 * constant.SYSTEM_TIME_TOLERANCE
NODE_UNAVAILABLE = constant.ErrorCode.NODE_UNAVAILABLE
_INTERVAL, _OWNER = constant.HEARTBEAT_MIN_INTERVAL, constant.NOOP_FLWR_AID


class FleetClient:
    """A node with a fresh `key`. Its calls go through `http`, and raise httpx's errors or ValueError."""

    def __init__(self, address: str, tls: ssl.SSLContext) -> None:
        private, public = generate_key_pairs()
        signer = NodeAuthHttpInterceptor(private, public)
        self._api = FleetHttpClient(f"https://{address}", interceptors=[signer], verify=tls)
        self.http, self.key, self.node = self._api._client, public_key_to_bytes(public), node_pb2.Node()

    def activate(self) -> None:
        request = fleet_pb2.ActivateNodeRequest(public_key=self.key, heartbeat_interval=_INTERVAL)
        self.node.node_id = self._api.ActivateNode(request).node_id

    def deactivate(self) -> None:
        self._api.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self.node.node_id))

    def beat(self) -> None:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(node=self.node, heartbeat_interval=_INTERVAL)
        self._api.SendNodeHeartbeat(request)

    def pull(self) -> Message | None:
        pulled = self._api.PullMessages(fleet_pb2.PullMessagesRequest(node=self.node)).messages_list
        return serde.message_from_proto(pulled[0]) if pulled else None

    def push(self, reply: Message) -> None:
        request = fleet_pb2.PushMessagesRequest(node=self.node, messages_list=[serde.message_to_proto(reply)])
        request.messages_list[0].metadata.message_id = message_id = secrets.token_hex(32)
        request.message_object_trees.add(object_id=message_id)
        self._api.PushMessages(request)


class FleetServer:
    """The SuperLink's Fleet API as an ASGI `app`, with its state in memory and no other API beside it."""

    def __init__(self) -> None:
        # Imported here, so that a site loads none of it.
        from flwr.server.superlink.linkstate import LinkStateFactory
        from flwr.supercore.error import http_error_translator
        from flwr.supercore.object_store import ObjectStoreFactory
        from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
        from flwr.superlink.federation import NoOpFederationManager
        from flwr.superlink.routers.fleet.node_auth import authenticate_node
        from flwr.superlink.routers.fleet.router import router

        states = LinkStateFactory(core.FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), ObjectStoreFactory())
        self.app = app = FastAPI(openapi_url=None)
        app.state.linkstate_factory, app.state.enable_supernode_auth = states, True
        app.include_router(router, dependencies=[Depends(self._check_sender)])
        app.add_middleware(ProtobufTranslationMiddleware)
        app.middleware("http")(http_error_translator)
        self._state, self._authenticate = states.state(), authenticate_node
        self._posted: dict[int, str] = {}  # by node, the id of the message that it is working on
        self._run = self._task = self._visitors = 0

    def check_signature(self, request: Request, key: bytes) -> None:
        """Raise HTTPException unless `key` has lately signed the request's time. The body is not read."""
        request.state.protobuf_request = fleet_pb2.ActivateNodeRequest(public_key=key)
        self._authenticate(request)
        request.state.signer = self._state.get_node_id_by_public_key(key)

    def _check_sender(self, request: Request) -> None:
        """Flower's node authentication, except that an upload's signed time counts when the upload begins."""
        body, signer = request.state.protobuf_request, getattr(request.state, "signer", None)
        if not (isinstance(body, fleet_pb2.PushMessagesRequest) and body.node.node_id == signer):
            self._authenticate(request)

    def add_node(self, key: bytes) -> int:
        """The id of a new node. A key that was used before raises ValueError."""
        return self._state.create_node(_OWNER, constant.NOOP_ACCOUNT_NAME, key, _INTERVAL)

    def remove_node(self, node: int) -> None:
        self.post(node, None)
        self._state.delete_node(_OWNER, node)

    def online(self) -> set[int]:
        return {node.node_id for node in self._state.get_node_info(statuses=[core.NodeStatus.ONLINE])}

    def keep_node(self, node: int) -> None:
        """Count a heartbeat for the node."""
        self._state.acknowledge_node_heartbeat(node, _INTERVAL)

    def keep_run(self) -> None:
        """Prolong Flower's run, or start one. It has no app, so there is no code for a node to fetch."""
        state = self._state
        if not state.acknowledge_task_heartbeat(self._task):
            self._posted.clear()
            self._run = state.create_run(
                None, None, None, {}, core.NOOP_FEDERATION_ID, None, _OWNER, core.TaskType.SERVER_APP
            )
            self._task = state.get_run_info(run_ids=[self._run])[0].primary_task_id or 0
            state.claim_task(self._task)
            state.activate_task(self._task)

    @contextmanager
    def visit(self) -> Iterator[None]:
        """Keep the run alive for a request to `app`, and tidy up when no request is under way."""
        self.keep_run()
        self._visitors += 1
        try:
            yield
        finally:
            self._visitors -= 1
            if not self._visitors:
                self._state.delete_sessions_in_run(self._run)
                self._state.object_store.delete_objects_in_run(self._run)

    def post(self, node: int, request: bytes | None) -> None:
        """Replace the node's message. The bytes go inside it: as Flower's objects they take nine calls."""
        if node in self._posted:
            self._state.delete_messages({self._posted.pop(node)})
        if request:
            message = question(request, self._run, node)
            self._posted[node] = message_id = message.metadata.message_id
            self._state.object_store.preregister(self._run, message_pb2.ObjectTree(object_id=message_id))
            self._state.store_message_ins(message)

    def take(self, node: int) -> Message | None:
        """The node's reply to its message, once it has come."""
        if node in self._posted and (replies := self._state.get_message_res({self._posted[node]}, self._run)):
            self.post(node, None)
            return replies[0]
        return None


def question(request: bytes, run: int, node: int) -> Message:
    """A message from the SuperLink itself. The public constructor works only inside a ServerApp."""
    route = run, secrets.token_hex(32), constant.SUPERLINK_NODE_ID, node
    metadata = Metadata(*route, "", "", time.time(), envelope.TTL_SECONDS, envelope.MESSAGE_TYPE)
    return Message(metadata=metadata, content=envelope.content(request))  # type: ignore[call-overload]
