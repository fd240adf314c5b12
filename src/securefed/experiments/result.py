"""What a run found, and what protected it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from securefed.dp.accounting import epsilon
from securefed.dp.events import Gaussian
from securefed.protocol.messages import VERSION
from securefed.rul.evidence import SiteEvidence
from securefed.rul.fleet import Asset
from securefed.rul.metrics import OwnMetrics, summarise
from securefed.rul.plan import Plan
from securefed.rul.predictor import Predictor

FORMAT = 1


@dataclass(frozen=True, eq=False)
class Result:
    """What a run found. docs/python-api.md describes each attribute."""

    plan: Plan = field(repr=False)
    metrics: dict[str, Any] | None  # on the test assets, if there are any
    privacy: dict[str, Any] | None
    predictors: dict[str, Predictor] = field(repr=False)
    predictions: pd.DataFrame = field(repr=False)  # for every row of the test assets
    curves: dict[str, dict[str, list[float]]] = field(repr=False)
    validation: dict[str, Any] | None = None  # on held-out training assets
    cost: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    folder: Path | None = None
    held_out: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)  # predictions, as for the tests
    warnings: tuple[str, ...] = ()  # those of the notes that call for action
    evidence: dict[str, SiteEvidence] = field(default_factory=dict, repr=False)  # by client
    protocol: int = VERSION

    @property
    def protection(self) -> str:
        """Who learns what, in plain words."""
        return f"{_visibility(self.plan, self.protocol)} {_guarantee(self.plan, self.privacy)}"

    @property
    def importance(self) -> pd.DataFrame | None:
        """For trees, each feature's `gain` and `splits`. Under `local` they are means over the clients."""
        tables = [predictor.importance() for predictor in self.predictors.values()]
        if tables[0] is None or self.plan.training.strategy != "local":
            return tables[0]
        means = pd.concat(tables).groupby("feature", as_index=False).mean()
        return means.sort_values("gain", ascending=False, ignore_index=True)

    def scored_rows(self) -> dict[str, pd.DataFrame]:
        """By client, the predictions on its test assets, or else those on its held-out ones."""
        tables = (table for table in (self.held_out, self.predictions) if not table.empty)
        found = dict(pair for table in tables for pair in table.groupby("client", sort=False))
        return {name: found[name] for name in self.predictors if name in found}

    def warned(self, *warnings: str) -> Self:
        """A copy with these further `warnings`, which are notes too."""
        return replace(self, warnings=(*self.warnings, *warnings), notes=(*self.notes, *warnings))

    def summary(self) -> dict[str, Any]:
        """The content of result.json."""
        training, importance = self.plan.training, self.importance
        return {
            "format": FORMAT,
            "federation": self.plan.name,
            "title": title_of(self.plan),
            "simulated": self.plan.data.simulated,
            "credit": self.plan.data.credit,
            "model": training.model,
            "strategy": training.strategy,
            "aggregation": self.plan.aggregation.scheme if training.federated else None,
            "seed": training.seed,
            "evidence": self.evidence,
            "metrics": self.metrics,
            "validation": self.validation,
            "privacy": self.privacy,
            "protection": self.protection,
            "importance": None if importance is None else importance.to_dict("records"),
            "cost": self.cost,
            "notes": list(self.notes),
            "warnings": list(self.warnings),
        }


def title_of(plan: Plan) -> str:
    """The plan's name, with anything about its data that is simulated."""
    simulated = " (simulated data)" if plan.data.simulated else ""
    split = f", {len(plan.clients)} simulated clients by a {plan.split} split" if plan.split else ""
    censored = f", training records cut at age {plan.censor:g}" if plan.censor else ""
    return f"{plan.name}{simulated}{split}{censored}"


def score(
    plan: Plan,
    predictors: Mapping[str, Predictor],
    assets: Mapping[str, list[Asset]],
    metrics: OwnMetrics | None = None,
) -> tuple[pd.DataFrame, dict[str, Any] | None]:
    """Each client's predictions on its own assets, and their metrics."""
    tables = [predictors[client].table(own) for client, own in assets.items() if own]
    if not tables:
        return pd.DataFrame(), None
    predictions = pd.concat(tables, ignore_index=True)
    return predictions, summarise(plan, predictions, metrics)


def privacy_spent(plan: Plan, charges_by_client: Iterable[Sequence[Gaussian]]) -> dict[str, Any] | None:
    """The guarantee, recomputed from what the most charged client was really charged."""
    privacy = plan.privacy
    if privacy is None:
        return None
    charges = max({tuple(own) for own in charges_by_client}, key=lambda own: epsilon(own, privacy.delta))
    distinct = pd.Series([charge.steps for charge in charges]).groupby(
        [[charge.noise_multiplier for charge in charges], [charge.sampling_rate for charge in charges]]
    )
    return {
        "epsilon": epsilon(charges, privacy.delta) if privacy.guaranteed else None,
        "delta": privacy.delta,
        "unit": privacy.unit,
        "trust": privacy.trust,
        "colluders": plan.aggregation.colluders if privacy.trust == "distributed" else None,
        "guaranteed": privacy.guaranteed,
        "charges": [
            {"noise_multiplier": float(multiplier), "sampling_rate": float(rate), "steps": int(steps)}
            for (multiplier, rate), steps in distinct.sum().items()
        ],
    }


def _visibility(plan: Plan, protocol: int) -> str:
    if plan.training.strategy == "local":
        return "Each client trained alone and sent nothing."
    if plan.training.strategy == "central":
        return "All clients' data was pooled in one place, as a baseline."
    if plan.aggregation.under(protocol).is_blind:
        return "The coordinator saw no update, no sum and no model; the clients saw the sums."
    if plan.aggregation.scheme == "plain":
        return "The coordinator read every client's update."
    return "The coordinator saw only the sum of the clients' updates, and so the shared model."


def _guarantee(plan: Plan, spent: dict[str, Any] | None) -> str:
    if spent is None:
        exposed = "the sums and the model are" if plan.training.federated else "the model is"
        return f"There is no differential privacy: {exposed} unprotected and can reveal training data."
    if not spent["guaranteed"]:
        return "The noise was seeded or switched off for an experiment: there is NO privacy guarantee."
    unit = "any one asset's whole history" if spent["unit"] == "asset" else "any one client's whole fleet"
    if not plan.training.federated:
        against = "whoever gets the model"
    elif spent["trust"] == "local":
        against = "the coordinator and all other clients together"
    elif colluders := spent["colluders"]:
        against = f"the coordinator together with up to {colluders} other client{'s' * (colluders > 1)}"
    else:
        against = "the coordinator alone, and not against another client, who knows part of the noise"
    gap = ""
    if spent["unit"] == "client" and plan.training.strategy == "fedper":
        gap = " It does not cover a client's own model, whose head has no noise."
    return (
        f"Differential privacy with epsilon {spent['epsilon']:.4g} and delta {spent['delta']:g} "
        f"protects {unit} against {against}.{gap}"
    )
