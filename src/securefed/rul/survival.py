"""Scores that count running assets. docs/reference.md defines them.

The two rank statistics are written in NumPy, since lifelines and scikit-learn each take a second to import,
and lifelines counts pairs in a Python loop. Tests compare them with both.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from securefed.rul.intervals import LEVEL, bounds
from securefed.rul.outcomes import Lives, Outcomes
from securefed.rul.plan import Plan
from securefed.rul.targets import Column

STEPS = 40  # of the integral over the horizon
MOST_CELLS = 200_000  # rows times steps that are held at once

Risk = Callable[
    [Column], Column
]  # from times, with a column for each row, the chances of failing within them


def survival_metrics(plan: Plan, rows: pd.DataFrame, lives: Lives) -> dict[str, float]:
    """Those of the scores that can be had from `rows`, a table of predictions whose assets are `lives`."""
    outcomes, metrics = Outcomes.of(plan, rows, lives), {}
    if len(outcomes):
        metrics = {"crps": _crps(outcomes).mean(), **_concordance(outcomes), **_within_horizon(outcomes)}
    metrics |= _interval(Outcomes.of(plan, rows, lives, ends=True), LEVEL)
    return {name: float(value) for name, value in metrics.items()}


def crps_by_asset(outcomes: Outcomes, risk: Risk | None = None) -> Column:
    """The loss of each asset in `outcomes`, in the order of their numbers. The mean is `crps`.

    Two models' outcomes of the same rows give losses that can be compared pair by pair. A loss grows with the
    asset's number of rows: a mean over its own rows would favour short lives, and so pessimistic models.

    `risk` takes the place of the outcomes' own forecast.
    """
    sums = np.bincount(np.unique(outcomes.asset, return_inverse=True)[1], _crps(outcomes, risk))
    return sums * len(sums) / len(outcomes)


def risk_calibration(plan: Plan, rows: pd.DataFrame, bins: int = 10) -> pd.DataFrame:
    """The `predicted` and the `observed` share that fails within the horizon, in a table of predictions.

    The rows are cut by their risk into at most `bins` parts of like size, and `weight` is a part's share of
    them. The result is empty for a model without a distribution.
    """
    outcomes = Outcomes.of(plan, rows)
    weights = outcomes.weights(outcomes.cap)
    if outcomes.forecast is None or not weights.any():
        return pd.DataFrame(columns=["predicted", "observed", "weight"], dtype=float)
    risk = outcomes.forecast.risk(outcomes.cap)
    edges = np.quantile(risk, np.arange(1, bins) / bins, weights=weights, method="inverted_cdf")
    shares = pd.DataFrame({"predicted": risk, "observed": outcomes.survived < outcomes.cap, "weight": 1.0})
    sums = shares.mul(weights, axis=0)[weights > 0].groupby(edges.searchsorted(risk[weights > 0])).sum()
    means = sums.div(sums["weight"], axis=0).assign(weight=sums["weight"] / weights.sum())
    return means.reset_index(drop=True)


def interval_calibration(
    plan: Plan, rows: pd.DataFrame, levels: Sequence[float] = (0.2, 0.4, 0.6, 0.8, 0.9, 0.95)
) -> pd.DataFrame:
    """For the interval of each `level`, the `predicted` and the `observed` share of truths that it holds.

    `predicted` is above the level where the cap lies inside an interval, which then holds all longer lives
    too. The result is empty for a model without a distribution.
    """
    outcomes, table = Outcomes.of(plan, rows, ends=True), []
    weights = outcomes.weights(outcomes.cap)
    if outcomes.forecast is not None and weights.any():
        risk = outcomes.forecast.risk
        for level in levels:
            low, high = bounds(outcomes.forecast, outcomes.rul, level)
            chance = np.where(high < outcomes.cap, risk(high), 1) - risk(low)
            table.append((level, np.average(chance, weights=weights), _interval(outcomes, level)["coverage"]))
    return pd.DataFrame(table, columns=["level", "predicted", "observed"], dtype=float)


def _interval(outcomes: Outcomes, level: float) -> dict[str, float]:
    weights = outcomes.weights(outcomes.cap)
    if outcomes.forecast is None or not weights.any():
        return {}
    low, high = bounds(outcomes.forecast, outcomes.rul, level)
    truth = np.minimum(outcomes.survived, outcomes.cap)
    return {
        "coverage": np.average((low <= truth) & (truth <= high), weights=weights),
        "width": np.average(high - low, weights=weights),
    }


def _within_horizon(outcomes: Outcomes) -> dict[str, float]:
    weights, fails = outcomes.weights(outcomes.cap), outcomes.survived < outcomes.cap
    if not weights.any():
        return {}
    if outcomes.forecast is None:
        return {"brier": np.average(fails != (outcomes.rul < outcomes.cap), weights=weights)}
    risk = outcomes.forecast.risk(outcomes.cap)
    expected, real = (np.average(share, weights=weights) for share in (risk, fails))
    metrics = {"brier": np.average((risk - fails) ** 2, weights=weights)}
    if real and not fails.all():
        # Those that last all weigh 1.
        lasting = np.sort(risk[~fails])
        below = (lasting.searchsorted(risk[fails]) + lasting.searchsorted(risk[fails], "right")) / 2
        metrics["auc"] = np.average(below, weights=weights[fails]) / len(lasting)
    metrics |= {"expected_share": expected, "real_share": real}
    return metrics | ({"expected_over_real": expected / real} if real else {})


def _crps(outcomes: Outcomes, risk: Risk | None = None) -> Column:
    """Each row's part in the integral of the Brier score from now to the label cap."""
    if risk is None and outcomes.forecast is not None:
        risk = outcomes.forecast.risk
    edges, losses = np.linspace(0, outcomes.cap, STEPS + 1)[:, None], np.zeros(len(outcomes))
    blocks = min(STEPS, 1 + STEPS * len(outcomes) // MOST_CELLS)
    # The middle of what is left of the step in which an asset ends
    rest = (outcomes.survived + edges[edges[:, 0].searchsorted(outcomes.survived).clip(0, STEPS), 0]) / 2
    risk_in_rest = risk(rest[None]) if risk else 0
    for steps in np.array_split(np.arange(STEPS), blocks):
        start, stop = edges[steps], edges[steps + 1]
        # In each step an asset runs until `end`, and has failed, or is unknown, from there on.
        end = np.clip(outcomes.survived, start, stop)
        after = outcomes.failed * outcomes.still_watched((end + stop) / 2)
        if risk is None:
            predicted = np.clip(outcomes.rul, start, stop)
            errors = np.maximum(end - predicted, 0) + after * np.maximum(predicted - end, 0)
        else:
            runs = end > start
            chance = risk((start + np.where(runs, end, stop)) / 2)
            errors = (end - start) * chance**2
            errors += after * (stop - end) * (1 - np.where(runs, risk_in_rest, chance)) ** 2
        known = np.mean(end - start + after * (stop - end), axis=1, keepdims=True) / (stop - start)
        losses += np.divide(errors, known, out=np.zeros_like(errors), where=known > 0).sum(axis=0)
    return losses


def _concordance(outcomes: Outcomes) -> dict[str, float]:
    # An asset that is last seen running at some time has outlived one that fails then.
    times = 2 * np.unique(outcomes.survived, return_inverse=True)[1] + ~outcomes.failed
    ranks, size = np.unique(outcomes.rul, return_inverse=True)[1], len(outcomes)
    pairs = wrong = 0.0
    # Each pair is counted at the highest bit in which its two times differ.
    for bit in range(int(times.max()).bit_length()):
        keys, is_later = (times >> (bit + 1)) * size + ranks, (times >> bit) & 1 == 1
        later, earlier = np.sort(keys[is_later]), np.sort(keys[~is_later & outcomes.failed])
        base = earlier // size * size
        first, below, tied, last = map(later.searchsorted, (base, earlier, earlier + 1, base + size))
        pairs += (last - first).sum()
        wrong += (below - first).sum() + (tied - below).sum() / 2
    return {"concordance": 1 - wrong / pairs} if pairs else {}
