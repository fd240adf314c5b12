"""The default model: small networks that give a distribution of the remaining life."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, tee
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import linear, silu, softplus

from securefed.learning.budget import Budget
from securefed.learning.examples import Rows
from securefed.learning.network import NetworkLearner, Objective
from securefed.learning.strategies import network_learner
from securefed.learning.trainer import Tensors, Trainer
from securefed.rul.adequacy import client_clip
from securefed.rul.features.context import unknown_names
from securefed.rul.features.pipelines import FEWEST_BATCHED, Compute, Features
from securefed.rul.features.readings import steadied
from securefed.rul.features.references import WITH_WEAR, has_references
from securefed.rul.fleet import Asset
from securefed.rul.forecast import offset_at
from securefed.rul.held_out import enough_to_score, folds_of
from securefed.rul.landmarks import Landmarks, spread_in_time
from securefed.rul.late_starts import late_starts
from securefed.rul.models.network import Network, passes
from securefed.rul.plan import Plan
from securefed.rul.targets import Column, label_cap
from securefed.rul.task import FleetTask

MEMBERS = 4  # without differential privacy, each of which leaves out one fold of the assets
# One member errs more than their mean does, so calibration sees it moved this far towards that mean.
SEEN_SHARE = 0.2
FIRST_LOCATION, FIRST_LOG_SCALE, DRIFT_SLOPE = -0.3, -1.9, -0.35  # more drift means less life
STRETCH_GAIN = 0.3
TEMPERING = 0.75  # the power of its scale by which a row weighs
MOST_MOMENTS = 200  # of an asset, kept for training
MOST_WEIGHT = 8.0  # in label caps: a longer record weighs no more
DURATION = 3  # among the columns of the targets
CLIENT_ROUNDS, CLIENT_JITTER = 50, 0.04


@dataclass(frozen=True)
class Recipe:
    """A network's first weights, and its layers' gains, which decide how they share a clipped gradient."""

    activation: Callable[[Tensor], Tensor]
    body_deviation: float
    mix_deviation: float
    mix_gain: float
    linear_gain: float
    head_gain: float


EXACT = Recipe(
    torch.tanh, body_deviation=0.1, mix_deviation=0.3, mix_gain=1.0, linear_gain=0.2, head_gain=1.0
)
PRIVATE = Recipe(silu, body_deviation=0.15, mix_deviation=1.0, mix_gain=0.3, linear_gain=0.2, head_gain=0.3)


class Lifetime(nn.Module):
    """Maps rows of `width` features to [..., members, 2]: each member's location and log scale.

    A member adds one hidden layer and a linear term to a fixed first guess. Its head has four numbers, which
    rescale and shift the location, and make the log scale a line in it. What a record lacks, which the
    last features tell, widens the scale.
    """

    def __init__(self, plan: Plan, width: int) -> None:
        super().__init__()
        self.recipe = recipe = PRIVATE if plan.privacy else EXACT
        members, hidden = 1 if plan.privacy else MEMBERS, plan.training.hidden
        self.body = nn.Linear(width, members * hidden)
        self.linear = nn.Linear(width, members, bias=False)
        self.mix = nn.Parameter(torch.randn(members, hidden) * recipe.mix_deviation / hidden**0.5)
        self.head = nn.Parameter(torch.zeros(4, members))
        nn.init.normal_(self.body.weight, std=recipe.body_deviation)
        nn.init.normal_(self.body.bias, std=0.4)
        nn.init.zeros_(self.linear.weight)
        self.unknowns = len(unknown_names(plan.data))
        if self.unknowns:
            self.doubt = nn.Linear(self.unknowns, members, bias=False)
            nn.init.zeros_(self.doubt.weight)

    def forward(self, rows: Tensor) -> Tensor:
        recipe = self.recipe
        # One product with blocks on the diagonal is faster than one for each member.
        blocks = torch.eye(len(self.mix), device=rows.device)[..., None] * (recipe.mix_gain * self.mix)
        score = linear(recipe.activation(self.body(rows)), blocks.flatten(1))
        score = score + recipe.linear_gain * self.linear(rows) + DRIFT_SLOPE * rows[..., :1]
        gain, shift, widening, slope = (recipe.head_gain * self.head).unbind()
        location = torch.addcmul(FIRST_LOCATION + shift, 1 + STRETCH_GAIN * gain, score)
        log_scale = torch.addcmul(FIRST_LOG_SCALE + widening, slope, location.clamp(-3, 1))
        if self.unknowns:
            log_scale = log_scale + recipe.head_gain * self.doubt(rows[..., -self.unknowns :])
        return torch.stack([location, log_scale.clamp(-5, 1)], -1)


def censored_likelihood(outputs: Tensor, targets: Tensor) -> Tensor:
    """Each asset's weighted mean of the negative log likelihood, over its rows and the members.

    A row's targets are as `_weighted` gives them. Rows weigh by a power of their scale (Seitzer et al.,
    2022), or those just before a failure would take up the whole network.
    """
    location, log_scale = outputs.unbind(-1)
    survived, now, failed, weight, fold = targets[..., None].unbind(-2)
    sharpness = (-log_scale).exp()
    then = (survived - location) * sharpness
    losses = softplus(then) - softplus((now - location) * sharpness) + failed * (softplus(-then) + log_scale)
    is_taught = fold != torch.arange(outputs.shape[-2], device=fold.device)
    return (losses * (weight * is_taught * (TEMPERING * log_scale.detach()).exp())).mean((-1, -2))


class Moments(Rows):
    """A client's assets at moments that are spread over their time, with their features at the landmarks."""

    def __init__(self, task: FleetTask, compute: Compute) -> None:
        plan, inputs, targets, landmarks, owners = task.configuration, [], [], [], []
        self.folds = folds_of(plan, task.client, task.assets, MEMBERS)
        self.at_landmarks, cap = [], label_cap(plan)
        by_asset, ahead = tee(_records(plan, asset) for asset in task.assets)
        found = compute(chain.from_iterable(ahead))
        for index, (records, fold) in enumerate(zip(by_asset, self.folds, strict=True)):
            own_inputs, own_targets = [], []
            for record, features in zip(records, found, strict=False):
                rows, _, duration = spread_in_time(record, cap, min(MOST_MOMENTS, 2 * len(record)))
                landmarks.append(Landmarks.of(plan, [record]))
                owners.append(index)
                self.at_landmarks.append(torch.from_numpy(features[landmarks[-1].row[0]]))
                own_inputs.append(features[rows])
                own_targets.append(_targets(plan, record, rows, duration, fold))
            inputs.append(torch.from_numpy(np.concatenate(own_inputs)))
            targets.append(_weighted(plan, own_targets))
        self.landmarks = Landmarks.joined(landmarks, owners)
        self.are_many = len(task.assets) >= FEWEST_BATCHED and not plan.privacy
        super().__init__([asset.name for asset in task.assets], inputs, targets, plan.training.rows)


def _records(plan: Plan, asset: Asset) -> list[Asset]:
    """An asset's lives, with rows in their silences if the features have those, and any late starts."""
    lives = asset.lives
    if plan.training.features in WITH_WEAR:
        lives = [steadied(life, plan.data.horizon)[0] for life in lives]
    return [*lives, *late_starts(plan, lives)]


def _targets(plan: Plan, life: Asset, rows: NDArray[np.intp], duration: Column, fold: int) -> Column:
    """For each of the `rows`: the time survived and no time at all, both as `Forecast` transforms them;
    whether the life failed then; the time that the row stands for; and the member that must not learn from
    it.
    """
    survived, offset = life.rul[rows] / label_cap(plan), offset_at(plan, life.age[rows])
    failed = np.full(len(rows), life.failed)
    if plan.training.target == "rul":
        failed, survived = failed & (survived < 1), np.minimum(survived, 1)
    logarithms = np.log(np.fmax(survived, 0) + offset), np.log(offset)
    duration = np.where(np.isnan(survived), 0, duration)
    return np.column_stack([*logarithms, failed, duration, np.full(len(rows), fold)])


def _weighted(plan: Plan, records: list[Column]) -> Tensor:
    """The `_targets` of one asset's `records` together, with weights in place of the durations."""
    durations = [own[:, DURATION] for own in records]
    totals = np.array([own.sum() for own in durations])
    shares = np.minimum(totals, MOST_WEIGHT) if plan.training.target == "rul" else np.ones(len(totals))
    factors = np.divide(shares, totals, out=np.zeros_like(totals), where=totals > 0)
    targets = np.concatenate(records)
    targets[:, DURATION] *= factors.repeat(list(map(len, records))) * len(targets)
    return torch.from_numpy(targets.astype(np.float32))


class LifetimeNetwork(Network):
    """The model `lifetime`. Each asset is judged by the member that did not train on it."""

    def learner(self, task: FleetTask, compute: Compute, budget: Budget | None) -> Trainer:
        plan, examples = task.configuration, Moments(task, compute)
        objective = Objective(
            task.client, self._started(task), self.losses, examples, self.personal(plan), separable=True
        )
        return network_learner(objective, plan.training, budget, task.randomness)

    def outputs(
        self, plan: Plan, learnt: Tensors, assets: list[Asset], features: Iterable[Features] | None = None
    ) -> list[Column]:
        return [members.mean(axis=1) for members in super().outputs(plan, learnt, assets, features)]

    def at_landmarks(self, learner: Trainer) -> tuple[Landmarks, list[Column]]:
        assert isinstance(learner, NetworkLearner)
        module, moments = learner.module_at(learner.checkpoint()).cpu(), _moments_of(learner)
        outputs = passes(module, moments.at_landmarks, together=moments.are_many)
        return moments.landmarks, [
            own.mean(axis=1) if fold < 0 else own[:, fold] + SEEN_SHARE * (own.mean(axis=1) - own[:, fold])
            for own, fold in zip(outputs, moments.folds[moments.landmarks.asset], strict=True)
        ]

    def unseen(
        self, plan: Plan, learnt: Tensors, learner: Trainer, assets: Sequence[Asset]
    ) -> tuple[list[Asset], list[Column]]:
        folds = np.where(enough_to_score(plan, assets), _moments_of(learner).folds, -1)
        unseen = [asset for asset, fold in zip(assets, folds, strict=True) if fold >= 0]
        outputs = super().outputs(plan, learnt, unseen)
        return unseen, [own[:, fold] for own, fold in zip(outputs, folds[folds >= 0], strict=True)]


def _moments_of(learner: Trainer) -> Moments:
    assert isinstance(learner, NetworkLearner)
    assert isinstance(learner.objective.examples, Moments)
    return learner.objective.examples


def defaults(plan: Plan) -> dict[str, Any]:
    """The options that `lifetime` takes where the plan leaves them open."""
    # Under privacy the rises would cost more noise than they are worth.
    features = ("levels" if has_references(plan) else "wear") if plan.privacy else "rises"
    common: dict[str, Any] = {"features": features, "average": 0.3}
    if plan.privacy and plan.privacy.unit == "asset":
        steps = {"rounds": 100, "learning_rate": 0.04, "momentum": 0.7, "clip": 0.2}
        return common | steps | {"hidden": 12, "rows": 8, "average": 0.4}
    if plan.privacy:
        clip = client_clip(plan, CLIENT_ROUNDS, CLIENT_JITTER)
        steps = {"rounds": CLIENT_ROUNDS, "clip": clip, "learning_rate": 0.1, "momentum": 0.5}
        return common | steps | {"hidden": 12, "rows": 16, "batch_size": 32, "local_epochs": 2}
    steps = {"rounds": 240, "learning_rate": 0.04, "weight_decay": 0.1, "local_epochs": 0}
    return common | steps | {"hidden": 32, "rows": 8, "batch_size": 256}


LIFETIME = LifetimeNetwork(Lifetime, defaults, rowwise=True, losses=censored_likelihood)
