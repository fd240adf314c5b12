"""`securefed.fix` on networks as people write them, and the refusal that points to it."""

import io
import math

import pytest
import torch
from embedded import PRIVATE, train
from torch import nn

import securefed
from securefed.dp.gradients import ClippedGradients
from securefed.dp.layers import check_module
from securefed.dp.modules import frozen_layers
from securefed.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm.*deprecated|torch.jit)")


class ResNet(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, width, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(True))
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.fc = nn.Linear(width, 1)

    def forward(self, rows):
        identity = self.stem(rows[:, None])
        out = self.bn2(self.conv2(self.bn1(self.conv1(identity)).relu()))
        out += identity
        return self.fc(out.relu().mean((2, 3)))[:, 0]


class Tcn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.utils.weight_norm(nn.Conv1d(4, 32, 2, padding=1))
        self.conv2 = nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 32, 2, padding=2, dilation=2))
        self.norm, self.drop, self.head = nn.BatchNorm1d(32), nn.Dropout(0.2), nn.Linear(32, 1)

    def every_row(self, rows):
        hidden = self.drop(self.norm(self.conv1(rows.mT)[..., :-1]).relu())
        return self.head(self.norm(self.conv2(hidden)[..., :-2]).mT)[..., 0]

    def forward(self, rows):
        return self.every_row(rows)[:, -1]


class Transformer(nn.Module):
    def __init__(self, persistent=False):
        super().__init__()
        angles = torch.arange(50)[:, None] * torch.exp(torch.arange(0, 8, 2) * -math.log(1e4) / 8)
        self.register_buffer("pe", torch.cat([angles.sin(), angles.cos()], 1), persistent=persistent)
        self.embed, self.head = nn.Linear(4, 8), nn.Linear(8, 1)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, rows):
        return self.head(self.encoder(self.embed(rows) + self.pe[: rows.shape[1]]).mean(1))[:, 0]


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.bins = nn.Embedding(2, 4, max_norm=1, sparse=True)
        self.norm = nn.InstanceNorm1d(6, affine=True, track_running_stats=False)
        self.rnn = nn.RNN(4, 4, 2, dropout=0.1, batch_first=True)
        self.lstm = nn.LSTM(4, 5, 2, dropout=0.1, proj_size=4, batch_first=True)
        self.gru = nn.GRU(4, 4, 2, dropout=0.1, batch_first=True)
        self.head = nn.Sequential(
            nn.BatchNorm1d(4, affine=False), nn.RReLU(), nn.AlphaDropout(), nn.Linear(4, 3), nn.Linear(3, 1)
        )
        nn.utils.spectral_norm(self.head[3])

    def forward(self, rows):
        rows = self.norm(rows) + self.bins((rows[..., 0] > 0).long())
        return self.head(self.gru(self.lstm(self.rnn(rows)[0])[0])[0][:, -1])[:, 0]


NETWORKS = [ResNet, Tcn, Transformer, Mixture]


def used(network):
    """A network that has seen some data, so that its weights and statistics are not the usual first ones."""
    torch.manual_seed(0)
    module, rows = network(), torch.randn(9, 6, 4) + 1
    module(rows)
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.1 * torch.rand_like(weight)
    return module, rows


def passes(module, rows):
    clipped = ClippedGradients(module, lambda outputs, targets: (outputs - targets) ** 2, separable=False)
    return clipped.check(rows, torch.ones(len(rows)))


def test_a_refusal_gives_every_reason_once_and_says_what_fix_can_do():
    module = nn.Sequential(
        *(nn.BatchNorm1d(2) for _ in range(6)), nn.RReLU(), nn.Embedding(2, 2, sparse=True)
    )
    reasons = (
        r"^layer '0' \(BatchNorm1d\) mixes [^;]* \(likewise '1', '2', '3' and 2 more\); "
        r"layer '6' \(RReLU\) draws [^;]*; layer '7' \(Embedding\) changes [^;]*; "
    )
    with pytest.raises(InputError, match=reasons + r"securefed.fix\(module\) mends all of this$"):
        check_module(module)
    module.append(nn.LazyLinear(2))
    with pytest.raises(InputError, match=reasons + r"layer '8' .* mends all but layer '8'$"):
        check_module(module)
    with pytest.raises(InputError, match=r"^layer '8' \(LazyLinear\) has no weights yet: give its sizes$"):
        check_module(module[8:])


class NormAndRelu(nn.BatchNorm1d):
    def forward(self, values):
        return super().forward(values).relu()


def test_fix_names_all_that_it_cannot_mend():
    script = torch.jit._script.script(nn.BatchNorm1d(2))
    module = nn.Sequential(nn.BatchNorm1d(2), NormAndRelu(2), nn.LazyBatchNorm1d(), script)
    with pytest.raises(InputError, match=r"^securefed.fix cannot mend this: layer '1' .*'2' .*'3' "):
        securefed.fix(module)
    with pytest.raises(InputError, match="no trainable parameter"):
        securefed.fix(nn.ReLU())
    with pytest.raises(InputError, match="must be an instance"):
        securefed.fix(ResNet)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("training", [True, False])
def test_a_mended_copy_trains_privately_and_leaves_the_original_alone(network, training):
    module, rows = used(network)
    module.train(training)
    before = repr(module), {name: value.clone() for name, value in module.state_dict().items()}
    generator = torch.get_rng_state()
    mended = securefed.fix(module)
    assert torch.equal(generator, torch.get_rng_state())
    assert {layer.training for layer in mended.modules()} == {training}
    assert passes(mended.train(), rows)

    again = securefed.fix(mended)
    assert repr(again) == repr(mended)
    torch.testing.assert_close(again.state_dict(), mended.state_dict(), rtol=0, atol=0)
    again.load_state_dict(mended.state_dict())

    for weight in mended.parameters():
        weight.detach().zero_()
    assert repr(module) == before[0]
    torch.testing.assert_close(module.state_dict(), before[1], rtol=0, atol=0)
    with pytest.raises(InputError, match="mends all of this"):
        check_module(module.train())


@pytest.mark.parametrize("network", [Tcn, Transformer, Mixture])
def test_predictions_stay_the_same(network):
    module, rows = used(network)
    torch.testing.assert_close(securefed.fix(module).eval()(rows), module.eval()(rows))


def test_recurrent_layers_stay_torchs_and_keep_the_dropout_that_can_be_keyed():
    mended = securefed.fix(Mixture())
    assert (type(mended.gru), mended.gru.dropout, type(mended.lstm)) == (nn.GRU, 0.1, nn.LSTM)


def test_group_norm_takes_the_name_the_weights_and_the_hooks_and_a_frozen_layer_stays():
    module, rows = used(ResNet)
    module.stem.requires_grad_(False).eval()
    module.bn2.requires_grad_(False)
    calls = []
    module.bn1.register_forward_hook(lambda layer, *_: calls.append(type(layer)))
    mended = securefed.fix(module)
    mended(rows)
    assert (calls, mended.bn1.num_groups) == ([nn.GroupNorm], 2)
    torch.testing.assert_close(dict(mended.named_parameters()), dict(module.named_parameters()))
    assert [own.requires_grad for own in mended.parameters()] == [
        own.requires_grad for own in module.parameters()
    ]
    assert type(mended.stem[1]) is nn.BatchNorm2d and frozen_layers(mended) == set(mended.stem.modules())
    values = torch.randn(2, 32, 3, 3)
    torch.testing.assert_close(mended.bn2(values), module.bn2.eval()(values))


@pytest.mark.parametrize("channels", [1, 2, 3, 8, 16, 17, 32, 48])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm])
@pytest.mark.parametrize("statistics", [True, False])
def test_one_value_for_each_channel_is_not_erased(kind, channels, statistics):
    torch.manual_seed(0)
    layer = securefed.fix(kind(channels, track_running_stats=statistics))
    values = torch.randn(1, channels, *(1, 1) * (kind is nn.BatchNorm2d))
    slopes = torch.autograd.functional.jacobian(layer, values).reshape(channels, channels)
    rank = torch.linalg.matrix_rank(slopes, atol=0.01)
    assert rank >= channels * (7 / 8 if kind is nn.BatchNorm2d and channels >= 16 else 1)


def test_a_causal_network_stays_causal_and_can_be_saved_whole():
    module, rows = used(Tcn)
    mended = securefed.fix(module)
    mended.drop.eval()
    torch.testing.assert_close(mended.every_row(rows)[:, :3], mended.every_row(rows[:, :3]))
    torch.save(mended.norm, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close(loaded.state_dict(), module.norm.state_dict())


def test_instance_norm_loses_its_statistics():
    mended = securefed.fix(nn.InstanceNorm1d(6, affine=True, track_running_stats=True))
    assert list(mended.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("persistent", [True, False])
def test_a_site_cannot_bring_its_own_statistics_in_a_buffer(persistent):
    torch.manual_seed(0)
    modules, rows = [Transformer(persistent) for _ in range(3)], torch.randn(9, 6, 4)
    modules[1].pe += rows.mean()
    data = list(zip(rows, torch.ones(9), strict=True))
    for model in train([securefed.fix(own) for own in modules], data=data, rounds=2, **PRIVATE):
        assert torch.equal(model.pe, modules[0].pe)
        assert not torch.equal(model.head.weight, modules[0].head.weight)


def test_a_buffer_that_gathers_statistics_is_still_refused():
    class Scaler(Transformer):
        def forward(self, rows):
            self.pe += rows.mean()
            return super().forward(rows)

    with pytest.raises(InputError, match="'pe' is declared public, but changes"):
        passes(securefed.fix(Scaler()), torch.randn(9, 6, 4))
