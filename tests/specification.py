"""docs/protocol.md, implemented a second time in plain integers, without securefed."""

import hashlib
import hmac
import math

from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM


def u32(number):
    return number.to_bytes(4)


def H(label, *parts):
    parts = [b"securefed 1 " + label.encode(), *parts]
    parts = [part.to_bytes(8, signed=True) if isinstance(part, int) else part for part in parts]
    return hashlib.sha256(b"".join(len(part).to_bytes(8) + part for part in parts)).digest()


def K(secret, info):
    return hmac.digest(secret, info + b"\1", "sha256")


def stream(seed, size):
    return Cipher(algorithms.AES(seed), modes.CTR((2).to_bytes(16))).encryptor().update(bytes(size))


def numbers(content, size, signed=False):
    return [
        int.from_bytes(content[at : at + size], "little", signed=signed)
        for at in range(0, len(content), size)
    ]


def seal(secret, info, content):
    return AESGCM(K(secret, info)).encrypt(bytes(12), content, None)


def pair(run, i, j, curve_key_of_i, seed_of_j, ciphertext):
    """`seed_of_j` is its private X25519 key and then its ML-KEM seed."""
    curve = X25519PrivateKey.from_private_bytes(seed_of_j[:32]).exchange(
        X25519PublicKey.from_public_bytes(curve_key_of_i)
    )
    lattice = MLKEM768PrivateKey.from_seed_bytes(seed_of_j[32:]).decapsulate(ciphertext)
    return K(hmac.digest(run, lattice + curve, "sha256"), b"securefed 2 pair" + u32(i) + u32(j) + ciphertext)


def context(run, round, head, group_key, label, shares, grids):
    layout = H("layout", label.encode(), shares, *(number for grid in grids for number in grid))
    return H("round", run, round, head, K(group_key, b"layout" + u32(round) + layout))


def next_head(head, round, total, contributors):
    return H("chain", head, round, blake3(total).digest(), *contributors)


def hashed(key, words):
    rows = [words[at : at + 256] for at in range(0, len(words), 256)]
    drawn = stream(key, 3072 + 72 * len(rows))
    table = [number >> 2 for number in numbers(drawn[:3072], 2, signed=True)]
    products = [math.sumprod(row, table[lane::6][: len(row)]) for row in rows for lane in range(6)]
    return math.sumprod(products, numbers(drawn[3072:], 12))


def tag(group_key, context, narrow, wide, limbs):
    key = K(group_key, b"tag" + context)
    total = hashed(K(key, b"narrow"), narrow)
    for limb in range(limbs):
        words = [value >> 32 * limb for value in wide]
        total += (
            hashed(K(key, b"wide"), words if limb == limbs - 1 else [w % 2**32 for w in words]) << 32 * limb
        )
    return total


def upload(group_key, context, position, masks, narrow, wide, limbs):
    """`masks` has the seed and the sign of each mask."""
    size, key = 4 * (max(limbs, 1) + 4), K(group_key, b"pad" + context)
    own_tag = tag(group_key, context, narrow, wide, limbs)
    for seed, sign in [(K(key, u32(position)), 1), (K(key, u32(position + 1)), -1), *masks]:
        drawn = stream(seed, size + 4 * (len(narrow) + len(wide) * limbs))
        own_tag, words = own_tag + sign * numbers(drawn[:size], size)[0], numbers(drawn[size:], 4)
        narrow, words = [v + sign * w for v, w in zip(narrow, words, strict=False)], words[len(narrow) :]
        wide = [
            value + sign * sum(word << 32 * limb for limb, word in enumerate(words[place :: len(wide)]))
            for place, value in enumerate(wide)
        ]
    words = [*narrow, *(value >> 32 * limb for limb in range(limbs) for value in wide)]
    return b"".join((word % 2**32).to_bytes(4, "little") for word in words) + (own_tag % 256**size).to_bytes(
        size, "little"
    )


def share(seed, threshold, point):
    """The secret itself is the share at point 0."""
    drawn = [number for number in numbers(stream(seed, 34 * threshold + 200), 2) if number < 65521]
    values = [sum(drawn[17 * degree + at] * point**degree for degree in range(threshold)) for at in range(17)]
    return b"".join((value % 65521).to_bytes(2, "little") for value in values)


def offer(run_secret, run, roll, round, index, pairs, threshold):
    """`pairs` has the pair secret with each member of the cohort, in order, this one included."""
    of_b, of_e = (K(run_secret, H(label, run, roll, round)) for label in ("self mask", "escrow key"))
    seeds = [K(secret, H("seed", roll, round)) for peer, secret in enumerate(pairs) if peer != index]
    boxes = [
        seal(
            secret,
            H("shares", roll, round) + u32(index),
            share(of_b, threshold, j + 1) + share(of_e, threshold, j + 1),
        )
        for j, secret in enumerate(pairs)
    ]
    return seal(share(of_e, threshold, 0), b"escrow", b"".join(seeds)) + b"".join(boxes)
