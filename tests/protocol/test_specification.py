"""The protocol page, its known answers and the real clients all agree."""

import json
from copy import copy
from pathlib import Path

import pytest
import specification as spec
from specification import H, K, u32
from summing import Summer, payload, statement

from securefed.protocol import messages
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.learner import Query, Segment
from securefed.transport.inprocess import Simulation

VECTORS = json.loads((Path(__file__).parents[2] / "docs/protocol-vectors.json").read_text())


def decoded(value):
    if isinstance(value, list):
        return [decoded(part) for part in value]
    return bytes.fromhex(value[2:]) if isinstance(value, str) and value.startswith("0x") else value


@pytest.mark.parametrize("vector", VECTORS["vectors"], ids=lambda vector: vector["function"])
def test_known_answers(vector):
    given = {name: decoded(value) for name, value in vector["given"].items()}
    assert getattr(spec, vector["function"])(**given) == decoded(vector["answer"])


@pytest.mark.parametrize("dropouts", [0, 1])
def test_real_clients_send_what_the_page_says(dropouts):
    query = Query("step", (Segment(300, 4.0), Segment(3, 2.0**70, 2.0**-20)))
    learners, sent = {f"c{index}": Summer(index, query=query) for index in range(4)}, {}

    def tap(name, request, reply):
        signed = statement(reply, simulation.manifest)
        sent[signed.kind, signed.round, signed.sender] = reply, request

    simulation = Simulation(Aggregation(dropouts=dropouts, accept_exposure=True), learners, tap=tap)
    secrets = [copy(client._memory) for client in simulation.clients.values()]
    simulation.run()

    def signed(kind):
        return b"".join(sent[kind, -1, index][0][:240] for index in range(4))

    run = H("run", H("charter", simulation.manifest.document), signed("hello"))
    roll = H("roll", run, signed("setup"))

    def own(i, label, *parts):
        return K(secrets[i].secret, H(label, run, roll, *parts))

    def pair(one, other):
        if (i := min(one, other)) == (j := max(one, other)):
            return own(i, "own boxes")
        capsule = payload(sent["setup", -1, i][0])[1104 * (j - i - 1) :][:1104]
        curve_key = payload(sent["hello", -1, i][0])[:32]
        secret = spec.pair(run, i, j, curve_key, secrets[j].key_seed, capsule[:1088])
        assert capsule[1088:] == spec.seal(secret, b"capsule" + u32(i), b"")
        return secret

    def offer(round):
        return spec.offer(secrets[1].secret, run, roll, round, 1, pairs, 3) if dropouts else b""

    pairs, group_key = (
        [pair(1, j) for j in range(4)],
        H("group key", roll, *(own(i, "group seed") for i in range(4))),
    )
    boxes = b"".join(spec.seal(secret, H("group", roll) + u32(1), own(1, "group seed")) for secret in pairs)
    assert payload(sent["group", -1, 1][0]) == boxes + offer(0)

    reply, request = sent["upload", 1, 1]
    total = bytes(messages.read_frame(messages.read_frame(request).payload).payload)
    head, grids = (
        spec.next_head(H("start", roll, 0, 1, 2, 3), 0, total, range(4)),
        [(300, -26, 1), (3, -20, 3)],
    )
    context = bound = spec.context(run, 1, head, group_key, "step", 1, grids)
    seeds, masks = pairs, []
    if dropouts:
        bound = H("masks", context, b"\0\0\0\1\0\2\0\3")
        seeds = [K(secret, H("seed", roll, 1)) for secret in pairs]
        masks = [(K(spec.share(own(1, "self mask", 1), 3, 0), bound), 1)]
    masks += [(K(seeds[j], bound), 1 if j > 1 else -1) for j in (0, 2, 3)]
    vector = learners["c1"].sent[1]
    narrow, wide = (
        [int(value * 2**26) for value in vector[:300]],
        [int(value * 2**20) for value in vector[300:]],
    )
    assert payload(reply) == spec.upload(group_key, context, 1, masks, narrow, wide, 3) + offer(2)
