"""The one interface between a kind of training and the client that carries it out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from securefed.dp.noise import Noise
from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.configuration import Configuration
from securefed.learning.randomness import Randomness
from securefed.learning.trainer import Trainer


@dataclass(frozen=True, eq=False)
class Task[Settings: Configuration, Unit, Outcome](ABC):
    """One client's part in a run. `dataclasses.replace` gives a task with a new learner.

    Args:
        configuration: what all parties have agreed on.
        client: names the client in messages, and seeds its order of batches.
        assets: its training data, with one entry an asset.
        noise: the source of any noise that the learner adds by itself, in place of a fresh one.
    """

    configuration: Settings
    client: str
    assets: Sequence[Unit]
    noise: Noise | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        """The last check that may depend on a client's data comes before the client joins."""
        privacy, count = self.configuration.privacy, len(self.assets)
        if not count:
            raise InputError(f"client {self.client!r} has no assets to train on")
        if privacy and privacy.unit == "asset" and privacy.assets is not None and count > privacy.assets:
            raise InputError(
                f"client {self.client!r} has {count} assets, more than privacy.assets = {privacy.assets}"
            )

    @cached_property
    def randomness(self) -> Randomness:
        """The source of the random choices that the learner makes under differential privacy."""
        return Randomness.of(self.configuration.budget, self.client, self.noise)

    @cached_property
    def learner(self) -> Trainer:
        """It is built on first use, which raises `InputError` if the task cannot be trained."""
        return self._build_learner(self.configuration.budget)

    @abstractmethod
    def _build_learner(self, budget: Budget | None) -> Trainer: ...

    @abstractmethod
    def digest(self) -> bytes:
        """A hash of the training data, by which a run that resumes knows that it is the same."""

    @abstractmethod
    def result(self) -> Outcome:
        """The model, as far as it has been trained."""
