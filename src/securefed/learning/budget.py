"""A run's privacy budget: the charge and the noise of each of its stages, and its terms for the ledger."""

import decimal
import hashlib
import math
from dataclasses import dataclass, replace
from typing import Self

from securefed.dp.accounting import MARGIN, calibrate, epsilon, whole_budget
from securefed.dp.events import Gaussian
from securefed.dp.ledger import Terms
from securefed.dp.noise import Noise
from securefed.dp.sampling import AssetRandomness
from securefed.learning.settings import Privacy
from securefed.protocol.learner import Query, Segment

ROUGHNESS = 4  # how many times the public total of assets the real one may be, and leave every sum unscaled


@dataclass(frozen=True)
class Budget:
    """What a stage of a run may spend, from public values alone.

    Args:
        privacy: the run's settings.
        epsilon: what is left of theirs for this stage and the later ones.
        senders: the clients in one sum.
        shares: how many of their shares of the noise must add up to all of it.
        cohorts: the groups of clients that take the sums in turn.
    """

    privacy: Privacy
    epsilon: float
    senders: int = 1
    shares: int = 1
    cohorts: int = 1

    @property
    def units(self) -> int:
        """The public number of protected units in a sum."""
        return self.senders if self.privacy.unit == "client" else self.privacy.assets or 1

    @property
    def noise_factor(self) -> float:
        """How much wider a total's noise is than charged, since some shares cannot be counted on."""
        return math.sqrt(self.senders / self.shares)

    @property
    def whole(self) -> Gaussian:
        """The one full-batch release that would spend it all."""
        return whole_budget(self.epsilon, self.privacy.delta)

    def round_charge(self, rounds: int) -> Gaussian:
        """The charge of each upload, if `rounds` of training spend it all."""
        privacy, steps = self.privacy, self._turns(rounds) * self.privacy.local_steps
        multiplier = calibrate(self.epsilon, privacy.delta, steps=steps, sampling_rate=privacy.sampling_rate)
        return Gaussian(0.0 if privacy.zero_noise else multiplier, privacy.sampling_rate, privacy.local_steps)

    def share_charge(self, share: float, sums: int = 1) -> Gaussian:
        """The charge of each of `sums` full-batch sums, which together spend this `share` of it."""
        return Gaussian(0.0 if self.privacy.zero_noise else self._multiplier(share, self._turns(sums)))

    def after(self, share: float) -> Self:
        """What is left for full-batch sums once this `share` is spent."""
        left = epsilon([Gaussian(self._multiplier(1 - share, 1))], self.privacy.delta)
        # Rounded down to a few digits, on which clients with different hardware agree.
        rounded = decimal.Context(4, decimal.ROUND_FLOOR).create_decimal(left * (1 - 1e-6))
        return replace(self, epsilon=float(rounded))

    def beside(self, share: float, rounds: int) -> Self:
        """What is left for `rounds` of training, sampled or not, beside full-batch sums of this `share`."""
        left = self.after(share)
        # Sampled steps compose with the share only nearly as full-batch ones do, so the accountant decides.
        while self.privacy.sampling_rate < 1 and not self.privacy.zero_noise:
            if epsilon([left._training(rounds), self._reserved(share)], self.privacy.delta) <= self.epsilon:
                break
            left = left.after(0.002)
        return left

    def query(self, label: str, length: int, charge: Gaussian, clip: float) -> Query:
        """A noisy sum of one vector for each unit, of this `length` and of L2 norm at most `clip`."""
        units = self.units if self.privacy.unit == "asset" else 1
        # Twice the most that a client's units can sum to leaves room for float error.
        segment = Segment(length, 2 * units * clip)
        # No client has more assets than the public total, but together they may.
        norm = (min(self.senders, ROUGHNESS) if self.privacy.unit == "asset" else 1) * self.units * clip
        return Query(label, (segment,), charge, clip, self.privacy.trust == "distributed", norm)

    def client_query(self, label: str, length: int, rounds: int) -> Query:
        """The sum of the clients' clipped moves of this `length`, in each of so many `rounds`."""
        query = self.query(label, length, self.round_charge(rounds), self.privacy.clip)
        return replace(query, segments=(Segment(length, self.privacy.clip),))

    def terms(self, rounds: int, share: float = 0.0) -> Terms:
        """What a site's ledger is asked to admit: `rounds` of training, and a `share` for full-batch sums.

        Full-batch learners may split their budget as they like.
        """
        privacy, events = self.privacy, [self.whole]
        if privacy.sampling_rate < 1 and share:
            events = [self.beside(share, rounds)._training(rounds), self._reserved(share)]
        elif privacy.sampling_rate < 1:
            events = [self._training(rounds)]
        return Terms(tuple(events), privacy.delta, privacy.unit, privacy.guaranteed)

    def noise(self, client: str, purpose: str = "upload") -> Noise:
        """A source of noise for the named `client`: a secret one, unless an experiment has a `noise_seed`."""
        key = self._experiment_key(client, purpose)
        return Noise(None if key is None else int.from_bytes(key))

    def asset_randomness(self, client: str) -> AssetRandomness:
        return AssetRandomness(self._experiment_key(client, "assets"))

    def _training(self, rounds: int) -> Gaussian:
        """All that a client releases in these `rounds`."""
        return replace(self.round_charge(rounds), steps=self.privacy.local_steps * self._turns(rounds))

    def _reserved(self, share: float) -> Gaussian:
        """One release that covers the sums of this `share`, however their charges are rounded."""
        return Gaussian(self._multiplier(share, 1) * (1 - MARGIN))

    def _turns(self, sums: int) -> int:
        """A client uploads in its cohort's turns only."""
        return math.ceil(sums / self.cohorts)

    def _multiplier(self, share: float, releases: int) -> float:
        """Full-batch releases compose by adding up 1 / multiplier^2, so shares may add up to 1."""
        return calibrate(self.epsilon, self.privacy.delta, steps=1) * math.sqrt(releases / share)

    def _experiment_key(self, client: str, purpose: str) -> bytes | None:
        if self.privacy.noise_seed is None:
            return None
        return hashlib.sha256(repr((self.privacy.noise_seed, client, purpose)).encode()).digest()
