"""The models that a plan can name. Each is imported when first used, since most load torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.trainer import Tensors, Trainer
from securefed.rul.features.pipelines import Features
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan
from securefed.rul.targets import Column

if TYPE_CHECKING:
    from securefed.rul.task import FleetTask

MODULES = {
    "trend": "trend",
    "lstm": "lstm",
    "convgru": "convgru",
    "mlp": "mlp",
    "gbdt": "gbdt",
    **dict.fromkeys(("km", "cox", "forest"), "baselines"),
}


class Model(Protocol):
    def defaults(self, plan: Plan) -> dict[str, Any]:
        """Options for what the plan leaves open, from public values alone. Refuses what it cannot run."""

    def weights(self, plan: Plan) -> int:
        """How many weights a network has, and 0 for any other model."""

    def check(self, task: "FleetTask") -> None:
        """Refuse a client's task that the model cannot train. It comes before any secure sum."""

    def learner(self, task: "FleetTask", features: list[Features], budget: Budget | None) -> Trainer:
        """The learner of the task's assets, given each one's `features` and the `budget` that they left."""

    def outputs(self, plan: Plan, learnt: Tensors, assets: list[Asset]) -> list[Column]:
        """The plan's target, estimated at every row of each asset from that row and earlier ones."""


def model_of(plan: Plan) -> Model:
    name = plan.training.model
    if name not in MODULES:
        raise InputError(f"there is no model named {name!r}: choose from {', '.join(MODULES)}")
    model: Model = getattr(import_module(f"{__name__}.{MODULES[name]}"), name.upper())
    return model
