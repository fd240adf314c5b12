"""A private learner's own random choices, which its client ties to the run's secret."""

from dataclasses import dataclass
from typing import Self

from securefed.crypto.keys import derive
from securefed.dp.noise import Noise
from securefed.dp.sampling import AssetRandomness
from securefed.learning.budget import Budget


@dataclass
class Randomness:
    """The `noise` that a learner adds by itself, and its draws about `assets`.

    With `hides_sample`, a step does the same work whichever assets it samples.
    """

    noise: Noise
    assets: AssetRandomness
    hides_sample: bool = False

    @classmethod
    def of(cls, budget: Budget | None, client: str, noise: Noise | None = None) -> Self:
        """That of the named `client` under a `budget`, perhaps with another source of `noise`."""
        if budget is None:
            return cls(Noise(), AssetRandomness())
        return cls(noise or budget.noise(client, "learner"), budget.asset_randomness(client))

    def bind(self, key: bytes) -> None:
        """Make the coming choices follow from a secret `key`."""
        self.noise.bind(derive(key, b"noise"))
        self.assets.bind(derive(key, b"assets"))
