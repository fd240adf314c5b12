import numpy as np
import pytest
from summing import Summer, payload, reach, statement, summers

from securefed.crypto import ckks, masking, shamir
from securefed.crypto.ring import Shape, Tally
from securefed.crypto.seal import MODULUS
from securefed.dp.events import Gaussian
from securefed.dp.noise import Noise
from securefed.protocol import messages
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.learner import Query, Segment
from securefed.protocol.refusals import ClientStopped, OutOfRange
from securefed.protocol.schemes import escrow
from securefed.protocol.schemes.mask import pads_of, tag_of
from securefed.transport.inprocess import Simulation, simulate

LENGTH = 4000
LONG = Query("step", (Segment(LENGTH, 4.0),))


class Constant(Summer):
    value = 0.0

    def contribute(self):
        return np.full(self.query.length, self.value)


def watched(rules, learners):
    """A simulation, and the replies by sender, kind and round."""
    replies = {}

    def tap(name, request, reply):
        replies[name, *statement(reply, simulation.manifest)[:2]] = reply

    simulation = Simulation(rules, learners, tap=tap)
    return simulation, replies


def looks_uniform(content):
    counts = np.bincount(np.frombuffer(content, np.uint8), minlength=256)
    return np.sum((counts - counts.mean()) ** 2 / counts.mean()) < 255 + 8 * 510**0.5


def unrelated(guess, truth):
    return abs(np.corrcoef(guess, truth)[0, 1]) < 6 / len(truth) ** 0.5


@pytest.mark.parametrize("options", [{}, {"dropouts": 1}, {"scheme": "ckks"}, {"scheme": "plain"}])
@pytest.mark.parametrize("precision", [None, 2.0**-40])
def test_equal_vectors_leave_as_unrelated_uniform_bytes(options, precision):
    query = Query("step", (Segment(LENGTH // 4, 4.0, precision),))
    learners = {f"c{index}": Constant(index, rounds=2, query=query) for index in range(4)}
    simulation, replies = watched(Aggregation(accept_exposure=True, **options), learners)
    simulation.run()
    first, second = (np.frombuffer(payload(replies["c0", "upload", round]), np.uint8) for round in (0, 1))
    hidden = options.get("scheme") != "plain"
    assert [looks_uniform(view.tobytes()) for view in (first, first - second)] == [hidden] * 2


def with_first_uploads(rules, clients):
    """A run in which the clients have just uploaded, its replies, and what the first client sent."""
    learners = summers(clients, rounds=1, query=LONG)
    simulation, replies = watched(rules, learners)
    reach(simulation, "upload")
    simulation.exchange()
    return simulation, replies, learners["c0"].sent[0]


def less_its_pad(simulation, upload):
    """The first client's upload as any colluder can read it, and the round's context."""
    session = simulation.clients["c1"]._session
    context = session.round_context(statement(upload, simulation.manifest).subject)
    tally = Tally.read(Shape(LENGTH), payload(upload)[: 4 * LENGTH + 20])
    masking.apply(tally, masking.undone(pads_of(session, context, [0])))
    return tally, context


def test_a_colluders_masks_uncover_neither_an_upload_nor_its_tag():
    simulation, replies, truth = with_first_uploads(Aggregation(), 3)
    (tally, context), outcomes = less_its_pad(simulation, replies["c0", "upload", 0]), []
    words = simulation.clients["c1"]._replica.release.layout.encode(truth).narrow
    for colluder in ("c1", "c2"):  # the second is the control: all the others together do uncover it
        session = simulation.clients[colluder]._session
        masking.apply(tally, masking.pairwise(session.index, session.peers([0]), context))
        difference = (tally.tag - tag_of(session, context, words, tally.carried())) % 2**160
        outcomes.append((unrelated(tally.narrow.view(np.int32), truth), difference != 0))
    assert outcomes == [(True, True), (False, False)]


def test_a_late_upload_stays_hidden_from_whoever_has_its_seeds():
    """The coordinator gets those by saying that the client has vanished."""
    simulation, replies, truth = with_first_uploads(Aggregation(dropouts=1, accept_exposure=True), 4)
    tally, context = less_its_pad(simulation, replies["c0", "upload", 0])
    session, context = (
        simulation.clients["c0"]._session,
        escrow.mask_context(context, escrow.key_set_of(range(4))),
    )
    masking.apply(tally, masking.undone(masking.pairwise(0, escrow.seeds(session, 0, range(4)), context)))
    assert unrelated(tally.narrow.view(np.int32), truth)
    masking.apply(tally, masking.undone([escrow.self_mask(session, context)]))
    assert np.corrcoef(tally.narrow.view(np.int32), truth)[0, 1] > 0.999
    assert not set(escrow.seeds(session, 0, range(4)).values()) & set(
        escrow.seeds(session, 1, range(4)).values()
    )


def test_it_takes_all_but_the_dropouts_to_put_a_clients_secrets_together():
    simulation, replies, _ = with_first_uploads(Aggregation(dropouts=2, colluders=2, accept_exposure=True), 7)
    sessions = [client._session for client in simulation.clients.values()]
    offer, purpose = (
        payload(replies["c0", "group", -1])[-escrow.offer_bytes(7) :],
        escrow._purpose(sessions[0], 0),
    )
    held = [own.unseal(0, purpose, escrow.box_for(offer, own.index, 7)) for own in sessions]
    secrets = [shamir.secret(sessions[0].own_key(label, 0)) for label in ("self mask", "escrow key")]
    for count in range(1, 7):
        found = shamir.combine(range(1, count + 1), held[1 : count + 1])
        assert [one == other for one, other in zip(found, secrets, strict=True)] == [count >= 5] * 2


def test_a_ckks_upload_does_not_open_with_all_that_another_client_knows():
    simulation, replies, truth = with_first_uploads(Aggregation(scheme="ckks"), 3)
    upload, scheme = replies["c0", "upload", 0], simulation.clients["c1"]._scheme
    victim, colluder = (simulation.clients[name]._session for name in ("c0", "c1"))
    seed = colluder.round_context(statement(upload, simulation.manifest).subject)

    def opened(key):
        return ckks.decrypt(payload(upload)[: 6 * LENGTH], ckks.products([key], seed, LENGTH)[0])

    own, summed = scheme.own_key(colluder), scheme.summed_key(colluder)
    others = (np.frombuffer(summed, np.int64) - np.frombuffer(own, np.int64)) % MODULUS
    with_its_pair = ckks.key_of(
        [scheme._group_part(colluder), *masking.pairwise(0, victim.peers([1]), b"ckks key")]
    )
    for key in (own, summed, others.tobytes(), with_its_pair):
        assert unrelated(opened(key), truth)
    assert np.corrcoef(opened(scheme.own_key(victim)), truth)[0, 1] > 0.999


@pytest.mark.parametrize("scheme", ["mask", "ckks"])
def test_the_coordinator_gets_no_sum_and_no_grid(scheme):
    learners = {f"c{index}": Constant(index, rounds=1, query=LONG) for index in range(3)}
    simulation, replies = watched(Aggregation(scheme=scheme), learners)
    reach(simulation, "upload", round=1)
    assert looks_uniform(simulation.coordinator.requests()["c0"][-4 * LENGTH :])
    upload = replies["c0", "upload", 0]
    assert messages.read_frame(upload[messages.STATEMENT_BYTES :]).fields["grids"] is None
    assert statement(upload, simulation.manifest).subject != simulation.clients["c0"]._replica.release.digest


def test_under_ckks_wide_values_do_not_show_their_carries(monkeypatch):
    """Without masks, the limbs of the decrypted sum would count the clients whose value is negative."""
    opened, decode = [], ckks.decode

    def spy(*arguments):
        opened.append((tally := decode(*arguments)).wide.copy())
        return tally

    monkeypatch.setattr(ckks, "decode", spy)
    query = Query("step", (Segment(200, 2.0**40, 1.0),))
    learners = {f"c{index}": Constant(index, rounds=1, query=query) for index in range(3)}
    learners["c0"].value, learners["c1"].value = -1.0, 1.0
    simulate(Aggregation(scheme="ckks"), learners, plan=b"{}")
    assert not learners["c0"].totals[0].any()
    assert len(np.unique(opened[0][1])) > 1


@pytest.mark.parametrize(("scheme", "dropouts"), [("mask", 0), ("mask", 1), ("ckks", 0)])
def test_keys_are_new_for_each_run_and_masks_for_each_round(scheme, dropouts):
    rules, subjects, uploads = Aggregation(scheme=scheme, dropouts=dropouts, accept_exposure=True), [], set()
    identities = Simulation(rules, summers(4)).identities

    def tap(name, request, reply):
        signed = statement(reply, simulation.manifest)
        subjects.extend([signed.subject] * (signed.kind == "hello"))
        uploads.update([payload(reply)[:16]] * (signed.kind == "upload"))

    for _ in range(2):
        simulation = Simulation(rules, summers(4, rounds=2), identities=identities, tap=tap)
        simulation.run()
    assert len(set(subjects)) == len(subjects) == 8
    assert len(uploads) == 16


def test_an_error_at_a_client_reaches_the_coordinator_without_its_text():
    class Broken(Summer):
        def contribute(self):
            raise KeyError("engine 17 of plant-a")

    simulation = Simulation(Aggregation(), summers(3) | {"c1": Broken(1)})
    reach(simulation, "upload")
    client, request = simulation.clients["c1"], simulation.coordinator.requests()["c1"]
    reply = client.handle(request)
    assert isinstance(client.error, KeyError)
    assert reply == client.handle(b"any other failure")
    with pytest.raises(ClientStopped, match="'c1' has stopped"):
        simulation.coordinator.receive(reply)


@pytest.mark.parametrize("value", [4.001, np.nan, -np.inf])
def test_a_value_out_of_range_is_an_error_only_without_privacy(value):
    def run(query):
        learners = {f"c{index}": Constant(index, rounds=1, query=query) for index in range(3)}
        learners["c1"].value = value
        return simulate(Aggregation(), learners, plan=b"{}").forced, learners["c0"].totals[0].tolist()

    with pytest.raises(OutOfRange, match="outside the bound of 4"):
        run(Query("step", (Segment(2, 4.0),)))
    private = Query("step", (Segment(2, 4.0),), Gaussian(0.0), clip=1.0)
    assert run(private) == (2, [4.0 if np.isfinite(value) else 0.0] * 2)


@pytest.mark.parametrize(
    ("options", "distributed", "bound", "variance"),
    [
        ({}, True, 10.0, 6 / 5),
        ({"scheme": "ckks"}, True, 1e9, 6 / 5),
        ({"dropouts": 2}, True, 1e9, 4 / 3),
        ({"cohorts": 2}, True, 10.0, 3 / 2),
        ({}, False, 10.0, 6),
        ({"scheme": "plain"}, True, 10.0, 6),
    ],
)
def test_the_sum_carries_full_noise_without_the_colluders_share(options, distributed, bound, variance):
    query = Query("step", (Segment(LENGTH, bound), Segment(LENGTH, 1.0)), Gaussian(2.0), 0.5, distributed)
    learners = {f"c{index}": Constant(index, rounds=1, query=query) for index in range(6)}
    gone = list(learners)[: options.get("dropouts", 0)]
    summary = simulate(
        Aggregation(**options),
        learners,
        plan=b"{}",
        noise=lambda name: Noise(int(name[1:])),
        away=lambda name, round, stage: name in gone and stage == "upload",
    )
    assert learners["c4"].totals[0].reshape(2, -1).var(axis=1) == pytest.approx([variance] * 2, rel=0.08)
    assert summary.charges["c4"] == (Gaussian(2.0),)
