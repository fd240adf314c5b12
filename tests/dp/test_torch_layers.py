"""Every layer and loss of torch.nn under privacy: right and independent of other assets, or refused."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import securefed
from securefed.dp import gradients, operations
from securefed.dp.gradients import ClippedGradients
from securefed.dp.sampling import AssetRandomness
from securefed.errors import InputError

SHAPES = {0: (5, 4), 1: (4, 6), 2: (4, 4, 6), 3: (4, 2, 4, 6)}  # of one asset, by the layer's dimensions
CONTAINERS = {
    *("Module", "Sequential", "Container", "DataParallel", "RNNBase", "RNNCellBase", "NLLLoss2d"),
    *("ModuleDict", "ModuleList", "ParameterDict", "ParameterList"),
}
NAMES = sorted(
    name
    for name, kind in vars(nn).items()
    if isinstance(kind, type) and issubclass(kind, nn.Module) and name not in CONTAINERS
)
REFUSED = ("Lazy", "BatchNorm", "AlphaDropout", "RReLU", "FractionalMaxPool")
ATTENTION = {"dim_feedforward": 6, "dropout": 0, "batch_first": True}


def encoder():
    return nn.TransformerEncoderLayer(4, 2, **ATTENTION)


def decoder():
    return nn.TransformerDecoderLayer(4, 2, **ATTENTION)


def classes(rows):
    return rows.detach().argmin(-1)


def signs(rows):
    return rows.detach().flip(-1).sign()


def unpool(layer, rows):
    pool = getattr(nn.functional, f"max_pool{rows.dim() - 2}d")
    return layer(*pool(rows, 2, return_indices=True))


# By the layer's name without its dimensions: the arguments to build it, where it needs any.
ARGUMENTS = {
    **dict.fromkeys(["AdaptiveAvgPool", "AdaptiveMaxPool", "AvgPool", "MaxPool", "MaxUnpool"], (2,)),
    **dict.fromkeys(["ChannelShuffle", "PixelShuffle", "PixelUnshuffle", "Unfold", "CrossMapLRN"], (2,)),
    **dict.fromkeys(["CircularPad", "ReflectionPad", "ReplicationPad", "ZeroPad"], (1,)),
    **dict.fromkeys(["Softmax", "Softmin", "LogSoftmax"], (-1,)),
    **dict.fromkeys(["BatchNorm", "SyncBatchNorm", "InstanceNorm", "LayerNorm", "RMSNorm"], (4,)),
    **dict.fromkeys(["Linear", "GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"], (4, 3)),
    **dict.fromkeys(["Conv", "ConvTranspose"], (4, 3, 2)),
    **dict.fromkeys(["LazyConv", "LazyConvTranspose", "LPPool", "FractionalMaxPool"], (2, 1)),
    **dict.fromkeys(["Upsample", "UpsamplingBilinear", "UpsamplingNearest"], (None, 2)),
    **dict.fromkeys(["Embedding", "EmbeddingBag", "LinearCrossEntropyLoss"], (4, 4)),
    "AdaptiveLogSoftmaxWithLoss": (4, 4, [2], 2.0),
    "Bilinear": (4, 4, 2),
    "ConstantPad": (1, 0.5),
    "Fold": ((3, 4), 2),
    "GroupNorm": (2, 4),
    "LazyLinear": (3,),
    "LocalResponseNorm": (2,),
    "Threshold": (0.1, 2.0),
    "Unflatten": (-1, (2, 2)),
}
BUILDERS = {
    "FractionalMaxPool2d": lambda: nn.FractionalMaxPool2d(1, output_size=1),
    "FractionalMaxPool3d": lambda: nn.FractionalMaxPool3d(1, output_size=1),
    "Softmax2d": nn.Softmax2d,
    "MultiheadAttention": lambda: nn.MultiheadAttention(4, 2, batch_first=True),
    "Transformer": lambda: nn.Transformer(4, 2, 1, 1, **ATTENTION),
    "TransformerEncoder": lambda: nn.TransformerEncoder(encoder(), 2),
    "TransformerDecoder": lambda: nn.TransformerDecoder(decoder(), 2),
    "TransformerEncoderLayer": encoder,
    "TransformerDecoderLayer": decoder,
    "padded Embedding": lambda: nn.Embedding(4, 3, padding_idx=2),
    "padded EmbeddingBag": lambda: nn.EmbeddingBag(4, 3, padding_idx=2),
    "counting Embedding": lambda: nn.Embedding(4, 3, scale_grad_by_freq=True),
    "frozen BatchNorm1d": lambda: nn.BatchNorm1d(4).requires_grad_(False).eval(),
    "affine InstanceNorm1d": lambda: nn.InstanceNorm1d(4, affine=True),
    "grouped Conv1d": lambda: nn.Conv1d(4, 4, 3, groups=2, padding="same", padding_mode="circular"),
}
DIMENSIONS = {
    "Fold": 1,
    "GroupNorm": 1,
    "SyncBatchNorm": 1,
    "ChannelShuffle": 2,
    "Unfold": 2,
    "PixelShuffle": 2,
    "PixelUnshuffle": 2,
}
# How to call it on one asset's rows, where that takes more than the rows.
CALLS = {
    **dict.fromkeys(["Embedding", "EmbeddingBag"], lambda layer, x: layer(classes(x))),
    **dict.fromkeys(["GRUCell", "LSTMCell", "RNNCell"], lambda layer, x: layer(x[0])),
    **dict.fromkeys(
        ["Bilinear", "CosineSimilarity", "PairwiseDistance", "KLDivLoss", "PoissonNLLLoss"],
        lambda layer, x: layer(x, x.flip(1).sigmoid()),
    ),
    **dict.fromkeys(
        ["Transformer", "TransformerDecoder", "TransformerDecoderLayer"], lambda layer, x: layer(x, x.flip(1))
    ),
    **dict.fromkeys(
        ["L1Loss", "MSELoss", "HuberLoss", "SmoothL1Loss", "SoftMarginLoss", "HingeEmbeddingLoss"],
        lambda layer, x: layer(x, signs(x)),
    ),
    **dict.fromkeys(
        ["BCELoss", "BCEWithLogitsLoss", "MultiLabelSoftMarginLoss"],
        lambda layer, x: layer(x[0].sigmoid(), signs(x[0]).relu()),
    ),
    **dict.fromkeys(
        [
            "NLLLoss",
            "CrossEntropyLoss",
            "MultiMarginLoss",
            "AdaptiveLogSoftmaxWithLoss",
            "LinearCrossEntropyLoss",
        ],
        lambda layer, x: layer(x[0], classes(x[0])),
    ),
    **dict.fromkeys(
        ["TripletMarginLoss", "TripletMarginWithDistanceLoss", "MultiheadAttention"],
        lambda layer, x: layer(x, x.flip(1), x.flip(2)),
    ),
    "CTCLoss": lambda layer, x: layer(x[0].log_softmax(-1), torch.tensor([1, 2]), (5,), (2,)),
    "CosineEmbeddingLoss": lambda layer, x: layer(x[0], x[0].flip(0), signs(x)[0, :, 0]),
    "GaussianNLLLoss": lambda layer, x: layer(x, signs(x), x.square() + 1),
    "MarginRankingLoss": lambda layer, x: layer(x, x.flip(1), signs(x)),
    "MaxUnpool": unpool,
    "MultiLabelMarginLoss": lambda layer, x: layer(
        x[0, :, :1].repeat(1, 2) * x[0, :, :2], torch.eye(5, 2).long() - 1
    ),
}


class Around(nn.Module):
    """The layer between a trainable scale and a fixed mix of its outputs."""

    def __init__(self, name):
        super().__init__()
        kind = name.split()[-1]
        family = kind[:-2] if kind[-2:] in ("1d", "2d", "3d") else kind
        self.shape = SHAPES[DIMENSIONS.get(kind, 0) if family == kind else int(kind[-2])]
        self.layer = BUILDERS[name]() if name in BUILDERS else getattr(nn, kind)(*ARGUMENTS.get(family, ()))
        self.call = CALLS.get(family, lambda layer, rows: layer(rows))
        self.scale = nn.Parameter(torch.rand(self.shape) + 0.5)

    def forward(self, rows):
        outputs = self.call(self.layer, rows * self.scale)
        outputs = (outputs[0] if isinstance(outputs, tuple) else outputs).reshape(1, -1)
        return (outputs * torch.linspace(1, 2, outputs.shape[1]).square()).mean(1)


def losses(outputs, targets):
    return (outputs - targets).square()


def case(name):
    torch.manual_seed(0)
    module = Around(name)
    return module, torch.randn(12, *module.shape), torch.randn(12)


ALL = sorted({*NAMES, *BUILDERS})
ACCEPTED = [name for name in ALL if name.startswith("frozen") or not any(part in name for part in REFUSED)]


@pytest.fixture(autouse=True)
def few_slots(monkeypatch):
    monkeypatch.setattr(gradients, "MOST_SLOTS", 8)


@pytest.mark.parametrize("name", sorted(set(ALL) - set(ACCEPTED)))
def test_a_layer_that_privacy_cannot_cover_is_refused(name):
    module, inputs, targets = case(name)
    with pytest.raises(InputError, match=r"mixes|generator|no weights yet|statistics"):
        ClippedGradients(module, losses, separable=False).check(inputs, targets)


@pytest.mark.parametrize("name", ALL)
def test_fix_mends_each_layer_or_names_it(name):
    module, inputs, targets = case(name)
    if "Lazy" in name or "Fractional" in name:
        with pytest.raises(InputError, match=r"cannot mend this: layer 'layer' "):
            securefed.fix(module)
        return
    mended = securefed.fix(module)
    assert (repr(mended) == repr(module)) == (name in ACCEPTED)
    assert ClippedGradients(mended, losses, separable=False).check(inputs, targets)
    torch.testing.assert_close(mended.eval()(inputs[:1]), module.eval()(inputs[:1]))


@pytest.mark.parametrize("name", [name for name in ACCEPTED if "Dropout" not in name])
def test_each_layer_gives_the_gradients_of_plain_autograd(name, recwarn):
    module, inputs, targets = case(name)
    clipped = ClippedGradients(module, losses, separable=False)
    assert clipped.check(inputs, targets)
    total, _ = clipped.sum(inputs, targets, 1e9)
    assert not [str(warning.message) for warning in recwarn if "batching rule" in str(warning.message)]

    plain = copy.deepcopy(module)
    loss = sum(losses(plain(x[None]), y[None]).sum() for x, y in zip(inputs, targets, strict=True))
    weights = [weight for weight in plain.parameters() if weight.requires_grad]
    expected = torch.cat(
        [part.flatten() for part in torch.autograd.grad(loss, weights, materialize_grads=True)]
    )
    assert expected.any()
    assert (total - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("name", ACCEPTED)
def test_no_layer_lets_one_asset_change_a_bit_of_anothers_gradient(name):
    module, inputs, targets = case(name)
    clipped, ids = ClippedGradients(module, losses, separable=False), np.arange(12, dtype=np.uint64)
    clipped.check(inputs, targets)
    inputs[1], inputs[2], inputs[6] = inputs[1] * 1e30, torch.nan, inputs[6] * 1e4

    def total(assets):
        def draws(own, purpose, count):
            return AssetRandomness(b"key").uniform(own, 0, purpose, count)

        return clipped.sum(inputs[assets], targets[assets], 1.0, ids=ids[assets], draws=draws)[0]

    each = sum(total([asset]) for asset in range(12))
    assert each.any()
    assert (total(list(range(12))) - each).norm() < 1e-13


@pytest.mark.parametrize(
    "name",
    ["Linear", "Conv1d", "GRU", "LSTM", "padded Embedding", "TransformerEncoder", "frozen BatchNorm1d"],
)
def test_common_layers_take_many_assets_at_once(name):
    module, inputs, targets = case(name)
    assert ClippedGradients(module, losses, separable=False).slots(inputs, targets) == 8


def test_a_fast_path_that_disagrees_with_one_by_one_gradients_is_not_taken(monkeypatch):
    """Torch's own embedding is such a path."""
    monkeypatch.setattr(operations, "_NAMES", operations._NAMES | {"embedding"})
    module = nn.Sequential(nn.Embedding(4, 3, padding_idx=0), nn.Flatten(), nn.Linear(15, 1), nn.Flatten(0))
    nn.init.zeros_(module[2].weight)
    clipped = ClippedGradients(module, losses, separable=False)
    assert clipped.slots(torch.ones(3, 5, dtype=torch.int64), torch.ones(3)) == 1
