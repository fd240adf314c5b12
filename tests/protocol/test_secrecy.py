import numpy as np
import pytest
from summing import Summer, payload, statement, summers

from securefed.crypto import ckks, keys, masking, shamir
from securefed.crypto.keys import ExchangeKey
from securefed.crypto.masking import Mask
from securefed.crypto.ring import Shape, Tally
from securefed.crypto.seal import DEGREE, MODULUS
from securefed.crypto.shamir import SHARE_BYTES
from securefed.dp.events import Gaussian
from securefed.dp.noise import Noise
from securefed.protocol import messages
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.learner import Query, Segment
from securefed.protocol.refusals import ClientStopped, OutOfRange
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


def test_a_colluders_masks_do_not_uncover_an_upload():
    learners = summers(3, rounds=1, query=LONG)
    simulation, replies = watched(Aggregation(), learners)
    simulation.exchange()
    simulation.exchange()
    tally = Tally(Shape(LENGTH))
    tally.add(payload(replies["c0", "upload", 0]))
    outcomes = []
    for colluder in ("c1", "c2"):  # the second is the control: all the others together do uncover it
        session, upload = (
            simulation.clients[colluder]._session,
            statement(replies["c0", "upload", 0], simulation.manifest),
        )
        masking.apply(
            tally,
            masking.pairwise(
                session.index, {0: session.pair_secrets[0]}, session.pad_context(upload.subject)
            ),
        )
        outcomes.append(unrelated(tally.narrow.view(np.int32), learners["c0"].sent[0]))
    assert outcomes == [True, False]


def test_a_late_upload_stays_hidden_from_whoever_has_its_mask_key():
    """The coordinator gets that key by saying that the client has vanished."""
    learners = summers(4, rounds=1, query=LONG)
    simulation, replies = watched(Aggregation(dropouts=1, accept_exposure=True), learners)
    for _ in range(3):
        simulation.exchange()
    upload, session = replies["c0", "upload", 0], simulation.clients["c0"]._session
    context = session.pad_context(statement(upload, simulation.manifest).subject)
    offers = [statement(replies[f"c{peer}", "keys", 0], simulation.manifest) for peer in (1, 2, 3)]
    secrets = session.agree(ExchangeKey(session.memory.mask_key, 0), offers, session.memory.run)
    tally = Tally(Shape(LENGTH))
    tally.add(payload(upload))
    masking.apply(tally, [mask._replace(subtract=True) for mask in masking.pairwise(0, secrets, context)])
    assert unrelated(tally.narrow.view(np.int32), learners["c0"].sent[0])
    masking.apply(tally, [Mask(keys.derive(session.memory.self_seed, context), subtract=True)])
    assert np.corrcoef(tally.narrow.view(np.int32), learners["c0"].sent[0])[0, 1] > 0.999


def test_it_takes_all_but_the_dropouts_to_put_a_clients_secrets_together():
    simulation = Simulation(Aggregation(dropouts=2, colluders=2, accept_exposure=True), summers(7))
    for _ in range(3):
        simulation.exchange()
    memories = [client._memory for client in simulation.clients.values()]
    for count in range(1, 7):
        holders = range(1, count + 1)
        held = [messages.pieces(memories[holder].held_shares[0], SHARE_BYTES) for holder in holders]
        seed, key = (shamir.combine(shares, shamir.weights(holders)) for shares in zip(*held, strict=True))
        assert (seed == memories[0].self_seed) == (key == memories[0].mask_key) == (count >= 5)


def test_a_colluder_cannot_read_a_ckks_secret_from_the_set_up():
    simulation, replies = watched(Aggregation(scheme="ckks"), summers(3))
    simulation.exchange()
    simulation.exchange()
    victim, tally = simulation.clients["c0"]._replica.keyring, Tally(Shape(DEGREE))
    tally.add(payload(replies["c0", "setup", -1])[: 4 * DEGREE])
    masking.apply(tally, [Mask(victim.pad_seed, subtract=True)])  # every peer is sent this seed
    for colluder in ("c1", "c2"):  # the second is the control
        assert unrelated(tally.narrow.view(np.int32), victim.coefficients)
        session = simulation.clients[colluder]._session
        context = session.pad_context(messages.NOTHING)
        masking.apply(tally, masking.pairwise(session.index, {0: session.pair_secrets[0]}, context))
    assert np.array_equal(tally.narrow.view(np.int32), victim.coefficients)


def test_a_ckks_upload_does_not_open_with_all_that_another_client_knows():
    learners = summers(3, rounds=1, query=LONG)
    simulation, replies = watched(Aggregation(scheme="ckks"), learners)
    for _ in range(3):
        simulation.exchange()
    upload = replies["c0", "upload", 0]
    victim, colluder = (simulation.clients[name]._replica.keyring for name in ("c0", "c1"))
    seed = simulation.clients["c1"]._session.pad_context(statement(upload, simulation.manifest).subject)

    def opened(key):
        ((_, pad),) = ckks._pads(LENGTH, key, seed, with_error=False)
        return (ckks._unpack(payload(upload)) - pad + MODULUS // 2) % MODULUS

    others = (np.frombuffer(colluder.summed(0), np.int64) - np.frombuffer(colluder.own, np.int64)) % MODULUS
    for key in (colluder.own, colluder.summed(0), others.tobytes()):
        assert unrelated(opened(key), learners["c0"].sent[0])
    assert np.corrcoef(opened(victim.own), learners["c0"].sent[0])[0, 1] > 0.999


def test_under_ckks_the_coordinator_gets_no_key_no_sum_and_no_grid():
    simulation, replies = watched(Aggregation(scheme="ckks"), summers(3, rounds=1, query=LONG))
    for _ in range(3):
        simulation.exchange()
    assert looks_uniform(simulation.coordinator.requests()["c0"][-6 * LENGTH :])
    summed_key = sum(
        np.frombuffer(payload(replies[name, "setup", -1]), np.uint32, 4096) for name in simulation.clients
    )
    assert looks_uniform(summed_key.tobytes())
    upload = replies["c0", "upload", 0]
    assert messages.read_frame(upload[messages.STATEMENT_BYTES :]).fields["grids"] is None
    assert statement(upload, simulation.manifest).subject != simulation.clients["c0"]._replica.release.digest


def test_under_ckks_wide_values_do_not_show_their_carries(monkeypatch):
    """Without masks, the limbs of the decrypted sum would count the clients whose value is negative."""
    opened, decrypt = [], ckks.decrypt

    def spy(*arguments):
        opened.append((tally := decrypt(*arguments)).wide.copy())
        return tally

    monkeypatch.setattr(ckks, "decrypt", spy)
    query = Query("step", (Segment(200, 2.0**40, 1.0),))
    learners = {f"c{index}": Constant(index, rounds=1, query=query) for index in range(3)}
    learners["c0"].value, learners["c1"].value = -1.0, 1.0
    simulate(Aggregation(scheme="ckks"), learners, plan=b"{}")
    assert not learners["c0"].totals[0].any()
    assert len(np.unique(opened[0][1])) > 1


@pytest.mark.parametrize(("scheme", "dropouts"), [("mask", 0), ("mask", 1), ("ckks", 0)])
def test_keys_are_new_for_each_run_and_mask_keys_for_each_round(scheme, dropouts):
    rules, subjects, uploads = Aggregation(scheme=scheme, dropouts=dropouts, accept_exposure=True), [], set()
    identities = Simulation(rules, summers(4)).identities

    def tap(name, request, reply):
        signed = statement(reply, simulation.manifest)
        subjects.extend([signed.subject] * (signed.kind in ("hello", "keys")))
        uploads.update([payload(reply)[:16]] * (signed.kind == "upload"))

    for _ in range(2):
        simulation = Simulation(rules, summers(4, rounds=2), identities=identities, tap=tap)
        simulation.run()
    assert len(set(subjects)) == len(subjects) == 8 + 16 * dropouts
    assert len(uploads) == 16


def test_an_error_at_a_client_reaches_the_coordinator_without_its_text():
    class Broken(Summer):
        def contribute(self):
            raise KeyError("engine 17 of plant-a")

    simulation = Simulation(Aggregation(), summers(3) | {"c1": Broken(1)})
    simulation.exchange()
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
