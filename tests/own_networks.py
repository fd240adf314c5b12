"""Modules as researchers write them, for the tests of own models."""

import math

import torch
from torch import nn


class Cnn(nn.Module):
    def __init__(self, features, activation=nn.ReLU, width=8, norm=nn.Identity, dropout=0.1):
        super().__init__()
        self.out = nn.Linear(width, 1)  # declared first, and called last
        self.body = nn.Sequential(
            nn.Conv1d(features, width, 3, padding=1), norm(width), activation(), nn.Dropout(dropout)
        )

    def forward(self, windows):
        return self.out(self.body(windows.transpose(1, 2)).mean(-1)).squeeze(-1)


class Gru(nn.Module):
    def __init__(self, features, **options):
        super().__init__()
        self.memory = nn.GRU(features, 6, **{"batch_first": True} | options)
        self.head = nn.LazyLinear(1)

    def forward(self, rows):
        return self.head(self.memory(rows)[0]).squeeze(-1)


class Transformer(nn.Module):
    """With the positional encoding of PyTorch's tutorial, whose buffer is a view."""

    def __init__(self, features, causal=False, batch_first=True):
        super().__init__()
        angles = torch.arange(200)[:, None] * torch.exp(torch.arange(0, 8, 2) * -math.log(1e4) / 8)
        self.register_buffer("mean", torch.cat([angles.sin(), angles.cos()], 1).T.contiguous().T)
        self.public_buffers, self.causal = ["mean"], causal
        self.embed, self.out = nn.Linear(features, 8), nn.Linear(8, 1)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=batch_first)

    def forward(self, rows):
        length = rows.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length) if self.causal else None
        outputs = self.out(self.encoder(self.embed(rows) + self.mean[:length], mask)).squeeze(-1)
        return outputs if self.causal else outputs[:, -1]


class Tied(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.first, self.second = nn.Linear(features, features), nn.Linear(features, features)
        self.second.weight = self.first.weight
        self.out = nn.Linear(features, 1)

    def forward(self, rows):
        return self.out(self.second(self.first(rows).tanh()).tanh()).squeeze(-1)


class Rowwise(nn.Module):
    """A linear layer between two functions."""

    def __init__(self, features, before=lambda rows: rows, after=lambda outputs: outputs.squeeze(-1)):
        super().__init__()
        self.before, self.layer, self.after = before, nn.Linear(features, 1), after

    def forward(self, rows):
        return self.after(self.layer(self.before(rows)))
