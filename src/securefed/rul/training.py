"""A plan's `[training]` table, and which of its settings each model takes. It loads no NumPy."""

from typing import Literal

from pydantic import Field

from securefed.learning.settings import TrainingSettings, TreeSettings
from securefed.protocol.signed import option

DEFAULT_MODEL = "lifetime"
OWN, WINDOWED = "an own model", "an own model with a window"
_OPTIMISER = set(TrainingSettings.model_fields) - {"seed", "rounds"} | {"intervals"}
# Beside those that all models have
SETTINGS_OF_MODEL = {
    "lifetime": {*_OPTIMISER, "hidden", "rows"},
    "trend": {*_OPTIMISER, "hidden", "rows"},
    "mlp": {*_OPTIMISER, "hidden", "rows"},
    "lstm": {*_OPTIMISER, "hidden"},
    "convgru": {*_OPTIMISER, "hidden"},
    "gbdt": {"learning_rate", "depth", "bins", "feature_share", "rows", "intervals"},
    "forest": {"feature_share", "rows"},
    "cox": {"rows"},
    "km": set(),
    OWN: {*_OPTIMISER, "window"},
    WINDOWED: {*_OPTIMISER, "rows", "window"},
}


class Training(TreeSettings):
    """A field that the user leaves out takes the model's default, not the one written here."""

    always_signed = (
        *TreeSettings.always_signed,
        *("model", "strategy", "target", "label_cap", "features", "rows", "hidden"),
    )

    model: str = option(
        "trend",
        "lifetime, trend, lstm, convgru, mlp, gbdt; a baseline: km, cox, forest; or package.module:factory.",
    )
    strategy: Literal["fedavg", "fedper", "fedprox", "fedadam", "local", "central"] = option(
        "fedavg",
        "How clients train together; or a baseline: each client alone, or all data pooled.",
    )
    target: Literal["rul", "fraction"] = option("rul", "The remaining life, or its share of the whole life.")
    label_cap: float | None = option(None, "The largest RUL to learn and predict, if not the horizon.", gt=0)
    features: str = option("trend", "rises, levels, wear, trend, own, fleet or thesis.")
    rows: int = option(48, "Rows or windows drawn from each asset in a step.", ge=1, le=4096)
    hidden: int = option(32, "The width of a network.", ge=1, le=4096)
    window: int | None = option(None, "An own model sees windows of this many rows.", ge=1, le=4096)
    intervals: bool = option(False, "Calibrates the intervals and risks. It is on, but for baselines.")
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
