"""The configuration of any run, and how flat options such as `epsilon` reach its tables."""

import difflib
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.settings import Privacy, Table, TrainingSettings
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.signed import Signable

# A strategy is a name for some settings. The first of them is what makes it that strategy.
STRATEGY_DEFAULTS: dict[str, dict[str, Any]] = {
    "fedprox": {"proximal": 0.01, "local_epochs": 2},  # The first step of a round feels no pull.
    "fedadam": {"server_rate": 0.02},
}
# A model's own defaults were chosen for AdamW. To the others, weight decay is a far stronger penalty.
OPTIMISER_DEFAULTS: dict[str, dict[str, Any]] = {
    "adam": {"weight_decay": 0.0},
    "sgd": {"weight_decay": 0.0, "momentum": 0.9},
    "rmsprop": {"weight_decay": 0.0, "momentum": 0.0, "learning_rate": 0.01},
}


class Configuration(Table):
    """What all parties of a run share. Each kind of task adds its members and its own public description."""

    always_signed: ClassVar[tuple[str, ...]] = ("training", "aggregation", "privacy")

    training: TrainingSettings = TrainingSettings()
    aggregation: Aggregation = Aggregation()
    privacy: Privacy | None = None

    @property
    def senders(self) -> int:
        """How many clients are in one sum. It is 1 if each trains alone."""
        raise NotImplementedError

    @property
    def calibration_share(self) -> float:
        """The share of the privacy budget that goes to full-batch sums after the training."""
        return 0.0

    @property
    def budget(self) -> Budget | None:
        """The privacy budget of the whole run, or None without differential privacy."""
        if self.privacy is None:
            return None
        if self.senders == 1:
            return Budget(self.privacy, self.privacy.epsilon)
        shares = self.aggregation.honest(self.senders) if self.privacy.trust == "distributed" else 1
        return Budget(self.privacy, self.privacy.epsilon, self.senders, shares, self.aggregation.cohorts)

    def with_options(self, **options: Any) -> Self:
        """A copy with options, named as on the command line, in place of its own values.

        An option of None is not given. An infinite epsilon turns differential privacy off.
        """
        tables = self.model_dump(exclude_unset=True)
        for option, value in options.items():
            table, key = self._place(option)
            if value is not None:
                tables[table] = (tables.get(table) or {}) | {key: value}
        privacy = tables.get("privacy") or {}
        if privacy.get("epsilon") == math.inf:
            tables["privacy"] = None
        elif privacy and "epsilon" not in privacy:
            raise InputError(f"{next(iter(privacy))} has no effect without epsilon")
        return self.parse(tables)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A copy with `defaults` for the options that it leaves open."""
        unset = {}
        for option, value in defaults.items():
            name, key = self._place(option)
            table = getattr(self, name)
            if table is not None and key not in table.model_fields_set:
                unset[option] = value
        return self.with_options(**unset)

    def with_strategy(self, strategy: str) -> Self:
        """A copy with the defaults of the named `strategy` and of the optimiser for its open options."""
        defaults = STRATEGY_DEFAULTS.get(strategy, {})
        settled = self.with_defaults(OPTIMISER_DEFAULTS.get(self.training.optimiser, {}) | defaults)
        if defaults and not getattr(settled.training, name := next(iter(defaults))):
            raise InputError(f"{strategy} with {name} = 0 is fedavg: leave {name} out, or give more than 0")
        return settled

    def with_trust_settled(self, *, alone: bool = False) -> Self:
        """Clients can share the noise only if nobody sees their shares before they are summed."""
        if self.privacy and (alone or self.aggregation.scheme == "plain"):
            return self.with_options(trust="local")
        return (
            self.with_defaults({"trust": "local"}) if self.privacy and self.privacy.local_steps > 1 else self
        )

    def check_settings(self) -> None:
        """Refuse settings that contradict each other."""
        training, privacy = self.training, self.privacy
        if training.validation and training.average:
            raise InputError(
                "a run keeps either its best round or an average: set validation or average to 0"
            )
        if privacy is None:
            if not training.local_epochs:
                self._check_shared_steps("local_epochs = 0", "local_epochs above 0")
            return
        if training.validation:
            raise InputError(
                "choosing the best round would spend privacy that is not charged: set validation to 0"
            )
        if privacy.unit == "client":
            if privacy.sampling_rate < 1 or privacy.local_steps > 1:
                raise InputError('sampling_rate and local_steps apply to unit = "asset" only')
            if not training.local_epochs:
                raise InputError('unit = "client" clips the move of local steps: set local_epochs above 0')
        elif privacy.assets is None:
            raise InputError(
                "privacy.assets is missing: give a rough, public total of all clients' assets, "
                "in the plan or as the option assets"
            )
        elif privacy.local_steps > 1 and privacy.trust == "distributed":
            raise InputError(
                'local_steps above 1 needs trust = "local": shares of the noise only add up in a sum'
            )
        elif privacy.local_steps == 1:
            self._check_shared_steps("epsilon", 'local_steps above 1, or unit = "client"')

    def _check_shared_steps(self, cause: str, remedy: str) -> None:
        """Refuse the strategies that need local steps."""
        if self.training.proximal or self.training.server_rate:
            reason = (
                "fedprox (proximal) has no local steps to pull back"
                if self.training.proximal
                else "fedadam (server_rate) has no local updates to combine"
            )
            raise InputError(
                f"{reason}: with {cause}, a round is one step of the optimiser on all clients' summed "
                f"gradient. Use fedavg, or set {remedy}"
            )

    def _place(self, option: str) -> tuple[str, str]:
        if option == "aggregation":
            return "aggregation", "scheme"
        tables: dict[str, type[Signable]] = {
            "training": type(self.training),
            "privacy": Privacy,
            "aggregation": Aggregation,
        }
        for name, table in tables.items():
            if option in table.model_fields:
                return name, option
        known = [name for table in tables.values() for name in table.model_fields]
        close = difflib.get_close_matches(option, known, n=1, cutoff=0.8)
        hint = f": did you mean {close[0]!r}?" if close else ""
        raise InputError(f"there is no option {option!r}{hint}")
