"""The MLP-LSTM-MLP of Söderkvist Vermelin et al. (2024), over whole histories."""

from typing import Any

from torch import Tensor, nn

from securefed.rul.models.network import Network
from securefed.rul.plan import Plan


class MlpLstmMlp(nn.Module):
    """An LSTM of `training.hidden` cells between two small MLPs, on `width` features."""

    def __init__(self, plan: Plan, width: int) -> None:
        super().__init__()
        cells = plan.training.hidden
        half = max(1, cells // 2)
        self.encoder = nn.Sequential(nn.Linear(width, half), nn.Tanh(), nn.Linear(half, half), nn.Tanh())
        self.memory = nn.LSTM(half, cells, batch_first=True)
        self.head = nn.Sequential(nn.Linear(cells, half), nn.Tanh(), nn.Linear(half, 1))

    def forward(self, rows: Tensor) -> Tensor:
        output: Tensor = self.head(self.memory(self.encoder(rows))[0])
        return output.sigmoid().squeeze(-1)


def sequence_defaults(plan: Plan) -> dict[str, Any]:
    """Noise swamps a large recurrent model, and exact fleet statistics would leak."""
    if plan.privacy:
        return {
            "features": "trend",
            "hidden": 8,
            "rounds": 100,
            "learning_rate": 0.02,
            "clip": 0.05,
            "average": 0.3,
        }
    return {"features": "fleet", "rounds": 200, "validation": 0.2, "learning_rate": 2e-4}


def defaults(plan: Plan) -> dict[str, Any]:
    """The options that `lstm` takes where the plan leaves them open."""
    return {"hidden": 128, "batch_size": 14, "weight_decay": 1e-3} | sequence_defaults(plan)


LSTM = Network(MlpLstmMlp, defaults)
