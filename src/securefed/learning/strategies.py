"""Which learner trains a torch module under which settings."""

from securefed.learning.averaging import ClientPrivateAveraging, WeightedAveraging
from securefed.learning.budget import Budget
from securefed.learning.network import NetworkLearner, Objective
from securefed.learning.private import LocalSteps, SharedSteps
from securefed.learning.randomness import Randomness
from securefed.learning.settings import TrainingSettings
from securefed.learning.steps import WeightedSteps


def network_learner(
    objective: Objective,
    settings: TrainingSettings,
    budget: Budget | None,
    randomness: Randomness | None = None,
) -> NetworkLearner:
    """FedPer when the objective has personal layers, FedAvg otherwise. `randomness` is a task's."""
    if budget is None:
        return (WeightedAveraging if settings.local_epochs else WeightedSteps)(objective, settings)
    if budget.privacy.unit == "client":
        return ClientPrivateAveraging(objective, settings, budget)
    steps = SharedSteps if budget.privacy.local_steps == 1 else LocalSteps
    return steps(objective, settings, budget, randomness or Randomness.of(budget, objective.client))
