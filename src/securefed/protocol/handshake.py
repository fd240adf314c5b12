"""A client's steps before the first round: fresh keys, a secret for each pair, and one for the group.

No secret is sealed to a key before its owner has signed this run's id. So the keys of an earlier run,
with their hellos replayed, open nothing.
"""

from securefed.crypto import keys
from securefed.crypto.hybrid import CIPHERTEXT_BYTES, CURVE_BYTES, PUBLIC_BYTES
from securefed.crypto.randomness import KEY_BYTES
from securefed.protocol import messages
from securefed.protocol.messages import Request
from securefed.protocol.refusals import Forgery, Malformed, Replay, SetBack
from securefed.protocol.session import Session, check_list

CAPSULE_BYTES = CIPHERTEXT_BYTES + keys.SEAL_OVERHEAD  # an empty box shows that it arrived unchanged
SEED_BOX_BYTES = KEY_BYTES + keys.SEAL_OVERHEAD
CAPSULE = b"capsule"  # the purpose of that box


def hello(session: Session) -> tuple[bytes, bytes]:
    """The subject and the payload of a hello: the hash of the client's public keys, and the keys."""
    public = session.hybrid_key.public
    return keys.checksum(public), public


def join(session: Session, request: Request, own_hello: bytes) -> bytes:
    """Take the run id from the hellos in `request`, and return a capsule for each client that stands later.

    `own_hello` is the statement that this client sent, which makes the run id fresh.
    """
    manifest, memory = session.manifest, session.memory
    hellos = session.verify(request.hellos, "hello", manifest.digest, manifest.everyone)
    if all(hello.raw != own_hello for hello in hellos):
        raise Replay("the coordinator starts a run without this client's hello, or with one of another run")
    session.check_quorums((hello.sender for hello in hellos), "hello")
    run, publics = messages.run_id(manifest, hellos), {}
    if request.run != run:
        raise Replay("a request belongs to another run")
    for hello, public in zip(
        hellos, messages.pieces(request.public_keys, PUBLIC_BYTES, len(hellos)), strict=True
    ):
        if keys.checksum(public) != hello.subject:
            raise Forgery(f"the keys of {manifest.names[hello.sender]!r} are not those that it signed")
        publics[hello.sender] = public

    key = session.hybrid_key
    try:
        agreed = {peer: key.encapsulate(peer, publics[peer], run) for peer in publics if peer > session.index}
    except ValueError:
        raise Malformed("a client has signed a key that cannot be used") from None
    memory.run = memory.head = run
    memory.curve_keys = {peer: public[:CURVE_BYTES] for peer, public in publics.items()}
    memory.pair_secrets = {peer: secret for peer, (secret, _) in agreed.items()}
    return b"".join(sent + session.seal([peer], CAPSULE, [b""]) for peer, (_, sent) in agreed.items())


def admit(session: Session, request: Request, own_setup: bytes) -> None:
    """Take as members those who signed the run id in `request`, and open the earlier members' capsules."""
    memory = session.memory
    setups = {own.sender: own for own in session.check(request.setups, "setup", memory.curve_keys)}
    session.check_quorums(setups, "setup")
    if session.index not in setups:
        raise Malformed("this client is not among those who signed the run id")
    if setups[session.index].raw != own_setup:
        raise SetBack("this site has sent another setup message: its folder was restored, so start a new run")

    key, earlier = (
        session.hybrid_key,
        [peer for peer in setups if peer < session.index],
    )
    secrets = {peer: secret for peer, secret in memory.pair_secrets.items() if peer in setups}
    for peer, capsule in zip(
        earlier, messages.pieces(request.capsules, CAPSULE_BYTES, len(earlier)), strict=True
    ):
        try:
            secrets[peer] = key.decapsulate(
                peer, memory.curve_keys[peer], memory.run, capsule[:CIPHERTEXT_BYTES]
            )
        except ValueError:
            raise Malformed("a client has signed a key that cannot be used") from None
        session.unseal(peer, CAPSULE, capsule[CIPHERTEXT_BYTES:], secrets[peer])
    memory.members = tuple(setups)
    memory.roll = memory.head = messages.roll_digest(memory.run, setups.values())
    memory.pair_secrets = secrets | {session.index: session.own_key("own boxes")}
    session.erase_hybrid_key()


def deal(session: Session) -> bytes:
    """This client's part of the group key, in one box for each member."""
    members, seed = session.memory.members, session.own_key("group seed")
    return session.seal(members, _group_purpose(session), [seed] * len(members))


def start(session: Session, request: Request) -> None:
    """Take the group key from the boxes in `request`, and enter the first round."""
    memory, dealers, purpose = session.memory, request.dealers, _group_purpose(session)
    check_list(dealers, memory.members, "those who dealt the group key")
    session.check_quorums(dealers, "group")
    boxes = messages.pieces(request.seeds, SEED_BOX_BYTES, len(dealers))
    seeds = [session.unseal(dealer, purpose, box) for dealer, box in zip(dealers, boxes, strict=True)]
    memory.group_key = keys.digest("group key", memory.roll, *seeds)
    session.next_round(messages.first_head(memory.roll, dealers))


def _group_purpose(session: Session) -> bytes:
    return keys.digest("group", session.memory.roll)
