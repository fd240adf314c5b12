"""The plan and the data at hand, set up for experiments."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import default_rng

from securefed.audit.views import Testbed
from securefed.audit.watch import NoiseSpy, Sum, watch
from securefed.dp.accounting import calibrate
from securefed.dp.events import Gaussian
from securefed.dp.noise import Noise
from securefed.experiments.run import Experiment
from securefed.learning.trainer import Trainer
from securefed.protocol.learner import Query, Vector
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan
from securefed.rul.splits import pooled
from securefed.rul.task import FleetTask

MOST_VALUES = 2**24  # of clients' vectors that a rerun records; it stops there


class Bench:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.plan = experiment, experiment.plan
        self.random = default_rng()
        self.testbed = Testbed.like(self.plan.aggregation, len(self.plan.clients))
        assets = pooled(experiment.federation.fleets)
        self.assets = [assets[index] for index in self.random.permutation(len(assets))]

    @cached_property
    def rerun(self) -> list[Sum]:
        """The plan itself, run again on all the data."""
        spy = NoiseSpy(Noise())
        learners = {name: replace(task, noise=spy).learner for name, task in self.experiment.tasks().items()}
        sums, values = [], 0
        training_sums = 0
        for seen in watch(self.plan.aggregation, learners, own_noise=spy):
            sums.append(seen)
            values += seen.query.length * len(seen.vectors)
            training_sums += next(iter(learners.values())).progress() > 0
            if values > MOST_VALUES and training_sums > 2 * self.plan.aggregation.cohorts:
                break
        return sums

    @cached_property
    def updates(self) -> list[Sum]:
        """The first cohort's sums of the model's updates, without those that prepare for them."""
        # The last label that repeats, since a count or a validation sum comes only once.
        labels = Counter(seen.query.label for seen in self.rerun)
        label = next((label for label in reversed(labels) if labels[label] > 1), None)
        label = label or max(self.rerun, key=lambda seen: seen.query.length).query.label
        updates = [seen for seen in self.rerun if seen.query.label == label]
        return [seen for seen in updates if seen.vectors.keys() == updates[0].vectors.keys()]

    def variant(self, **options: Any) -> Plan:
        """The plan with other options. Those of privacy apply only if it has any."""
        private = {"local_steps", "sampling_rate", "noise_seed", "zero_noise", "clip"}
        return self.plan.with_options(
            **{name: value for name, value in options.items() if self.plan.privacy or name not in private}
        )

    @cached_property
    def known_plan(self) -> Plan:
        """For an observer who knows every draw but the noise: each asset is in each sum, in one step."""
        return self.variant(local_steps=1, sampling_rate=1.0, noise_seed=secrets.randbits(62))

    def learner(
        self, plan: Plan, assets: Sequence[Asset], name: str = "target", noise: Noise | None = None
    ) -> Trainer:
        return FleetTask(plan, name, assets, self.experiment.model, noise=noise).learner

    def most_assets(self, wanted: int) -> int:
        """As many as one client may have."""
        privacy = self.plan.privacy
        return min(wanted, privacy.assets) if privacy and privacy.assets else wanted

    @cached_property
    def opening(self) -> tuple[list[Query], list[Vector], Trainer]:
        """The sums up to the first step of training, their totals, and a learner that has absorbed them."""
        learner = self.learner(self.known_plan, self.assets[: self.most_assets(12)])
        queries, totals = [], []
        while not learner.progress() and (query := learner.describe()):
            queries.append(query)
            totals.append(learner.contribute())
            learner.absorb(totals[-1])
        return self.with_whole_budget(queries), totals, learner

    def opening_vector(self, assets: Sequence[Asset]) -> Vector:
        """What a client with these assets sends in the opening sums, laid end to end."""
        learner, vectors = self.learner(self.known_plan, assets), []
        for total in self.opening[1]:
            vectors.append(learner.contribute())
            learner.absorb(total)
        return np.concatenate(vectors)

    def with_whole_budget(self, queries: Sequence[Query]) -> list[Query]:
        """These sums as if all of epsilon went to them. They then tell as much as the whole run could."""
        if (privacy := self.plan.privacy) is None:
            return list(queries)
        noise = 0.0 if privacy.zero_noise else calibrate(privacy.epsilon, privacy.delta, steps=len(queries))
        return [replace(query, charge=Gaussian(noise)) for query in queries]
