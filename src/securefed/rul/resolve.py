"""Fill in what a plan leaves open, and refuse what cannot run."""

from securefed.errors import InputError
from securefed.rul.adequacy import too_small
from securefed.rul.features.pipelines import pipeline_of
from securefed.rul.models import MAX_WEIGHTS, defaults_of, model_of
from securefed.rul.plan import Plan
from securefed.rul.training import DEFAULT_MODEL, foreign_settings, is_own

MAX_HORIZON = 1e30  # as for any time in a table
MAX_CAP_RATIO = 1e6
LIFETIME_SERVER_RATE = 0.005  # FedAdam's usual steps are too coarse for a narrow distribution


def resolve(plan: Plan) -> Plan:
    """The plan with every setting decided, from its public values alone."""
    plan = plan.with_defaults({"model": DEFAULT_MODEL})
    training = plan.training
    _check_scales(plan)
    if training.federated:
        plan.aggregation.check(len(plan.clients), private=plan.privacy is not None)
    elif plan.privacy and plan.privacy.unit == "client":
        raise InputError(f'unit = "client" hides one client among many, and {training.strategy} has only one')
    if (training.model, training.strategy) == ("lifetime", "fedadam") and not plan.privacy:
        plan = plan.with_defaults({"server_rate": LIFETIME_SERVER_RATE})
    if training.is_network:
        plan = plan.with_strategy(training.strategy)
    elif training.strategy in ("fedprox", "fedadam"):
        raise InputError(f"{training.strategy} trains networks, and {training.model} is none: use fedavg")
    plan = plan.with_trust_settled(alone=not training.federated)
    plan.check_settings()
    # Choosing the best round and averaging the last ones exclude each other, so the user's choice wins.
    if training.validation or training.average:
        plan = plan.with_defaults({"validation": 0.0, "average": 0.0})
    if "intervals" not in foreign_settings(training.model):
        plan = plan.with_defaults({"intervals": True})
    plan = plan.with_defaults(defaults_of(plan))
    plan.check_settings()
    pipeline_of(plan)
    if not is_own(training.model):
        if training.architecture:
            raise InputError(f"architecture pins an own model, and {training.model} is built in: remove it")
        if (weights := model_of(plan).weights(plan)) > MAX_WEIGHTS:
            raise InputError(
                f"{training.model} with hidden = {plan.training.hidden} has {weights:,} weights, "
                f"and the limit is {MAX_WEIGHTS:,}: lower hidden"
            )
    return Plan.parse(plan.model_dump())


def _check_scales(plan: Plan) -> None:
    """Refuse numbers that would overflow in the scores or the labels."""
    horizon, cap = plan.data.horizon, plan.training.label_cap
    if not 1 / MAX_HORIZON <= horizon <= MAX_HORIZON:
        raise InputError(f"horizon must lie from {1 / MAX_HORIZON:g} to {MAX_HORIZON:g} (got {horizon:g})")
    if cap and not horizon / MAX_CAP_RATIO <= cap <= horizon * MAX_CAP_RATIO:
        raise InputError(
            f"label_cap must lie within a factor of {MAX_CAP_RATIO:,.0f} of the horizon, "
            f"{horizon:g} (got {cap:g})"
        )


def warnings_of(plan: Plan) -> list[str]:
    """What a user should hear before a resolved plan trains."""
    return [warning] if (warning := too_small(plan)) else []
