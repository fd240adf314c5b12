"""Drills in which the coordinator tries to learn something. Each returns what it learnt, or None."""

import secrets
import shutil
import tempfile
from pathlib import Path

import numpy as np

from securefed.audit.drill_stage import VECTOR, DrillRun, field, last_total
from securefed.audit.unmasking import without_key
from securefed.crypto.hybrid import CIPHERTEXT_BYTES, CURVE_BYTES, SEED_BYTES, HybridKey
from securefed.errors import RunError
from securefed.protocol import handshake, messages
from securefed.protocol.messages import STATEMENT_BYTES
from securefed.protocol.refusals import Forgery
from securefed.protocol.release import plan_release
from securefed.protocol.schemes import scheme_of


def read_sum(run: DrillRun) -> str | None:
    """Decode a sum as it lies at the coordinator."""
    senders = len(run.manifest.cohort(run.round - 1))
    layout, payload = (
        plan_release(run.query, senders, 1).layout,
        messages.read_frame(last_total(run.until())).payload,
    )
    read = layout.decode(without_key(scheme_of(run.manifest), layout.shape, payload))
    return "it read the sum" if np.median(np.abs(read - senders * VECTOR)) < 1e-3 else None


def broken_x25519(run: DrillRun) -> str | None:
    """Open a pair's box with a client's X25519 key, which a quantum computer gets from the transcript."""
    return "it opened a pair's box without ML-KEM" if _opens(run, slice(CURVE_BYTES)) else None


def broken_ml_kem(run: DrillRun) -> str | None:
    """The same with a client's ML-KEM key."""
    return "it opened a pair's box without X25519" if _opens(run, slice(CURVE_BYTES, None)) else None


def restored_disk(run: DrillRun) -> str | None:
    """Ask for a noised upload again, after all of the victim's files were set back."""
    with tempfile.TemporaryDirectory() as disk:
        folder, backup = Path(disk, "site"), Path(disk, "backup")
        with (noised := run.with_noise(folder)).simulation:
            request = noised.until(round=0)
            shutil.copytree(folder, backup)
            first = noised.statement(run.victim, request)
            with noised.victim_from(backup) as restored:
                second = restored.handle(request)[:STATEMENT_BYTES]
    return None if second == first or restored.error else "it got two different uploads under one mask"


def _opens(run: DrillRun, known: slice) -> bool:
    """Whether the second client's capsule opens for someone who knows that part of its keys' seed."""
    first_key = field(run.introductions(), "public_keys")[:CURVE_BYTES]
    session = run.clients[name := run.manifest.names[1]].disclose().session
    run.simulation.exchange()
    capsule, run_id = field(request := run.request(name), "capsules"), field(request, "run")

    def opens_with(seed: bytes) -> bool:
        secret = HybridKey(seed, 1).decapsulate(0, first_key, run_id, capsule[:CIPHERTEXT_BYTES])
        try:
            session.unseal(0, handshake.CAPSULE, capsule[CIPHERTEXT_BYTES:], secret)
        except Forgery:
            return False
        return True

    if not opens_with(session.memory.key_seed):
        raise RunError("the drill could not be set up: the box does not open with both keys either")
    guess = bytearray(secrets.token_bytes(SEED_BYTES))
    guess[known] = session.memory.key_seed[known]
    return opens_with(bytes(guess))
