"""The plan: the public description of a run, which all parties share."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import tomli_w
from pydantic import Field, ValidationInfo, field_validator

from securefed.crypto.identity import PublicIdentity
from securefed.errors import InputError
from securefed.learning.configuration import Configuration
from securefed.learning.settings import Table
from securefed.protocol.manifest import MAX_CLIENTS, Manifest
from securefed.rul.site_tables import SiteTables
from securefed.rul.training import OWN, SETTINGS_OF_MODEL, Training, foreign_settings

# A typical reading and its spread
Reference = tuple[Annotated[float, Field(ge=-1e100, le=1e100)], Annotated[float, Field(gt=0, le=1e100)]]
# The different values of a column that a model tells apart
Labels = Annotated[tuple[str, ...], Field(max_length=100)]
NUMBER = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")
CONDITION = re.compile(r"\s*(<=|>=|!=|<|>|=)\s*(.*?)\s*")


def split_condition(text: str | None) -> tuple[str, str] | None:
    """The sign and the value in a condition such as "<= 0.9"."""
    return (match[1], match[2]) if (match := CONDITION.fullmatch(text or "")) else None


class Mark(NamedTuple):
    """A `column` that marks failures or repairs: by its `condition`, or without one by saying yes."""

    column: str
    condition: tuple[str, str] | None

    @property
    def is_limit(self) -> bool:
        """Whether the column is a sensor, whose last reading tells if an asset has failed."""
        return self.condition is not None and self.condition[0][0] in "<>"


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
    failed_when: str | None = None  # a condition on the column `failed`, such as "<= 0.9" or "= broken"
    repaired: str | None = Field(default=None, min_length=1)  # the column that marks repairs
    repaired_when: str | None = None
    downtime: bool | None = None  # rows that are marked after a failure's own row are time out of service
    component: str | None = Field(default=None, min_length=1)  # the one whose failures and repairs count
    age: str | None = Field(default=None, min_length=1)
    late_starts: bool | None = None  # lives may be first seen in mid-life; `age` implies it
    stop: str | None = Field(default=None, min_length=1)  # a row holds from its time until this column's
    changes_only: bool | None = None  # a row holds until the next one; `stop` implies it
    count_rows: bool | None = None  # a row is one step of time, and a table needs no time column
    optional: tuple[str, ...] | None = None  # the features that some sites lack
    categories: dict[str, Labels] | None = Field(default=None, max_length=100)
    events: dict[str, Labels] | None = Field(default=None, max_length=100)

    @property
    def starts_late(self) -> bool:
        """Whether the model is trained for lives that are first seen in mid-life."""
        return bool(self.age) if self.late_starts is None else self.late_starts

    @property
    def rows_hold(self) -> bool:
        """Whether a reading stays true until a later row changes it."""
        return bool(self.stop or self.changes_only)

    @property
    def marks(self) -> dict[str, Mark]:
        """The columns whose values mark "failures" and "repairs", if there are any."""
        found = {
            "failures": Mark(self.failed or "", split_condition(self.failed_when)),
            "repairs": Mark(self.repaired or "", split_condition(self.repaired_when)),
        }
        return {side: mark for side, mark in found.items() if mark.column and not mark.is_limit}

    @property
    def limit(self) -> Mark | None:
        """The sensor whose last reading tells if an asset has failed, if one does."""
        mark = Mark(self.failed or "", split_condition(self.failed_when))
        return mark if mark.is_limit else None

    @field_validator("failed_when", "repaired_when")
    @classmethod
    def _check_condition(cls, text: str | None, info: ValidationInfo) -> Any:
        if text is None:
            return None
        part = str(info.field_name).removesuffix("_when")
        if not info.data.get(part):
            raise ValueError(f"it needs a column in data.{part}")
        mark = Mark(part, split_condition(text))
        if not mark.condition or (
            mark.is_limit and not (part == "failed" and NUMBER.fullmatch(mark.condition[1]))
        ):
            raise ValueError(
                'give "= value, ..." or "!= value, ...", or for failures a limit such as "<= 0.95"'
            )
        return text

    @field_validator("bins")
    @classmethod
    def _check_bins(cls, bins: dict[str, tuple[float, ...]], info: ValidationInfo) -> Any:
        for column, edges in bins.items():
            if column not in info.data.get("regime", ()):
                raise ValueError(f"{column!r} is not in data.regime")
            if not 1 <= len(edges) <= 100 or list(edges) != sorted(set(edges)):
                raise ValueError(f"{column!r} needs 1 to 100 edges, in rising order")
        return bins


class Member(SiteTables):
    """One `[[clients]]` entry. Only a simulation reads its paths and its form."""

    always_signed = ("name", "group", "key")

    name: str = Field(min_length=1, max_length=60)
    group: str | None = None  # clients of one group are scored together
    key: str | None = None  # the public identity, in a deployment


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
        """What the run id hashes: everything but the draft's mark and the clients' paths and forms."""
        local = set(SiteTables.model_fields)
        return self.signed_json(exclude={"drafted": True, "clients": {"__all__": local}})
