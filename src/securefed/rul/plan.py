"""The plan: the public description of a run, which all parties share."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

import tomli_w
from pydantic import Field, ValidationInfo, field_validator

from securefed.crypto.identity import PublicIdentity
from securefed.errors import InputError
from securefed.learning.configuration import Configuration
from securefed.learning.settings import Table, TrainingSettings, TreeSettings
from securefed.protocol.manifest import MAX_CLIENTS, Manifest
from securefed.protocol.signed import option

OWN, WINDOWED = "an own model", "an own model with a window"
_OPTIMISER = set(TrainingSettings.model_fields) - {"seed", "rounds"}
# Beside those that all models have
SETTINGS_OF_MODEL = {
    "trend": {*_OPTIMISER, "hidden", "rows"},
    "mlp": {*_OPTIMISER, "hidden", "rows"},
    "lstm": {*_OPTIMISER, "hidden"},
    "convgru": {*_OPTIMISER, "hidden"},
    "gbdt": {"learning_rate", "depth", "bins", "feature_share", "rows"},
    "forest": {"feature_share", "rows"},
    "cox": {"rows"},
    "km": set(),
    OWN: {*_OPTIMISER, "window"},
    WINDOWED: {*_OPTIMISER, "rows", "window"},
}


class Data(Table):
    """The `[data]` table: which columns mean what. docs/own-data.md describes each key."""

    always_signed = (
        *("asset", "time", "horizon", "time_unit", "features", "regime", "bins", "ends_in_failure", "failed"),
        *("simulated", "credit"),
    )

    asset: str = Field(min_length=1)
    time: str = Field(min_length=1)
    horizon: float = Field(gt=0)
    time_unit: Literal["seconds", "minutes", "hours", "days"] | None = None  # for timestamps
    features: tuple[str, ...] = ()
    regime: tuple[str, ...] = Field(default=(), max_length=8)
    bins: dict[str, tuple[float, ...]] = {}  # edges, for the numeric regime columns
    ends_in_failure: bool | None = None
    failed: str | None = None
    simulated: bool = False
    credit: str | None = None

    @field_validator("bins")
    @classmethod
    def _check_bins(cls, bins: dict[str, tuple[float, ...]], info: ValidationInfo) -> Any:
        for column, edges in bins.items():
            if column not in info.data.get("regime", ()):
                raise ValueError(f"{column!r} is not in data.regime")
            if not 1 <= len(edges) <= 100 or list(edges) != sorted(set(edges)):
                raise ValueError(f"{column!r} needs 1 to 100 edges, in rising order")
        return bins


class Member(Table):
    """One `[[clients]]` entry. Only a simulation reads the paths `train` and `test`."""

    always_signed = ("name", "group", "key")

    name: str = Field(min_length=1, max_length=60)
    group: str | None = None  # clients of one group are scored together
    key: str | None = None  # the public identity, in a deployment
    train: str | None = None
    test: str | None = None


class Host(Table):
    """The `[coordinator]` table."""

    key: str  # the coordinator's public identity, to which a deployment pins its TLS


class Training(TreeSettings):
    """A field that the user leaves out takes the model's default, not the one written here."""

    always_signed = (
        *TreeSettings.always_signed,
        *("model", "strategy", "target", "label_cap", "features", "rows", "hidden"),
    )

    model: str = option(
        "trend",
        "trend, lstm, convgru, mlp, gbdt; a baseline: km, cox, forest; or your own: package.module:factory.",
    )
    strategy: Literal["fedavg", "fedper", "fedprox", "fedadam", "local", "central"] = option(
        "fedavg",
        "How clients train together; or a baseline: each client alone, or all data pooled.",
    )
    target: Literal["rul", "fraction"] = option("rul", "The remaining life, or its share of the whole life.")
    label_cap: float | None = option(None, "The largest RUL to learn and predict, if not the horizon.", gt=0)
    features: str = option("trend", "trend, own, fleet or thesis.")
    rows: int = option(48, "Rows or windows drawn from each asset in a step.", ge=1, le=4096)
    hidden: int = option(32, "The width of a network.", ge=1, le=4096)
    window: int | None = option(None, "An own model sees windows of this many rows.", ge=1, le=4096)
    architecture: str | None = Field(default=None, pattern=r"^[0-9a-f]{12}( -?[0-9]+\.[0-9]+){6}$")

    @property
    def is_network(self) -> bool:
        """Whether the model is a torch module."""
        return "weight_decay" not in foreign_settings(self.model)

    @property
    def federated(self) -> bool:
        """Whether the clients train together, through secure sums."""
        return self.strategy not in ("local", "central")


def is_own(model: str) -> bool:
    """Whether this names a user's own model, as `package.module:factory` does."""
    return ":" in model


def foreign_settings(model: str, window: int | None = None) -> set[str]:
    """The settings that belong to other models, and would have no effect on this one."""
    if is_own(model):
        model = WINDOWED if window else OWN
    return (
        set().union(*SETTINGS_OF_MODEL.values()) - SETTINGS_OF_MODEL[model]
        if model in SETTINGS_OF_MODEL
        else set()
    )


class Plan(Configuration):
    """The configuration of a RUL run, as its TOML file has it. Make one with `read` or `parse`."""

    always_signed = (
        *Configuration.always_signed,
        "format",
        "name",
        "split",
        "censor",
        "start",
        "coordinator",
    )

    format: Literal[1] = 1
    name: str = "federation"
    split: str | None = None  # how simulated clients were cut from the fleets, if they were
    censor: float | None = None  # the age at which a simulation cut the training records, if it did
    start: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")  # SHA-256 of a model to begin with
    drafted: tuple[str, ...] | None = None  # values that `init` took from the data, and nobody has reviewed
    assets: int | None = Field(default=None, ge=1, le=10**7)  # the default of `privacy.assets`
    data: Data
    coordinator: Host | None = None
    clients: tuple[Member, ...] = Field(min_length=1, max_length=MAX_CLIENTS)
    training: Training = Training()

    @classmethod
    def parse(cls, tables: Mapping[str, Any]) -> Self:
        plan = super().parse(tables)
        names = [member.name.casefold() for member in plan.clients]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"clients: two are named {twice!r}")
        if plan.assets and plan.privacy and plan.privacy.assets is None:
            return plan.with_options(assets=plan.assets)
        return plan

    @property
    def senders(self) -> int:
        return len(self.clients) // self.aggregation.cohorts if self.training.federated else 1

    def manifest(self) -> Manifest:
        """What the parties of a deployment sign. Every client needs its key."""
        roster = {member.name: PublicIdentity.from_text(member.key or "") for member in self.clients}
        return Manifest(self.aggregation, roster, self.public_bytes())

    def check_model_settings(self, given: Collection[str] = ()) -> None:
        """Refuse a setting of another model that is among the `given` options, or has left its default."""
        training = self.training
        for name in sorted(foreign_settings(training.model, training.window)):
            if name in given or getattr(training, name) != Training.model_fields[name].default:
                owners = [model for model, settings in SETTINGS_OF_MODEL.items() if name in settings]
                owners = [OWN] if name == "window" else owners
                raise InputError(
                    f"{name} has no effect on {training.model}: it belongs to {', '.join(owners)}"
                )

    def to_toml(self) -> str:
        """The plan's file, with every setting that its model uses."""
        tables = self.model_dump(mode="json", exclude_none=True)
        for name in foreign_settings(self.training.model, self.training.window):
            if tables["training"].get(name) == Training.model_fields[name].default:
                tables["training"].pop(name, None)
        settings = {name: tables.pop(name) for name in Configuration.model_fields if name in tables}
        return tomli_w.dumps(tables | settings)

    def public_bytes(self) -> bytes:
        """What the run id hashes: everything but the draft's mark and the paths, which serve simulation."""
        return self.signed_json(exclude={"drafted": True, "clients": {"__all__": {"train", "test"}}})
