"""One client's trained model."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from securefed.errors import InputError
from securefed.files import write_atomically
from securefed.learning.trainer import Tensors
from securefed.learning.trees.ensemble import Ensemble
from securefed.rul.checks.faults import Examined, Examiner
from securefed.rul.checks.profile import Profile
from securefed.rul.data.current import read_current
from securefed.rul.data.sources import Source
from securefed.rul.drivers import Drivers
from securefed.rul.estimates import estimates_of
from securefed.rul.features.pipelines import Features, feature_names, features_of
from securefed.rul.fleet import Asset
from securefed.rul.intervals import LEVEL, check_request, with_intervals
from securefed.rul.models import Model
from securefed.rul.outlook import Outlook
from securefed.rul.plan import Plan
from securefed.rul.site_tables import SiteTables
from securefed.rul.targets import Column, label_cap
from securefed.rul.training import is_own

if TYPE_CHECKING:
    from torch import nn

SHOWN = ("asset", "time", "rul", "low", "high", "risk", "problem")  # by `predict`
MOST_NAMED = 20  # assets in one warning


@dataclass(frozen=True, eq=False)
class Predictor:
    """`learnt` holds the model, and `profiles` describes the training records of the sites that it serves."""

    plan: Plan
    model: Model
    client: str
    learnt: Tensors
    profiles: tuple[Profile, ...] = ()

    @classmethod
    def trained(
        cls,
        plan: Plan,
        model: Model,
        client: str,
        learnt: Tensors,
        assets: Sequence[Asset],
        tables: SiteTables,
    ) -> Self:
        """The model of a client whose own training assets are `assets`, from these `tables`."""
        return cls(plan, model, client, learnt, (Profile.of(list(assets), plan.data, tables),))

    def predict(
        self,
        source: Source,
        every_row: bool = False,
        level: float = LEVEL,
        within: float | None = None,
        *,
        explain: bool = False,
        whole_histories: bool = False,
        failures: Source | None = None,
        repairs: Source | None = None,
        attributes: Source | None = None,
        events: Source | None = None,
        report: Path | str | None = None,
    ) -> pd.DataFrame:
        """`asset`, `time`, `rul`, `low` and `high` at each asset's last row, in the horizon's unit.

        The numbers are NaN where sensors are blank or frozen, the record starts in mid-life or the regime is
        unknown, and a `UserWarning` names the assets and the causes.

        Args:
            source: a DataFrame, a file or a folder with each asset's history from its first row.
            every_row: predicts at all rows.
            level: the chance that the remaining life, capped at the horizon, lies from `low` to `high`. They
                are NaN for a model without a distribution.
            within: adds `risk`, the chance of failing within this time. It is at most the horizon.
            explain: gives the causes in a column `problem`, in place of the warning.
            whole_histories: vouches that each record starts when its asset was new.
            failures: a table of failures. For a path as `source`, each of these four tables is otherwise
                looked for beside it, under the name that it had in training.
            repairs: a table of repairs.
            attributes: a table of the assets' attributes.
            events: a table of events, such as error codes.
            report: an HTML file to write the fleet page to. Its period is `within`, or else the horizon.
        """
        if not isinstance(every_row, Integral | np.bool_ | None):  # most likely a level
            raise InputError(f"every_row must be True or False, not {every_row!r:.40}")
        check_request(self.plan, level, within)
        if report is not None:
            _check_report(Path(report))
        beside = {"failures": failures, "repairs": repairs, "attributes": attributes, "events": events}
        sites = [profile.tables for profile in self.profiles]
        assets, notes = read_current(source, beside, self.plan.data, sites, whole=whole_histories)
        examiners = [
            Examiner(self.plan, self.learnt, profile, whole_histories) for profile in self.profiles or [None]
        ]
        examined = [_examine(asset, examiners) for asset in assets]
        if report is None:
            rows = self._explained(examined)
        else:
            rows = self._reported(examined, Path(report), level, within, notes)
        if not every_row:
            rows = rows.iloc[np.cumsum([len(asset) for asset in assets]) - 1].reset_index(drop=True)
        rows = with_intervals(self.plan, rows, level, within)
        rows = rows[[name for name in SHOWN if name in rows]]
        if explain:
            return rows
        if lines := describe_problems(rows, most_causes=MOST_NAMED):
            warnings.warn("\n".join(lines), stacklevel=2)
        return rows.drop(columns="problem")

    def _explained(self, examined: list[Examined], outputs: list[Column] | None = None) -> pd.DataFrame:
        """A prediction for every row with its `problem`. Where that is a fault, `rul` is NaN."""
        assets = [own.asset for own in examined]
        rows, faults = (
            self._without_intervals(assets, outputs),
            np.concatenate([own.faults for own in examined]),
        )
        doubts = np.array([own.doubt for own in examined], object).repeat(list(map(len, assets)))
        rows["problem"] = np.where(sound := faults == "", doubts, faults)
        rows["rul"] = rows["rul"].where(sound)
        return rows

    def _reported(
        self, examined: list[Examined], path: Path, level: float, within: float | None, notes: Sequence[str]
    ) -> pd.DataFrame:
        """Write the fleet page to `path`, and give the rows of `_explained`."""
        from securefed.reports.fleet import fleet_report

        plan, assets = self.plan, [own.asset for own in examined]
        drivers, needed = Drivers(plan, self.model, self.learnt), []

        def features() -> Iterator[Features]:
            for own in features_of(plan, self.learnt, assets, unsent=True):
                needed.append(drivers.needed(own))
                yield own

        rows = self._explained(examined, self.model.outputs(plan, self.learnt, assets, features()))
        if within is None and rows["location"].notna().any():
            within = label_cap(plan)
        costs = drivers.costs(assets, needed)
        outlook = Outlook(
            plan, assets, rows, float(level), within, drivers.inputs, costs, self.profiles, notes
        )
        try:
            write_atomically(path, fleet_report(outlook).encode())
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        return rows

    def importance(self) -> pd.DataFrame | None:
        """For trees, each feature's share of the `gain` and its number of `splits`, by falling gain."""
        if (trees := Ensemble.found_in(self.learnt)) is None:
            return None
        names = feature_names(self.plan)
        gain, splits = trees.importance(len(names))
        table = pd.DataFrame({"feature": names, "gain": gain, "splits": splits})
        return table.sort_values("gain", ascending=False, kind="stable", ignore_index=True)

    def module(self) -> nn.Module:
        """A copy of the trained torch module, in evaluation mode. For an own model it is of your class."""
        from securefed.rul.models.network import Network

        if not isinstance(self.model, Network):
            raise InputError(f"{self.plan.training.model} is no torch module")
        module = self.model.trained(self.plan, self.learnt)
        return module.get_submodule("network") if is_own(self.plan.training.model) else module

    def table(self, assets: list[Asset], outputs: list[Column] | None = None) -> pd.DataFrame:
        """A prediction for every row of these assets, beside the model's raw output and the truth.

        `life` counts the lives of a repaired asset from 0. `survived` is how long the asset is known to have
        lasted from that row on. `location` and `scale` give its `Forecast`, and are NaN for a model without
        intervals, as are `low` and `high`, which bound its 80% interval. `outputs` take the place of the
        model's.
        """
        return with_intervals(self.plan, self._without_intervals(assets, outputs))

    def _without_intervals(self, assets: list[Asset], outputs: list[Column] | None = None) -> pd.DataFrame:
        age = np.concatenate([asset.age for asset in assets])
        features = features_of(self.plan, self.learnt, assets, unsent=True)
        given = np.concatenate(outputs or self.model.outputs(self.plan, self.learnt, assets, features))
        found = estimates_of(self.plan, self.learnt, given, age)
        names = np.array([asset.name for asset in assets], dtype=object)
        return pd.DataFrame(
            {
                "client": self.client,
                "asset": names.repeat([len(asset) for asset in assets]),
                "life": np.concatenate([asset.life_number for asset in assets]),
                "time": np.concatenate([asset.stamps for asset in assets]),
                "age": age,
                "output": found.output,
                "rul": np.minimum(found.rul, label_cap(self.plan)),  # a mean may be rounded up
                "truth": np.concatenate([asset.truth for asset in assets]),
                "survived": np.concatenate([asset.rul for asset in assets]),
                "location": found.location,
                "scale": found.scale,
            }
        )


def _check_report(path: Path) -> None:
    """A page replaces the file at its path, which a slip could make the readings or the plan."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"report must end in .html, and {path} does not")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")


def _examine(asset: Asset, examiners: list[Examiner]) -> Examined:
    """An asset whose site is not named may be any site's, so a fault counts if every profile finds one."""
    first = examiners[0].examine(asset)
    if not first.faults.any():
        return first
    others = (examiner.examine(asset) for examiner in examiners[1:])
    return next((own for own in others if not own.faults.any()), first)


def describe_problems(rows: pd.DataFrame, most_causes: int | None = None) -> list[str]:
    """Explained predictions in words: the doubts, then each asset that is left empty, then their count."""
    empty, lines = rows["rul"].isna(), []
    for doubt, own in rows[~empty & (rows["problem"] != "")].groupby("problem", sort=False):
        names = own["asset"].unique()
        more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
        lines.append(f"asset {', '.join(map(repr, names[:MOST_NAMED]))}{more}: {doubt}")
    faulty = rows[empty].drop_duplicates("asset", keep="last")
    shown = faulty[:most_causes]
    lines += [
        f"asset {name!r}: {cause}" for name, cause in zip(shown["asset"], shown["problem"], strict=True)
    ]
    if len(faulty):
        rest = "; explain=True gives every cause" if len(shown) < len(faulty) else ""
        counts = f"{len(faulty):,} of {rows['asset'].nunique():,} assets"
        lines.append(f"rul is left empty in {empty.sum():,} row(s), of {counts}{rest}")
    return lines
