"""The public settings that learners follow."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, ValidationError

from securefed.errors import InputError
from securefed.protocol.signed import Signable

MAX_FILE_BYTES = 2**20


class Table(Signable):
    model_config = ConfigDict(allow_inf_nan=False)

    @classmethod
    def parse(cls, tables: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(tables)
        except ValidationError as error:
            first = error.errors()[0]
            given = "" if first["type"] == "missing" else f" (got {first['input']!r:.80})"
            raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}{given}") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise InputError(f"a plan or site file holds at most {MAX_FILE_BYTES:,} bytes")
            return cls.parse(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path}: {error}") from None


class Fitting(Table):
    always_signed: ClassVar[tuple[str, ...]] = (
        *("seed", "rounds", "local_epochs", "batch_size", "learning_rate", "weight_decay", "momentum"),
        *("schedule", "average", "validation"),
    )

    seed: int = Field(default=0, ge=0, lt=2**63)
    rounds: int = Field(default=100, ge=1, le=100_000)
    local_epochs: int = Field(default=1, ge=1, le=1000)
    batch_size: int = Field(default=16, ge=1)  # in assets
    learning_rate: float = Field(default=0.01, gt=0, le=1)
    weight_decay: float = Field(default=0.0, ge=0, le=1)
    momentum: float = Field(default=0.9, ge=0, lt=1)  # Adam's first decay rate
    schedule: Literal["constant", "cosine"] = "constant"
    average: float = Field(default=0.0, ge=0, le=1)  # the last share of the rounds, whose models are averaged
    validation: float = Field(default=0.0, ge=0, lt=1)  # the share of assets that choose the best round


class Growing(Fitting):
    """For boosted trees, `rounds` is the number of trees. Each takes `depth` sums."""

    always_signed: ClassVar[tuple[str, ...]] = (*Fitting.always_signed, "depth", "bins", "feature_share")

    depth: int = Field(default=4, ge=1, le=8)
    bins: int = Field(default=32, ge=2, le=256)
    feature_share: float = Field(default=1.0, gt=0, le=1)  # of the features, drawn for each tree


class Privacy(Table):
    always_signed = (
        *("epsilon", "delta", "unit", "trust", "assets", "clip", "sampling_rate", "local_steps"),
        *("zero_noise", "noise_seed"),
    )

    epsilon: float = Field(ge=0.01, le=1000)
    delta: float = Field(default=1e-5, ge=1e-12, le=0.1)
    unit: Literal["asset", "client"] = "asset"
    trust: Literal["distributed", "local"] = "distributed"
    assets: int | None = Field(default=None, ge=1, le=10**7)
    clip: float = Field(default=1.0, ge=1e-6, le=1e6)
    sampling_rate: float = Field(default=1.0, ge=1e-6, le=1)
    local_steps: int = Field(default=1, ge=1, le=10_000)
    # For experiments only: either one voids the guarantee.
    zero_noise: bool = False
    noise_seed: int | None = Field(default=None, ge=0)

    @property
    def guaranteed(self) -> bool:
        return not self.zero_noise and self.noise_seed is None
