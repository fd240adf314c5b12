"""Accuracy against epsilon for a windowed CNN, a small Transformer and the default model, in one figure.

Usage: python own_models.py [federation] [folder to write]
"""

import sys

import torch
from torch import nn

import securefed

WINDOW = 30


def cnn(features):
    return nn.Sequential(
        nn.Unflatten(1, (1, WINDOW)),  # [windows, 1, rows, features]
        nn.Conv2d(1, 8, (5, features), stride=(3, 1)),
        nn.ReLU(),
        nn.Conv2d(8, 8, (3, 1), stride=(2, 1)),
        nn.ReLU(),
        nn.Flatten(),
        nn.LazyLinear(1),
        nn.Flatten(0),
    )


class Transformer(nn.Module):
    def __init__(self, features, width=8, patch=5):
        super().__init__()
        self.embed = nn.Conv1d(features, width, patch, stride=patch)
        self.position = nn.Parameter(0.1 * torch.randn(WINDOW // patch, width))
        self.encoder = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, 1)

    def forward(self, windows):
        patches = self.embed(windows.transpose(1, 2)).transpose(1, 2)
        return self.head(self.encoder(patches + self.position).mean(1)).squeeze(-1)


def compare(federation="turbofan", out="runs/own-models", **options):
    options = {"epsilon": [1, 3, 8, float("inf")], "seeds": 3, "baselines": False} | options
    table = securefed.sweep(federation, model=["trend", cnn, Transformer], window=WINDOW, out=out, **options)
    print(table.pivot_table("rmse", "epsilon", "model").round(1))
    print(f"The figure is {out}/sweep.png")
    return table


if __name__ == "__main__":
    compare(*sys.argv[1:], progress=True)
