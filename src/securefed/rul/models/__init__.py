"""The models that a plan can name. Each is imported when first used, since most load torch."""

from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.trainer import Tensors, Trainer
from securefed.rul.features.pipelines import Compute, Features
from securefed.rul.fleet import Asset
from securefed.rul.models.factory import ModelOption, factory_of
from securefed.rul.plan import Plan
from securefed.rul.targets import Column
from securefed.rul.training import is_own

if TYPE_CHECKING:
    from securefed.rul.task import FleetTask

MAX_WEIGHTS = 2**25
LOCAL_EPOCHS = 2  # for FedProx and FedAdam, which need local steps, with a model whose default has none
MODULES = {
    "lifetime": "lifetime",
    "trend": "trend",
    "lstm": "lstm",
    "convgru": "convgru",
    "mlp": "mlp",
    "gbdt": "gbdt",
    **dict.fromkeys(("km", "cox", "forest"), "baselines"),
}


class Model(Protocol):
    """A way to learn the remaining life, and to predict it."""

    def defaults(self, plan: Plan) -> dict[str, Any]:
        """Options for what the plan leaves open, from public values alone. Refuses what it cannot run."""

    def weights(self, plan: Plan) -> int:
        """How many weights a network has, and 0 for any other model."""

    def check(self, task: FleetTask) -> None:
        """Refuse a client's task that the model cannot train. It comes before any secure sum."""

    def learner(self, task: FleetTask, compute: Compute, budget: Budget | None) -> Trainer:
        """The learner of the task's assets, given how to `compute` features and the `budget` left."""

    def outputs(
        self, plan: Plan, learnt: Tensors, assets: list[Asset], features: Iterable[Features] | None = None
    ) -> list[Column]:
        """What the model gives at every row of each asset, from that row and earlier ones.

        It is the plan's target as [rows], or the location and the log scale of a `Forecast` as [rows, 2].
        `features` take the place of the assets' own.
        """


def model_of(plan: Plan, factory: ModelOption | None = None, *, training: bool = False) -> Model:
    """The model of a resolved plan.

    Args:
        factory: the local option that gives the plan's own model, which must fit the plan's pin.
        training: the module must also have the pinned starting weights, and suit the plan's settings.
    """
    name = plan.training.model
    if not is_own(name):
        if factory not in (None, name):
            raise InputError(f"the plan has the built-in model {name}: leave out the option model")
        return _built_in(name)
    if factory is None:
        raise InputError(
            f"the plan names the own model {name!r}, and a plan never causes an import: "
            "give your copy of it as --model package.module:factory, or as model= in Python"
        )
    if not plan.training.architecture:
        raise InputError(missing_pin(plan, factory))
    from securefed.rul.models.own import OwnNetwork

    model = OwnNetwork.of(factory_of(factory))
    model.check_pin(plan, training=training)
    if training:
        model.check_module(plan)
    return model


def pinned(plan: Plan, factory: ModelOption) -> Plan:
    """A resolved plan with the architecture of the module that `factory` builds."""
    from securefed.rul.models.own import OwnNetwork

    return plan.with_options(architecture=OwnNetwork.of(factory_of(factory)).architecture(plan).text)


def missing_pin(plan: Plan, factory: ModelOption | None) -> str:
    """What to do about a resolved plan that names an own model, and does not pin it."""
    if factory is None:
        return "the plan does not pin its model: a site's `securefed join --model` prints the line to add"
    return (
        "the plan does not pin its model. If yours is the agreed one, every party adds this line under "
        f'[training]: architecture = "{pinned(plan, factory).training.architecture}"'
    )


def defaults_of(plan: Plan) -> dict[str, Any]:
    """The options that the plan's model sets where the plan leaves them open. It needs no factory."""
    training = plan.training
    if not is_own(training.model):
        found = _built_in(training.model).defaults(plan)
        if found.get("local_epochs") == 0 and (training.proximal or training.server_rate):
            return found | {"local_epochs": LOCAL_EPOCHS}
        return found
    from securefed.rul.models.own import defaults

    return defaults(plan)


def _built_in(name: str) -> Model:
    if name not in MODULES:
        raise InputError(
            f"there is no model named {name!r}: choose from {', '.join(MODULES)}, "
            "or give your own as package.module:factory"
        )
    model: Model = getattr(import_module(f"{__name__}.{MODULES[name]}"), name.upper())
    return model
