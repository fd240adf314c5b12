"""Encrypted sums, beside TenSEAL under a shared key: python benchmarks/ckks_tenseal.py

Times are median CPU seconds of all parties for a steady round, without the making of keys. The shared key has
NVIDIA FLARE's parameters, and is timed in TenSEAL's default public-key mode and in its faster symmetric one.
In each system every client encrypts its vector and decrypts the sum, and all that travels is serialised.
"""

import time
from functools import partial
from itertools import product

import numpy as np
import tenseal
from repeated_sums import repeated_sums

CASES = [(4, 3_000, 40), (4, 112_000, 5), (4, 1_000_000, 2)]  # clients, values, repeats
ROUNDS = 3  # at a time, since the systems take turns
DEGREE, PRIMES, SCALE = 8192, [60, 40, 40], 2**40


def shared_key(mode, vectors, rounds):
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS, DEGREE, coeff_mod_bit_sizes=PRIMES, encryption_type=mode, n_threads=1
    )
    context.global_scale = SCALE
    seconds = []
    for _ in range(rounds):
        start = time.process_time()
        outcome = shared_round(context, vectors)
        seconds.append(time.process_time() - start)
    return *outcome, seconds


def shared_round(context, vectors):
    starts = range(0, vectors.shape[1], DEGREE // 2)
    uploads = [
        [
            tenseal.ckks_vector(context, vector[start : start + DEGREE // 2].tolist()).serialize()
            for start in starts
        ]
        for vector in vectors
    ]
    sums = []
    for first, *others in zip(*uploads, strict=True):
        chunk = tenseal.ckks_vector_from(context, first)
        for other in others:
            chunk += tenseal.ckks_vector_from(context, other)
        sums.append(chunk.serialize())
    for _ in vectors:
        total = np.concatenate([tenseal.ckks_vector_from(context, chunk).decrypt() for chunk in sums])
    return total, sum(map(len, uploads[0]))


SYSTEMS = {
    "securefed": partial(repeated_sums, scheme="ckks"),
    "public key": partial(shared_key, tenseal.ENCRYPTION_TYPE.ASYMMETRIC),
    "symmetric": partial(shared_key, tenseal.ENCRYPTION_TYPE.SYMMETRIC),
}


def main():
    print(f"{'clients x values':29}{'CPU seconds':>16}{'bytes a value':>16}{'largest error':>15}")
    for clients, values, repeats in CASES:
        vectors, costs = np.random.default_rng(0).uniform(-8, 8, (clients, values)), {}
        times, outcomes = {name: [] for name in SYSTEMS}, {}
        for _, (name, system) in product(range(repeats), SYSTEMS.items()):
            *outcomes[name], seconds = system(vectors, ROUNDS)
            times[name] += seconds
        for name, (total, uploaded) in outcomes.items():
            costs[name] = np.array([np.median(times[name]), uploaded / values])
            (seconds, size), (slower, larger) = costs[name], costs[name] / costs["securefed"]
            print(
                f"{f'{clients} x {values:,}':17}{name:12}{seconds:9.4f}{slower:6.1f}x"
                f"{size:9.1f}{larger:6.1f}x{np.abs(total - vectors.sum(axis=0)).max():15.1e}"
            )


if __name__ == "__main__":
    main()
