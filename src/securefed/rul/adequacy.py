"""Whether a fleet suits its plan: its size the privacy budget, and its lives the horizon.

The size is judged from the plan's public values alone. What is judged from assets is only ever shown to their
owner, and decides nothing that is sent.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction

import numpy as np

from securefed.errors import InputError
from securefed.rul.fleet import Asset, Federation, Fleet, lives_of
from securefed.rul.plan import Plan

MOST_NOISE = 0.02  # beyond this `relative_noise`, the default model loses accuracy fast
# By target, in longest lives. The share of life is learnt where lives differ widely, also between sites.
LONGEST_HORIZON = {"rul": 3, "fraction": 20}
LEAST_ROWS_WITHIN = 0.05  # the share of the failed assets' rows that must lie within the horizon
OTHER_UNIT = 5  # the ratio between two sites' typical records from which their units are in doubt
MOST_NAMED = 5  # clients in one warning


def relative_noise(plan: Plan) -> float:
    """The deviation of the noise in the mean of all that a run releases, in clip norms."""
    budget = plan.budget
    assert budget
    # A client alone adds the full noise to its own share of the assets.
    copies: float = len(plan.clients) ** 2 if plan.training.strategy == "local" else 1
    if plan.training.federated:
        copies = len(plan.clients) / budget.shares
    return budget.whole.noise_multiplier * math.sqrt(copies) / _units(plan)


def client_clip(plan: Plan, rounds: int, jitter: float) -> float:
    """The clip of a client's move at which a round's noise moves each weight by about `jitter`."""
    clip = min(1.0, jitter / (relative_noise(plan) * rounds**0.5))
    # Rounded, so that clients whose arithmetic differs in the last bits agree on the plan.
    return max(float(f"{clip:.2g}"), 1e-6)


def _units(plan: Plan) -> int:
    assert plan.privacy
    return len(plan.clients) if plan.privacy.unit == "client" else plan.privacy.assets or 1


def too_small(plan: Plan) -> str | None:
    """A warning, if the noise will cost much of the accuracy, with the size at which it would not."""
    if not plan.privacy or plan.privacy.zero_noise:
        return None
    shortfall, unit = relative_noise(plan) / MOST_NOISE, plan.privacy.unit
    if shortfall <= 1:
        return None
    # Under local trust each further client brings its own full noise.
    needed = _units(plan) * shortfall ** (2 if (unit, plan.privacy.trust) == ("client", "local") else 1)
    step = 10 ** max(0, int(math.log10(needed)) - 1)
    return (
        f"{_units(plan):,} {unit}s are too few for epsilon {plan.privacy.epsilon:g}: noise will cost much of "
        f"the accuracy, and this budget needs about {math.ceil(needed / step) * step:,} or more"
    )


def check_failures(federation: Federation) -> None:
    """Refuse a simulated `federation` in which no training asset failed."""
    plan = federation.plan
    if any(_failures(fleet.train) for fleet in federation.fleets.values()):
        return
    if plan.censor:
        remedy = f"give censor a later age than {plan.censor:g}"
    elif plan.data.failed:
        remedy = f"check that the column {plan.data.failed!r} marks the failures, or add assets that failed"
    else:
        remedy = "add assets that failed"
    raise InputError(f"no training asset of any client has failed, so there is no life to learn: {remedy}")


def fleet_warnings(plan: Plan, fleets: Mapping[str, Fleet]) -> list[str]:
    """What the owner of these `fleets`, by client, should hear before the `plan` trains on them."""
    assets = [asset for fleet in fleets.values() for asset in fleet.train]
    without = [name for name, fleet in fleets.items() if not _failures(fleet.train)]
    unit = None
    if not plan.data.time_unit and all(fleet.tables.train is not None for fleet in fleets.values()):
        settled = [
            name for name, fleet in fleets.items() if fleet.tables.form and fleet.tables.form.time_scale
        ]
        unit = other_time_unit({name: fleet.train for name, fleet in fleets.items()}, settled)
    return list(filter(None, (unit, _far_horizon(plan, assets), _without_failures(plan, without))))


def other_time_unit(fleets: Mapping[str, Sequence[Asset]], settled: Collection[str] = ()) -> str | None:
    """A doubt, if one client's records are so much longer or shorter than the rest that its unit may differ.

    The units of the `settled` clients are known.
    """
    records = {name: [life for life in lives_of(own) if len(life) > 1] for name, own in fleets.items()}
    lengths = {name: [life.life - life.age[0] for life in own] for name, own in records.items() if own}
    if len(lengths) < 2:
        return None
    quantiles = {name: np.quantile(own, [0.1, 0.5, 0.9]) for name, own in lengths.items()}
    steps = {
        name: np.median([np.ptp(life.age) / (len(life) - 1) for life in records[name]]) for name in lengths
    }
    usual = sorted(lengths, key=lambda name: quantiles[name][1])[(len(lengths) - 1) // 2]
    for name, own in quantiles.items():
        ratio, theirs = own[1] / quantiles[usual][1], quantiles[usual]
        is_apart = own[0] > theirs[2] or own[2] < theirs[0]
        is_stretched = 1 / 2 < steps[name] / steps[usual] / ratio < 2
        is_settled = name in settled or (len(lengths) == 2 and usual in settled)
        if not 1 / OTHER_UNIT < ratio < OTHER_UNIT and (is_apart or is_stretched) and not is_settled:
            usual_factors = np.array([1 / 3600, 1 / 1000, 1 / 60, 1 / 24, 1 / 7, 7, 24, 60, 1000, 3600])
            factor = Fraction(
                usual_factors[np.abs(np.log(usual_factors * ratio)).argmin()]
            ).limit_denominator(3600)
            return (
                f"a typical record lasts {_rough(own[1])} at {name!r} and {_rough(theirs[1])} at {usual!r}, "
                f"so their units of time may differ: give one step of {name!r} in the other's unit, as in "
                f"--time-scale '{name}={factor}' or as time_scale in its form. It is 1 if they are the same"
            )
    return None


def name_clients(clients: Sequence[str]) -> str:
    """The first few of these `clients` for a message, and how many more there are."""
    more = f" and {len(clients) - MOST_NAMED:,} more" if len(clients) > MOST_NAMED else ""
    return ", ".join(map(repr, clients[:MOST_NAMED])) + more


def _failures(assets: Sequence[Asset]) -> list[Asset]:
    return [life for life in lives_of(assets) if life.failed and len(life) > 1]


def _far_horizon(plan: Plan, assets: Sequence[Asset]) -> str | None:
    if not (failed := _failures(assets)):
        return None
    horizon, longest = plan.data.horizon, max(life.life for life in lives_of(assets))
    spacing = np.median([np.ptp(asset.age) / (len(asset) - 1) for asset in failed])
    # The row of the failure itself lies within any horizon.
    within = sum(int((asset.rul[:-1] <= horizon).sum()) for asset in failed)
    share = within / sum(len(asset) - 1 for asset in failed)
    if horizon > LONGEST_HORIZON[plan.training.target] * longest:
        cause = f"is {_rough(horizon / longest)} times the longest life, so the model cannot tell lives apart"
    elif plan.data.rows_hold:  # Rows then say nothing of how time is spent.
        return None
    elif horizon < spacing:
        cause = f"is shorter than the {_rough(spacing)} between two rows, so no failure is seen coming"
    elif share < LEAST_ROWS_WITHIN:
        cause = f"is so short that only {share:.1%} of the failed assets' rows lie within it"
    else:
        return None
    unit = plan.data.time_unit or f"the unit of the column {plan.data.time!r}"
    typical = np.median([asset.life for asset in failed])
    return (
        f"the horizon of {horizon:g} {cause}: give data.horizon in {unit}, "
        f"as about two thirds of a typical life, which is {_rough(typical)} here"
    )


def _without_failures(plan: Plan, clients: Sequence[str]) -> str | None:
    if not clients:
        return None
    outcome = "so such a client relies on the others' failures, and cannot check the model against its own"
    if plan.training.strategy == "local":
        outcome = "so such a client's own model cannot learn when one comes"
    column = f". If some did fail, check the column {plan.data.failed!r}" if plan.data.failed else ""
    return (
        f"no training asset has failed at {name_clients(clients)}: "
        f"running assets teach only how long they last without a failure, {outcome}{column}"
    )


def _rough(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"
