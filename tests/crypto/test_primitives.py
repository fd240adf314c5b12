import itertools

import numpy as np
import pytest
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from securefed.crypto import keys, randomness, shamir
from securefed.crypto.hybrid import HybridKey
from securefed.crypto.identity import Identity, PublicIdentity
from securefed.crypto.randomness import KeyStream
from securefed.errors import InputError

# RFC 7748, section 6.1
ALICE = bytes.fromhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
BOB = bytes.fromhex("5dab087e624a8a4b79e17f8b83800ee66f3bb1292618b6fd1c2f8b27ff88e0eb")
SHARED = bytes.fromhex("4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742")
RUN, HEAD = bytes([1] * 32), bytes([2] * 32)


def counter_mode(key, size, nonce=0):
    cipher = Cipher(algorithms.AES(key), modes.CTR(nonce.to_bytes(12) + (2).to_bytes(4)))
    return cipher.encryptor().update(bytes(size))


def test_both_ends_of_a_pair_get_one_fresh_secret_that_is_bound_to_their_indices_and_run():
    alice, bob = HybridKey(ALICE * 3, 0), HybridKey(BOB * 3, 1)
    secret, ciphertext = alice.encapsulate(1, bob.public, RUN)
    assert (
        bob.decapsulate(0, alice.public, RUN, ciphertext)
        == secret
        != alice.encapsulate(1, bob.public, RUN)[0]
    )
    assert bob.decapsulate(0, alice.public, HEAD, ciphertext) != secret
    assert HybridKey(BOB * 3, 2).decapsulate(0, alice.public, RUN, ciphertext) != secret


def test_a_key_of_small_order_is_refused():
    with pytest.raises(ValueError):
        HybridKey(ALICE * 3, 0).encapsulate(1, bytes(32) + HybridKey(BOB * 3, 1).public[32:], RUN)


def test_key_stream_continues_across_calls_and_blocks():
    stream = KeyStream(ALICE)
    drawn = b"".join(stream.words(count, np.uint8).tobytes() for count in (3, 0, 300_001, 5))
    assert drawn == counter_mode(ALICE, 300_009)
    assert KeyStream().words(4, np.uint64).tolist() != KeyStream().words(4, np.uint64).tolist()


def test_key_stream_moves_to_a_new_nonce_before_its_counter_ends(monkeypatch):
    monkeypatch.setattr(randomness, "BYTES_PER_NONCE", 64)
    stream = KeyStream(ALICE)
    assert [stream.words(64, np.uint8).tobytes() for _ in range(2)] == [
        counter_mode(ALICE, 64, n) for n in (0, 1)
    ]


def test_a_box_opens_only_in_its_context():
    box = keys.seal(SHARED, RUN, b"share")
    assert keys.unseal(SHARED, RUN, box) == b"share"
    with pytest.raises(InvalidTag):
        keys.unseal(SHARED, HEAD, box)


@given(st.binary(min_size=32, max_size=32), st.integers(2, 5))
def test_exactly_a_threshold_of_shares_gives_the_secret(seed, threshold):
    holders = [0, 2, 3, 7, 999]
    shares = dict(zip(holders, shamir.split(seed, holders, threshold), strict=True))
    for size in (threshold - 1, threshold):
        for some in itertools.combinations(holders, size):
            found = shamir.combine(some, [shares[holder] for holder in some])
            assert (found == [shamir.secret(seed)]) == (size == threshold)


def test_shares_are_exact_for_the_largest_roster():
    shares = shamir.split(ALICE, range(1000), 999)
    assert shamir.combine(range(1, 1000), shares[1:]) == [shamir.secret(ALICE)]


def test_identity_survives_text_and_file(tmp_path):
    identity, path = Identity.generate(), tmp_path / "site.key"
    identity.save(path)
    public = PublicIdentity.from_text(f" {identity.public.text.upper()}\n")
    public.verify(Identity.load(path).sign(b"hello"), b"hello")
    with pytest.raises(InvalidSignature):
        public.verify(identity.sign(b"hello"), b"other")
    assert public.fingerprint == identity.public.fingerprint != Identity.generate().public.fingerprint
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(InputError, match="never overwritten"):
        identity.save(path)


def test_a_mistyped_identity_or_a_wrong_file_is_refused(tmp_path):
    text = PublicIdentity(SHARED).text
    for wrong in (text[:-1], text[:9] + "a" + text[10:], text[4:], "", "é"):
        with pytest.raises(InputError, match="not a public identity"):
            PublicIdentity.from_text(wrong)
    (tmp_path / "key").write_text(text)
    with pytest.raises(InputError, match="Ed25519"):
        Identity.load(tmp_path / "key")
