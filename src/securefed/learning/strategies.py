"""Which learner trains a torch module under which settings."""

from securefed.dp.noise import Noise
from securefed.learning.averaging import ClientPrivateAveraging, WeightedAveraging
from securefed.learning.budget import Budget
from securefed.learning.network import NetworkLearner, Objective
from securefed.learning.private import LocalSteps, SharedSteps
from securefed.learning.settings import TrainingSettings
from securefed.learning.steps import WeightedSteps


def network_learner(
    objective: Objective, settings: TrainingSettings, budget: Budget | None, noise: Noise | None = None
) -> NetworkLearner:
    """FedPer when the objective has personal layers, FedAvg otherwise. `noise` is as for a task."""
    if budget is None:
        return (WeightedAveraging if settings.local_epochs else WeightedSteps)(objective, settings)
    if budget.privacy.unit == "client":
        return ClientPrivateAveraging(objective, settings, budget)
    steps = SharedSteps if budget.privacy.local_steps == 1 else LocalSteps
    return steps(objective, settings, budget, noise or budget.noise(objective.client, "learner"))
