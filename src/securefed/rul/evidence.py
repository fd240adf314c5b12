"""Whether joining paid for one site: its losses under three models, and the verdict. Nothing here is sent."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from securefed.rul.age_alone import AgeAlone
from securefed.rul.fleet import Asset
from securefed.rul.outcomes import Lives, Outcomes
from securefed.rul.plan import Plan
from securefed.rul.survival import crps_by_asset
from securefed.rul.targets import Column

CONFIDENCE = 0.95
MARGIN = 0.02  # a smaller difference is no clear one, however many assets show it
FEWEST_FAILURES = 3  # for any verdict
ENOUGH_FAILURES = 10  # with fewer, a difference that is not clear may still be large

OPENINGS = {  # of the sentence for each verdict on joining
    "paid": "Joining paid",
    "no-difference": "Joining made no clear difference",
    "alone-better": "Training alone was better",
    "too-few": "There are too few failures to tell whether joining paid",
}
SCORED_ON = {"test": "test assets", "held-out": "held-out training assets"}
NOTHING_SCORED = "No asset could be scored, so there is no verdict: give test assets, or the option holdout."

SiteEvidence = dict[str, Any]  # docs/evidence.md describes its keys


class LossRatio(NamedTuple):
    """One model's mean loss over another's, with the `low` and the `high` end of its confidence interval."""

    ratio: float
    low: float
    high: float

    @classmethod
    def of(cls, losses: Column, others: Column, failures: int) -> LossRatio:
        """From two losses for each asset. `failures` of the assets failed, and those carry most of a loss."""
        floor = max(1e-3 * (losses.sum() + others.sum()), np.finfo(float).tiny)
        first, second = (np.maximum(own.sum() - np.append(0, own), floor) for own in (losses, others))
        ratio, *without_one = first / second
        # The jackknife keeps its confidence with a handful of assets, where the delta method is too sure.
        error = np.std(np.log(without_one)) * np.sqrt(len(losses) - 1)
        spread = np.exp(stdtrit(failures - 1, (1 + CONFIDENCE) / 2) * error)
        return cls(float(ratio), float(ratio / spread), float(ratio * spread))

    @property
    def is_lower(self) -> bool:
        """Whether the first model's loss is clearly the lower one."""
        return self.high < 1 and self.ratio < 1 - MARGIN

    @property
    def is_higher(self) -> bool:
        """Whether the first model's loss is clearly the higher one."""
        return self.low > 1 and self.ratio > 1 + MARGIN

    def __str__(self) -> str:
        low, high = (f"{abs(end - 1):,.0%}" for end in (self.low, self.high))
        if self.high < 1:
            return f"{high} to {low} lower"
        return f"{low} to {high} higher" if self.low > 1 else f"between {low} lower and {high} higher"


def count_failures(outcomes: Outcomes) -> int:
    """How many of the lives in `outcomes` failed."""
    return len(np.unique(outcomes.asset[outcomes.failed]))


def site_evidence(
    plan: Plan,
    train: Sequence[Asset],
    shared: pd.DataFrame | None,
    alone: pd.DataFrame | None,
    *,
    unseen: bool,
) -> SiteEvidence:
    """One site's losses, their ratios and its verdict.

    Args:
        plan: that of the run.
        train: the site's training assets, which give the curve of age alone.
        shared: the run's predictions on the site's scored assets, as `Predictor.table` gives them, if any.
        alone: those of the site's own training on the same rows, if any.
        unseen: the scored assets are among `train`.
    """
    losses, failures = dict[str, Column](), 0
    if shared is not None and len(outcomes := Outcomes.of(plan, shared, lives := Lives.of(shared))):
        names = shared["asset"].groupby(lives.asset).first().to_numpy()[outcomes.asset]
        models = {"shared": outcomes} | ({} if alone is None else {"alone": Outcomes.of(plan, alone)})
        losses = _losses(models, AgeAlone.fitted(train, outcomes.age, names if unseen else None))
        # The lives of one machine are not independent, so the confidence rests on machines.
        machine = pd.factorize(names[np.unique(outcomes.asset, return_index=True)[1]])[0]
        losses = {
            name: np.bincount(machine, own) * (machine.max() + 1) / len(own) for name, own in losses.items()
        }
        failures = len(set(names[outcomes.failed]))
    ratios = {
        name: LossRatio.of(losses["shared"], own, failures)
        for name, own in losses.items()
        if name != "shared" and failures >= FEWEST_FAILURES
    }
    verdict = _verdict(ratios, failures)
    return {
        "verdict": verdict,
        "worse_than_age": "age" in ratios and ratios["age"].is_higher,
        "sentence": _sentence(plan, verdict, ratios, failures) if losses else NOTHING_SCORED,
        "assets": len(losses.get("shared", ())),
        "failures": failures,
        "crps": {name: float(own.mean()) for name, own in losses.items()},
        "ratios": {name: own._asdict() for name, own in ratios.items()},
    }


def _losses(models: Mapping[str, Outcomes], by_age: AgeAlone) -> dict[str, Column]:
    shared, risk = models["shared"], by_age.risk
    if all(own.forecast is not None for own in models.values()):
        return {name: crps_by_asset(own) for name, own in models.items()} | {
            "age": crps_by_asset(shared, risk)
        }
    # A bare number cannot hedge as a distribution does, so all are scored as numbers.
    models = {**models, "age": replace(shared, rul=by_age.mean(shared.cap))}
    return {name: crps_by_asset(replace(own, forecast=None)) for name, own in models.items()}


def headline(evidence: Mapping[str, SiteEvidence]) -> str:
    """The verdicts of all clients in `evidence`, in a sentence or two."""
    if len(evidence) == 1:
        return str(next(iter(evidence.values()))["sentence"])
    counts = Counter(own["verdict"] for own in evidence.values())
    on_age = [LossRatio(**own["ratios"]["age"]) for own in evidence.values() if "age" in own["ratios"]]
    findings = {
        "The model is WORSE THAN AGE ALONE": sum(own.is_higher for own in on_age),
        **{opening: counts[verdict] for verdict, opening in OPENINGS.items() if verdict != "too-few"},
        "There are too few failures to tell": counts["too-few"],
        "The model beats age alone": sum(own.is_lower for own in on_age),
        "The model does not clearly beat age alone": sum(
            not (own.is_lower or own.is_higher) for own in on_age
        ),
    }
    first, *others = (f"{words} at {count:,}" for words, count in findings.items() if count)
    return ". ".join([f"{first} of {len(evidence):,} clients", *others]) + "."


def _verdict(ratios: Mapping[str, LossRatio], failures: int) -> str:
    if failures < FEWEST_FAILURES:
        return "too-few"
    if "alone" not in ratios:
        return "not-compared"
    if ratios["alone"].is_lower:
        return "paid"
    if ratios["alone"].is_higher:
        return "alone-better"
    return "no-difference" if failures >= ENOUGH_FAILURES else "too-few"


def _sentence(plan: Plan, verdict: str, ratios: Mapping[str, LossRatio], failures: int) -> str:
    is_local = plan.training.strategy == "local"
    model = "the model" if is_local else "the shared model"
    if not ratios:
        question = "the model beats age alone" if is_local else "joining paid"
        return (
            f"There are too few failures to tell whether {question}: {failures} of the scored assets failed."
        )
    age = ratios["age"]
    if age.is_higher:
        on_age = f"{model.capitalize()} is WORSE THAN AGE ALONE: its error is {age}."
    else:
        beats = "beats" if age.is_lower else "does not clearly beat"
        on_age = f"{model.capitalize()} {beats} age alone: its error is {age}."
    if verdict == "not-compared":
        return on_age
    count = f", from {failures} failures" if verdict == "too-few" else ""
    on_alone = f"{OPENINGS[verdict]}: against the site's own model, the error is {ratios['alone']}{count}."
    return f"{on_age} {on_alone}" if age.is_higher else f"{on_alone} {on_age}"
