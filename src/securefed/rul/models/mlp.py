"""The feed-forward network of Chan (2021): three layers, each twice as wide as the one before."""

from typing import Any

from torch import Tensor, nn

from securefed.rul.models.network import Network
from securefed.rul.plan import Plan


class Mlp(nn.Module):
    """Maps each row of `width` features alone. Its first layer has `training.hidden` units."""

    def __init__(self, plan: Plan, width: int) -> None:
        super().__init__()
        first = plan.training.hidden
        self.body = nn.ModuleList(
            [nn.Linear(width, first), nn.Linear(first, 2 * first), nn.Linear(2 * first, 4 * first)]
        )
        self.head = nn.Linear(4 * first, 1)

    def forward(self, rows: Tensor) -> Tensor:
        for layer in self.body:
            # The thesis has sigmoids. Centring them as tanh gives the same functions, and trains faster.
            rows = layer(rows).tanh()
        output: Tensor = self.head(rows)
        return output.sigmoid().squeeze(-1)


def defaults(plan: Plan) -> dict[str, Any]:
    """The options that `mlp` takes where the plan leaves them open."""
    if plan.privacy:
        private = {"hidden": 8, "rounds": 100, "learning_rate": 0.02, "clip": 0.03, "average": 0.3}
        return {"features": "trend", "rows": 16} | private
    steps = {
        "rounds": 100,
        "batch_size": 8,
        "learning_rate": 0.008,
        "weight_decay": 0.1,
        "schedule": "cosine",
    }
    return {"features": "trend", "rows": 16, "hidden": 64} | steps


MLP = Network(Mlp, defaults, rowwise=True)
