"""Simulations of a run on fleets of assets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from securefed.audit.simulator import AnyTask, Simulator
from securefed.errors import InputError
from securefed.experiments.origin import Origin
from securefed.experiments.run import Experiment, prepare
from securefed.learning.configuration import Configuration
from securefed.protocol.learner import Vector
from securefed.rul.estimates import estimates_of
from securefed.rul.features.references import SPREAD, TYPICAL, WITH_LEVELS, references_share
from securefed.rul.fleet import Asset, Federation
from securefed.rul.models import model_of
from securefed.rul.models.factory import ModelOption
from securefed.rul.plan import Plan

NO_LEVEL = 1e100  # a spread in which every reading is typical


class FleetSimulator(Simulator):
    """The simulator of an `experiment`, whose assets have sensors, regimes and a remaining life."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment.tasks())
        self.plan, self.model = experiment.plan, experiment.model

    def task(self, configuration: Configuration, assets: Sequence[Asset], **changes: Any) -> AnyTask:
        """It trains on all of these `assets`, since a canary that is held out shows nothing."""
        return super().task(configuration, assets, has_tests=True, **changes)

    def canary(self, asset: Asset, number: int = 0) -> Asset:
        """No model fits an asset that is said to be at its end all its life."""
        earlier = tuple((end, True) for end, _ in asset.earlier)
        return replace(asset, name=f"canary {number}", rul=np.zeros(len(asset)), failed=True, earlier=earlier)

    def outlier(self, asset: Asset) -> Asset:
        return replace(self.canary(asset), sensors=asset.sensors * self.spikes(asset.sensors.shape))

    def variant(self, **options: Any) -> Configuration:
        """If the run bought no reference values, neither does a variant that could, so the sums match."""
        plan, variant = self.plan, super().variant(**options)
        if not plan.privacy or plan.training.features not in WITH_LEVELS or references_share(plan):
            return variant
        without = dict.fromkeys(plan.data.features, (0.0, NO_LEVEL))
        return _with_reference(variant, without | (plan.data.reference or {}))

    def for_small_fleets(self, **options: Any) -> Configuration:
        """Reference values that the run bought are public here, since a few assets could not buy them."""
        plan, variant = self.plan, self.variant(**options)
        if plan.training.features not in WITH_LEVELS or not references_share(plan):
            return variant
        learnt = self.opening[2].export()
        spread = np.where(learnt[SPREAD] > 0, learnt[SPREAD], NO_LEVEL)
        by_sensor = np.array([learnt[TYPICAL], spread]).T.tolist()
        return _with_reference(variant, dict(zip(plan.data.features, by_sensor, strict=True)))

    def model_output(self, task: AnyTask, asset: Asset) -> Vector:
        """The predictions at each row of the asset, and the location and log scale of any intervals."""
        plan, learnt = task.configuration, task.learner.export()
        found = estimates_of(plan, learnt, self.model.outputs(plan, learnt, [asset])[0], asset.age)
        return np.nan_to_num(np.concatenate([found.output, found.location, np.log(found.scale)]))


def _with_reference(plan: Configuration, reference: Mapping[str, Any]) -> Plan:
    tables = plan.model_dump()
    tables["data"]["reference"] = reference
    return Plan.parse(tables)


def experiment_of(
    folder: Path, plan: Plan, data: Path | str | Federation | None, model: ModelOption | None
) -> Experiment:
    """The signed `plan` with its own `model`, on `data` or else on what the run's `folder` names."""
    if not isinstance(data, Path | str | Federation | None):
        raise InputError(
            f"for a run with a plan, data is a path or a federation, not a {type(data).__name__}"
        )
    model_of(plan, model)  # It refuses another model, which `prepare` would take in place of the signed one.
    origin = Origin.of_run(folder)
    loaded = data if isinstance(data, Federation) else origin.load(plan.name, Path(data) if data else None)
    settings: dict[str, Any] = {
        "training": plan.training,
        "aggregation": plan.aggregation,
        "privacy": plan.privacy,
    }
    settings["start"] = None  # a rerun begins from the seed, since the earlier model is not at hand
    loaded = replace(loaded, plan=loaded.plan.model_copy(update=settings))
    clients = len(plan.clients) if plan.split and not loaded.plan.split else None
    split = plan.split if clients else None
    experiment = prepare(
        loaded, clients=clients, split=split, holdout=origin.holdout, censor=plan.censor, model=model
    )
    if list(experiment.federation.fleets) != [member.name for member in plan.clients]:
        raise InputError("the data at hand is not that of the plan's clients")
    if experiment.plan.data.features != plan.data.features:
        raise InputError("the data at hand does not have the plan's features")
    return replace(experiment, federation=replace(experiment.federation, plan=plan))
