"""The plan: the public description of a run, which all parties share."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import Field, ValidationInfo, field_validator

from securefed.crypto.identity import PublicIdentity
from securefed.errors import InputError
from securefed.learning.configuration import Configuration
from securefed.learning.settings import Table
from securefed.protocol.manifest import MAX_CLIENTS, Manifest
from securefed.rul.training import OWN, SETTINGS_OF_MODEL, Training, foreign_settings

# A typical reading and its spread
Reference = tuple[Annotated[float, Field(ge=-1e100, le=1e100)], Annotated[float, Field(gt=0, le=1e100)]]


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
    reference: dict[str, Reference | tuple[Reference, ...]] | None = None  # by sensor, or by regime too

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
    def turns(self) -> int:
        """How many sums it takes until every client has been in one."""
        return self.aggregation.cohorts if self.training.federated else 1

    @property
    def senders(self) -> int:
        return len(self.clients) // self.aggregation.cohorts if self.training.federated else 1

    @property
    def calibration_share(self) -> float:
        from securefed.rul.calibration import calibration_share

        return calibration_share(self)

    def with_first_defaults(self) -> Self:
        """A copy that resolves as it did before `lifetime` and intervals were the defaults."""
        return self.with_defaults({"model": "trend", "intervals": False})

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
