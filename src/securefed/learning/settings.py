"""The public settings that learners follow."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, ValidationError

from securefed.errors import InputError
from securefed.protocol.signed import Signable, option

MAX_FILE_BYTES = 2**20


class Table(Signable):
    """A table of settings that users write, so that a fault in it is an `InputError`."""

    model_config = ConfigDict(allow_inf_nan=False)

    @classmethod
    def parse(cls, tables: Mapping[str, Any]) -> Self:
        """The settings in `tables`, which are nested as in TOML or JSON."""
        try:
            return cls.model_validate(tables)
        except ValidationError as error:
            first = error.errors()[0]
            given = "" if first["type"] == "missing" else f" (got {first['input']!r:.80})"
            raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}{given}") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        """The settings in the TOML file at `path`."""
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise InputError(f"a plan or site file holds at most {MAX_FILE_BYTES:,} bytes")
            return cls.parse(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path}: {error}") from None


class TrainingSettings(Table):
    """How any model is trained: the part of the `[training]` table that needs no RUL."""

    always_signed: ClassVar[tuple[str, ...]] = (
        *("seed", "rounds", "local_epochs", "batch_size", "learning_rate", "weight_decay", "momentum"),
        *("schedule", "average", "validation"),
    )

    seed: int = option(0, "Seeds initial weights, splits and batches, never keys or noise.", ge=0, lt=2**63)
    rounds: int = option(100, "Rounds of training, or the number of trees.", ge=1, le=100_000)
    local_epochs: int = option(
        1, "Passes over a client's assets in a round, without epsilon; 0 is one shared step.", ge=0, le=1000
    )
    batch_size: int = option(16, "The most assets of one client in a step, without epsilon.", ge=1)
    learning_rate: float = option(0.01, "The step size, or the shrinkage of trees.", gt=0, le=1)
    weight_decay: float = option(0.0, "The optimiser's weight decay, as in torch.optim.", ge=0, le=1)
    momentum: float = option(0.9, "The decay rate of the gradient's running mean.", ge=0, lt=1)
    schedule: Literal["constant", "cosine"] = option("constant", "How the step size changes over the rounds.")
    average: float = option(0.0, "The last share of the rounds, whose models are averaged.", ge=0, le=1)
    validation: float = option(0.0, "The share of the assets whose loss picks the best round.", ge=0, lt=1)
    optimiser: Literal["adamw", "adam", "sgd", "rmsprop"] = option("adamw", "What takes the gradient steps.")
    l1_penalty: float = option(
        0.0, "Adds this times the sum of the weights' sizes to the loss.", ge=0, le=1e6
    )
    l2_penalty: float = option(
        0.0, "Adds this times the sum of the weights' squares to the loss.", ge=0, le=1e6
    )
    proximal: float = option(
        0.0, "FedProx's mu: how hard local steps are pulled to the shared model.", ge=0, le=1e6
    )
    server_rate: float = option(
        0.0, "FedAdam's step size on the mean update; 0 is plain averaging.", ge=0, le=1
    )


class TreeSettings(TrainingSettings):
    """For boosted trees, `rounds` is the number of trees. Each takes `depth` sums."""

    always_signed: ClassVar[tuple[str, ...]] = (
        *TrainingSettings.always_signed,
        "depth",
        "bins",
        "feature_share",
    )

    depth: int = option(4, "Levels of a boosted tree.", ge=1, le=8)
    bins: int = option(32, "Bins of a feature, for boosted trees.", ge=2, le=256)
    feature_share: float = option(1.0, "The share of the features that a tree may use.", gt=0, le=1)


class Privacy(Table):
    """The `[privacy]` table. A run without one has no differential privacy."""

    always_signed = (
        *("epsilon", "delta", "unit", "trust", "assets", "clip", "sampling_rate", "local_steps"),
        *("zero_noise", "noise_seed"),
    )

    epsilon: float = option(
        ..., "Turns differential privacy on. Less is more private; inf is off.", ge=0.01, le=1000
    )
    delta: float = option(1e-5, "The chance that epsilon fails to hold.", ge=1e-12, le=0.1)
    unit: Literal["asset", "client"] = option("asset", "What epsilon protects.")
    trust: Literal["distributed", "local"] = option(
        "distributed", "Clients share the noise, or each adds all."
    )
    assets: int | None = option(None, "A rough, public total of all clients' assets.", ge=1, le=10**7)
    clip: float = option(1.0, "The largest L2 norm of one unit's gradient.", ge=1e-6, le=1e6)
    sampling_rate: float = option(1.0, "Each asset's chance of being in a step.", ge=1e-6, le=1)
    local_steps: int = option(1, "Noisy steps a round, under local trust.", ge=1, le=10_000)
    zero_noise: bool = option(False, "Leaves the noise out, which voids the guarantee.")
    noise_seed: int | None = option(None, "Makes the noise repeatable, which voids the guarantee.", ge=0)

    @property
    def guaranteed(self) -> bool:
        """Whether the noise is real and secret, so that epsilon holds."""
        return not self.zero_noise and self.noise_seed is None
