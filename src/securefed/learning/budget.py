"""From a plan's privacy settings to the charge of one round and a client's sources of randomness."""

import hashlib
import math
from dataclasses import replace

from securefed.dp.accounting import calibrate, whole_budget
from securefed.dp.events import Gaussian
from securefed.dp.ledger import WITHOUT_DP, Ledger, Policy, Terms
from securefed.dp.noise import Noise
from securefed.dp.sampling import AssetRandomness
from securefed.errors import InputError
from securefed.learning.settings import Fitting, Privacy
from securefed.protocol.rules import Rules


def check_settings(fitting: Fitting, privacy: Privacy | None) -> None:
    """Refuse settings that contradict each other."""
    if fitting.validation and fitting.average:
        raise InputError("a run keeps either its best round or an average: set validation or average to 0")
    if privacy is None:
        return
    if fitting.validation:
        raise InputError(
            "choosing the best round would spend privacy that is not charged: set validation to 0"
        )
    if privacy.unit == "client":
        if privacy.sampling_rate < 1 or privacy.local_steps > 1:
            raise InputError('sampling_rate and local_steps apply to unit = "asset" only')
    elif privacy.assets is None:
        raise InputError(
            "privacy.assets is missing: give a rough, public total of all clients' assets, "
            "in the plan or as the option assets"
        )
    elif privacy.local_steps > 1 and privacy.trust == "distributed":
        raise InputError(
            'local_steps above 1 needs trust = "local": shares of the noise only add up in a sum'
        )


def check_fleet(privacy: Privacy | None, client: str, assets: int) -> None:
    """The last check that may depend on a client's data. It comes before the client joins."""
    if not assets:
        raise InputError(f"client {client!r} has no assets to train on")
    if privacy and privacy.unit == "asset" and privacy.assets is not None and assets > privacy.assets:
        raise InputError(
            f"client {client!r} has {assets} assets, more than privacy.assets = {privacy.assets}"
        )


def round_charge(privacy: Privacy, rounds: int, cohorts: int) -> Gaussian:
    """What each upload may cost for the run to spend epsilon. A client uploads in its cohort's turns only."""
    steps = math.ceil(rounds / cohorts) * privacy.local_steps
    multiplier = calibrate(privacy.epsilon, privacy.delta, steps=steps, sampling_rate=privacy.sampling_rate)
    return Gaussian(0.0 if privacy.zero_noise else multiplier, privacy.sampling_rate, privacy.local_steps)


def ledger_terms(privacy: Privacy | None, fitting: Fitting, rules: Rules) -> Terms:
    """What a site's ledger is asked to admit. Full-batch learners may split their budget as they like."""
    if privacy is None:
        return WITHOUT_DP
    event = whole_budget(privacy.epsilon, privacy.delta)
    if privacy.sampling_rate < 1:
        charge = round_charge(privacy, fitting.rounds, rules.cohorts)
        event = replace(charge, steps=charge.steps * math.ceil(fitting.rounds / rules.cohorts))
    return Terms((event,), privacy.delta, privacy.unit, privacy.guaranteed)


def fresh_ledger(privacy: Privacy, fitting: Fitting, rules: Rules) -> Ledger:
    """For a simulated client: a ledger in memory, which holds the run to its own epsilon."""
    ledger = Ledger(None, Policy(privacy.epsilon, privacy.delta, privacy.unit))
    ledger.admit(ledger_terms(privacy, fitting, rules))
    return ledger


def _experiment_key(privacy: Privacy | None, client: str, purpose: str) -> bytes | None:
    if privacy is None or privacy.noise_seed is None:
        return None
    return hashlib.sha256(repr((privacy.noise_seed, client, purpose)).encode()).digest()


def noise_source(privacy: Privacy | None, client: str, purpose: str = "upload") -> Noise:
    key = _experiment_key(privacy, client, purpose)
    return Noise(None if key is None else int.from_bytes(key))


def asset_randomness(privacy: Privacy, client: str) -> AssetRandomness:
    return AssetRandomness(_experiment_key(privacy, client, "assets"))
