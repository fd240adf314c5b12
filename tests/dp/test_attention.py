"""Attention under privacy: torch's results, with dropout that is keyed by asset."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from securefed.dp import gradients
from securefed.dp.attention import dot_product_attention
from securefed.dp.gradients import ClippedGradients
from securefed.dp.layers import PerAssetLayers
from securefed.dp.sampling import AssetRandomness

SEEN = torch.ones(5, 6).tril(-1).bool()  # The first query sees no key.


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"scale": 0.3},
        {"enable_gqa": True},
        {"attn_mask": SEEN},
        {"attn_mask": (SEEN * torch.arange(1, 7)).log()},
    ],
    ids=["plain", "causal", "scaled", "grouped", "true and false", "added"],
)
def test_products_give_torchs_outputs_and_gradients(options):
    torch.manual_seed(0)
    heads = 2 if "enable_gqa" in options else 4
    parts = [torch.randn(2, *shape, 3, requires_grad=True) for shape in ((4, 5), (heads, 6), (heads, 6))]
    ours = dot_product_attention(functional.dropout, *parts, **options)
    theirs = functional.scaled_dot_product_attention(*parts, **options)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(own.square().sum(), parts) for own in (ours, theirs)))


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_drops_the_weights_that_torch_would_from_the_same_draws(need_weights):
    torch.manual_seed(0)
    layer, rows = nn.MultiheadAttention(4, 2, dropout=0.3, batch_first=True), torch.randn(1, 5, 4)
    expected, weights = layer(rows, rows, rows, average_attn_weights=False)
    kept = (weights != 0).reshape(1, -1).numpy()
    assert 0.5 < kept.mean() < 0.9
    # The host may have a torch function mode of its own.
    with torch.device("cpu"), PerAssetLayers(torch.tensor([0]), lambda *_: kept * 0.31, together=False):
        found, _ = layer(rows, rows, rows, need_weights=need_weights)
    torch.testing.assert_close(found, expected)


class Attending(nn.Module):
    """Its only dropout is that of the attention."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.layer = kind, nn.MultiheadAttention(4, 2, dropout=0.3, batch_first=True)

    def forward(self, rows):
        if self.kind in ("layer", "weights"):
            return self.layer(rows, rows, rows, need_weights=self.kind == "weights")[0].sum((1, 2))
        rows, attend = self.layer.out_proj(rows), functional.scaled_dot_product_attention
        if self.kind == "position":
            return attend(rows, rows, rows, None, 0.3).sum((1, 2))
        return attend(rows, rows, rows, dropout_p=0.3, is_causal=True).sum((1, 2))


@pytest.mark.parametrize("kind", ["layer", "weights", "position", "keyword"])
def test_attention_dropout_follows_the_asset_and_the_step_in_slots_and_one_at_a_time(kind, monkeypatch):
    torch.manual_seed(0)
    module, inputs, ids = Attending(kind), torch.randn(12, 5, 4), np.arange(12, dtype=np.uint64)
    generator, totals = torch.get_rng_state(), []

    def total(assets, step=0):
        def draws(own, purpose, count):
            return AssetRandomness(b"key").uniform(own, step, purpose, count)

        return clipped.sum(inputs[assets], torch.ones(len(assets)), 1.0, ids=ids[assets], draws=draws)[0]

    for slots in (8, 1):
        monkeypatch.setattr(gradients, "MOST_SLOTS", slots)
        clipped = ClippedGradients(module, lambda outputs, targets: (outputs - targets) ** 2, separable=False)
        assert clipped.check(inputs, torch.ones(12))
        assert clipped.slots(inputs, torch.ones(12)) == slots
        totals.append(total(list(range(12))))
        assert (totals[-1] - sum(total([asset]) for asset in range(12))).norm() < 1e-13
        assert (totals[-1] - total(list(range(12)), step=1)).norm() > 0.1
    torch.testing.assert_close(*totals, rtol=0, atol=1e-5)
    assert torch.equal(generator, torch.get_rng_state())
