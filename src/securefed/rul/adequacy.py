"""Whether a fleet is large enough for its privacy budget, judged from the plan's public values alone."""

import math

from securefed.rul.plan import Plan

MOST_NOISE = 0.02  # beyond this `relative_noise`, the default model loses accuracy fast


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
