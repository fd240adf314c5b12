"""The three tables that every run has, and how flat options such as `epsilon` reach them."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from securefed.errors import InputError
from securefed.learning.settings import Fitting, Privacy, Table
from securefed.protocol.rules import Rules


class Setup(Table):
    always_signed: ClassVar[tuple[str, ...]] = ("training", "aggregation", "privacy")

    training: Fitting = Fitting()
    aggregation: Rules = Rules()
    privacy: Privacy | None = None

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

    def with_trust_settled(self, *, alone: bool = False) -> Self:
        """Clients can share the noise only if nobody sees their shares before they are summed."""
        if self.privacy and (alone or self.aggregation.scheme == "plain"):
            return self.with_options(trust="local")
        return (
            self.with_defaults({"trust": "local"}) if self.privacy and self.privacy.local_steps > 1 else self
        )

    def _place(self, option: str) -> tuple[str, str]:
        if option == "aggregation":
            return "aggregation", "scheme"
        for name, table in (("training", type(self.training)), ("privacy", Privacy), ("aggregation", Rules)):
            if option in table.model_fields:
                return name, option
        raise InputError(f"there is no option {option!r}")
