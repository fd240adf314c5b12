"""The ConvGRU of Söderkvist Vermelin et al. (2024), made causal and run over whole histories."""

from typing import Any

from torch import Tensor, nn

from securefed.rul.models.lstm import sequence_defaults
from securefed.rul.models.network import Network, row_errors, squared_error
from securefed.rul.plan import Plan

KERNEL = 9


class ConvGru(nn.Module):
    """Two causal convolutions on `width` features, then a GRU of `training.hidden` cells."""

    def __init__(self, plan: Plan, width: int) -> None:
        super().__init__()
        cells = plan.training.hidden
        half = max(1, cells // 2)
        past_only = nn.ConstantPad1d((KERNEL - 1, 0), 0.0)
        self.encoder = nn.Sequential(
            past_only,
            nn.Conv1d(width, half, KERNEL),
            nn.ELU(),
            past_only,
            nn.Conv1d(half, half, KERNEL),
            nn.ELU(),
        )
        self.memory = nn.GRU(half, cells, batch_first=True)
        self.head = nn.Sequential(nn.Linear(cells, half), nn.ReLU(), nn.Linear(half, 1))

    def forward(self, rows: Tensor) -> Tensor:
        output: Tensor = self.head(self.memory(self.encoder(rows.mT).mT)[0])
        return output.sigmoid().squeeze(-1)


def squared_plus_largest_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Each asset's mean squared error plus its largest error."""
    return squared_error(outputs, targets) + row_errors(outputs, targets)[0].abs().amax(-1)


def defaults(plan: Plan) -> dict[str, Any]:
    """The options that `convgru` takes where the plan leaves them open."""
    return {"target": "fraction", "hidden": 32, "batch_size": 1, "weight_decay": 1e-2} | sequence_defaults(
        plan
    )


CONVGRU = Network(ConvGru, defaults, losses=squared_plus_largest_error)
