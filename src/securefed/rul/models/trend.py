"""A small network on trends from each asset's own past."""

from typing import Any

from torch import Tensor, nn

from securefed.rul.adequacy import client_clip
from securefed.rul.models.network import Network
from securefed.rul.plan import Plan

START, DRIFT_SLOPE = 0.5, -0.8  # before any training, more drift means less life
# These keep the last layers from taking up the whole clip norm.
MIX_GAIN, HEAD_GAIN = 0.25, 0.1
OVERSHOOT = {"rul": 1.4, "fraction": 1.2}  # by target: a plain sigmoid would never reach 1

CLIENT_ROUNDS = 50
CLIENT_JITTER = 0.04  # how far a round's noise may move each weight, when a whole client is the unit


class Trend(nn.Module):
    """One tanh layer corrects a fixed first guess. The head, two numbers, rescales and shifts the result."""

    def __init__(self, plan: Plan, width: int) -> None:
        super().__init__()
        hidden = plan.training.hidden
        self.overshoot = OVERSHOOT[plan.training.target]
        self.body = nn.Linear(width, hidden)
        self.mix = nn.Linear(hidden, 1)
        self.head = nn.Linear(1, 1)
        nn.init.normal_(self.body.weight, std=0.1)
        nn.init.normal_(self.body.bias, std=0.4)
        nn.init.normal_(self.mix.weight, std=1 / hidden**0.5)
        for weight in (self.mix.bias, *self.head.parameters()):
            nn.init.zeros_(weight)

    def forward(self, rows: Tensor) -> Tensor:
        score = START + DRIFT_SLOPE * rows[..., :1] + MIX_GAIN * self.mix(self.body(rows).tanh())
        output: Tensor = self.overshoot * (score + HEAD_GAIN * self.head(score)).sigmoid().squeeze(-1)
        # The cut at 1 passes gradients on unbroken, so that a wrong answer of 1 can still be corrected.
        return output - (output - 1).relu().detach()


def defaults(plan: Plan) -> dict[str, Any]:
    """The options that `trend` takes where the plan leaves them open."""
    common: dict[str, Any] = {"features": "trend", "hidden": 16, "rows": 16, "batch_size": 32}
    common |= {"rounds": 100, "learning_rate": 0.05, "average": 0.3}
    if plan.training.optimiser == "sgd":  # It follows the gradient's size, which is small.
        common["learning_rate"] = 1.0 if plan.privacy else 0.5
    if plan.privacy and plan.privacy.unit == "asset":
        # Adam divides by the noisy gradient's size, so one learning rate suits every budget and fleet.
        return common | {"clip": 0.03, "momentum": 0.7}
    # A client alone has the fewest assets to learn from.
    common["weight_decay"] = 0.1 if plan.training.strategy == "local" else 0.02
    if plan.training.target == "rul":
        common |= {"local_epochs": 2, "hidden": 16 if plan.privacy else 32}
    if not plan.privacy:
        return common
    clip = client_clip(plan, CLIENT_ROUNDS, CLIENT_JITTER)
    return common | {"rounds": CLIENT_ROUNDS, "clip": clip, "learning_rate": 0.1, "momentum": 0.5}


TREND = Network(Trend, defaults, rowwise=True)
