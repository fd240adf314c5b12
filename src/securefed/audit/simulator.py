"""A run's tasks, set up for the audit's simulations."""

import secrets
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import default_rng

from securefed.audit.views import Testbed
from securefed.audit.watch import RecordedNoise, RoundRecord, watch
from securefed.dp.accounting import calibrate
from securefed.dp.events import Gaussian
from securefed.learning.configuration import Configuration
from securefed.learning.settings import Privacy
from securefed.learning.task import Task
from securefed.learning.trainer import Trainer
from securefed.protocol.learner import Query, Vector
from securefed.rul.calibration import LABEL as CALIBRATION

MOST_VALUES = 2**24  # of clients' vectors that a rerun records; it stops there
MOST_ASSETS = 256  # that are read for the small fleets of the measurements
AnyTask = Task[Any, Any, Any]


class Simulator(ABC):
    """Runs the `tasks` of a run's clients again, by name, and variants of them on random `assets`.

    An asset is opaque here. A subclass has the little that depends on what it is.
    """

    def __init__(self, tasks: Mapping[str, AnyTask]) -> None:
        self._task = next(iter(tasks.values()))
        self.configuration: Configuration = self._task.configuration
        self.names, self.sizes = list(tasks), [len(task.assets) for task in tasks.values()]
        self.random = default_rng()
        self.testbed = Testbed.like(self.configuration.aggregation, len(tasks))
        pool = [(task.assets, index) for task in tasks.values() for index in range(len(task.assets))]
        chosen = (pool[number] for number in self.random.permutation(len(pool))[:MOST_ASSETS])
        self.assets = [self.kept(assets[index]) for assets, index in chosen]
        self._noise = RecordedNoise()
        self._learners = {name: replace(task, noise=self._noise).learner for name, task in tasks.items()}

    def kept(self, asset: Any) -> Any:
        """An `asset` of a client's data, in the form in which `assets` keeps it."""
        return asset

    @abstractmethod
    def canary(self, asset: Any, number: int = 0) -> Any:
        """A copy of `asset` whose gradient stays large in a `canary_task`. Copies differ in `number`."""

    @abstractmethod
    def outlier(self, asset: Any) -> Any:
        """A canary in which a tenth of the inputs are a thousand times as large."""

    @abstractmethod
    def model_output(self, task: AnyTask, asset: Any) -> Vector:
        """What the trained model of `task` shows to an observer who asks about `asset`."""

    def task(self, configuration: Configuration, assets: Sequence[Any], **changes: Any) -> AnyTask:
        """The run's task with another `configuration`, other `assets`, and `changes` to other fields."""
        return replace(self._task, configuration=configuration, assets=assets, **changes)

    def canary_task(self, configuration: Configuration, assets: Sequence[Any], **changes: Any) -> AnyTask:
        """As `task`, for fleets that hold canaries and for those that they are compared with."""
        return self.task(configuration, assets, **changes)

    def spikes(self, shape: Sequence[int]) -> Vector:
        """The factors that make an `outlier` of inputs of this `shape`."""
        return np.where(self.random.random(shape) < 0.1, 1e3, 1)

    @cached_property
    def rerun(self) -> list[RoundRecord]:
        """The rounds of the run itself, run again on all the data."""
        rules, records, values, training_sums = self.configuration.aggregation, [], 0, 0
        for seen in watch(rules, self._learners, own_noise=self._noise):
            records.append(seen)
            values += seen.query.length * len(seen.vectors)
            if self._learners[self.names[0]].progress():
                training_sums += 1
            if values > MOST_VALUES and training_sums > 2 * rules.cohorts:
                break
        self._learners.clear()  # to free their memory
        return records

    @cached_property
    def updates(self) -> list[RoundRecord]:
        """The first cohort's sums of the model's updates, without those that prepare or calibrate them."""
        # The last label that repeats, since a count or a validation sum comes only once.
        labels = Counter(seen.query.label for seen in self.rerun if seen.query.label != CALIBRATION)
        label = next((label for label in reversed(labels) if labels[label] > 1), None)
        label = label or max(self.rerun, key=lambda seen: seen.query.length).query.label
        updates = [seen for seen in self.rerun if seen.query.label == label]
        return [seen for seen in updates if seen.vectors.keys() == updates[0].vectors.keys()]

    def variant(self, **options: Any) -> Configuration:
        """The configuration with other `options`. Those of privacy apply only if it has any."""
        if self.configuration.privacy is None:
            options = {name: value for name, value in options.items() if name not in Privacy.model_fields}
        return self.configuration.with_options(**options)

    def for_small_fleets(self, **options: Any) -> Configuration:
        """A `variant` whose training on a few assets has the inputs that the run's own had."""
        return self.variant(**options)

    @cached_property
    def known_draws(self) -> Configuration:
        """For an observer who knows every draw but the noise: each asset is in each sum, in one step."""
        return self.variant(local_steps=1, sampling_rate=1.0, noise_seed=secrets.randbits(62))

    def most_assets(self, wanted: int) -> int:
        """`wanted`, or as many assets as one client may have if that is fewer."""
        privacy = self.configuration.privacy
        return min(wanted, privacy.assets) if privacy and privacy.assets else wanted

    @cached_property
    def opening(self) -> tuple[list[Query], list[Vector], Trainer]:
        """The sums up to the first step of training, their totals, and a learner that has absorbed them."""
        learner = self.task(self.known_draws, self.assets[: self.most_assets(12)]).learner
        queries, totals = list[Query](), list[Vector]()
        while not learner.progress() and (query := learner.describe()):
            total = learner.contribute()
            # A private statistic of so few assets finds nothing, and the later sums would then be empty.
            if query.charge and len(queries) < self.updates[0].round:
                seen = self.rerun[len(queries)]
                if (seen.query.label, seen.query.length) == (query.label, query.length):
                    total = seen.total
            queries.append(query)
            totals.append(total)
            learner.absorb(total)
        return self.with_whole_budget(queries), totals, learner

    def opening_vector(self, assets: Sequence[Any]) -> Vector:
        """What a client with these `assets` sends in the opening sums, laid end to end."""
        learner, vectors = self.task(self.known_draws, assets).learner, []
        for total in self.opening[1]:
            vectors.append(learner.contribute())
            learner.absorb(total)
        return np.concatenate(vectors)

    def with_whole_budget(self, queries: Sequence[Query]) -> list[Query]:
        """These sums as if all of epsilon went to them. They then tell as much as the whole run could."""
        if (privacy := self.configuration.privacy) is None:
            return list(queries)
        noise = 0.0 if privacy.zero_noise else calibrate(privacy.epsilon, privacy.delta, steps=len(queries))
        return [replace(query, charge=Gaussian(noise)) for query in queries]
