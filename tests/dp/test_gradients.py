import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from securefed.dp import gradients
from securefed.dp.eager import uncompiled
from securefed.dp.gradients import ClippedGradients
from securefed.dp.layers import check_module
from securefed.dp.sampling import AssetRandomness, asset_ids
from securefed.errors import InputError

WIDTH = 3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def losses(outputs, targets):
    return (outputs - targets.nan_to_num()).square().mul(~targets.isnan()).sum(1)


class Net(nn.Module):
    """`body(self, rows)` followed by a linear head, with any layers."""

    def __init__(self, body, width, **layers):
        super().__init__()
        self.body, self.head = body, nn.Linear(width, 1)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, rows):
        return self.head(self.body(self, rows)).squeeze(-1)


def recurrent(kind, **options):
    layer = kind(WIDTH, 5, batch_first=True, **options)
    width = options.get("proj_size", 5) * (1 + layer.bidirectional)
    return Net(lambda net, rows: net.layer(rows)[0], width, layer=layer)


def with_states(net, rows):
    """Several sequences for one asset, time first, a learnt start, and a loss on the last states."""
    sequences = torch.cat([rows, rows.square()]).transpose(0, 1)
    start = net.start.expand(-1, 2, -1)
    outputs, (hidden, cell) = net.lstm(sequences, (start, 2 * start))
    outputs, last = net.gru(outputs, hidden[:1])
    return (outputs + last + cell[1]).sum(1)[None]


def packed(net, rows):
    sequence = nn.utils.rnn.pack_padded_sequence(rows, [rows.shape[1]], batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(net.layer(sequence)[0], batch_first=True)[0]


def partly_frozen():
    net = recurrent(nn.GRU)
    net.layer.weight_hh_l0.requires_grad_(False)
    net.unused = nn.Linear(2, 2)
    return net


def tied():
    net = Net(lambda net, x: net.b(net.a(x).tanh()), WIDTH, a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    net.b.weight = net.a.weight
    return net


CAUSAL = {
    "mlp": lambda: Net(lambda net, x: net.layer(x).tanh(), 4, layer=nn.Linear(WIDTH, 4)),
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
    "deep lstm without bias": lambda: recurrent(nn.LSTM, num_layers=2, bias=False),
    "convgru": lambda: Net(
        lambda net, x: net.gru(net.conv(nn.functional.pad(x.mT, (4, 0))).mT)[0],
        5,
        conv=nn.Conv1d(WIDTH, 4, 3, dilation=2),
        gru=nn.GRU(4, 5, batch_first=True),
    ),
    "frozen and unused": partly_frozen,
    "tied": tied,
}
VECTORISED = CAUSAL | {
    "two-way lstm": lambda: recurrent(nn.LSTM, num_layers=2, bidirectional=True),
    "two-way gru": lambda: recurrent(nn.GRU, num_layers=2, bidirectional=True, bias=False),
    "states": lambda: Net(
        with_states, 4, lstm=nn.LSTM(WIDTH, 4, 2), gru=nn.GRU(4, 4), start=nn.Parameter(torch.randn(2, 1, 4))
    ),
    "conv2d": lambda: Net(
        lambda net, x: net.norm(net.conv(x[:, None])).mean(1),
        WIDTH,
        conv=nn.Conv2d(1, 4, 3, padding=1),
        norm=nn.GroupNorm(2, 4),
    ),
    "attention": lambda: Net(
        lambda net, x: net.layer(x), WIDTH, layer=nn.TransformerEncoderLayer(WIDTH, 1, 4, 0, batch_first=True)
    ),
    "mixes the batch": lambda: Net(lambda net, x: x + x.mean(0) + x.flip(0), WIDTH),
}


def remembers(net, rows):
    earlier, net.memory = getattr(net, "memory", 0), rows.detach().mean()
    return rows + earlier


def writes_its_weights(net, rows):
    with torch.no_grad():
        net.head.weight[0, 0] = rows.mean()
    return rows


ANY = VECTORISED | {
    "projected lstm": lambda: recurrent(nn.LSTM, proj_size=2),
    "rnn": lambda: recurrent(nn.RNN),
    "packed": lambda: Net(packed, 4, layer=nn.GRU(WIDTH, 4)),
    "branches": lambda: Net(lambda net, x: x if x.sum() > 0 else x.cos(), WIDTH),
    "remembers": lambda: Net(remembers, WIDTH),
    "writes its weights": lambda: Net(writes_its_weights, WIDTH),
    "weight norm": lambda: Net(
        lambda net, x: net.layer(x)[0],
        4,
        layer=nn.utils.parametrizations.weight_norm(nn.GRU(WIDTH, 4, batch_first=True), "weight_hh_l0"),
    ),
}


def batch(lengths, dtype=torch.float32):
    inputs = torch.randn(len(lengths), max(lengths), WIDTH, dtype=dtype)
    targets = torch.randn(inputs.shape[:2], dtype=dtype)
    targets[torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]] = torch.nan
    return inputs, targets


def one_by_one(build, module, inputs, targets, lengths):
    """Plain autograd, on a new module and an unpadded asset each time."""
    rows, each_loss = [], []
    for x, y, length in zip(inputs, targets, lengths, strict=True):
        fresh = build().to(inputs.dtype)
        fresh.load_state_dict(module.state_dict())
        loss = losses(fresh(x[None, :length]), y[None, :length]).sum()
        trainable = [p for p in fresh.parameters() if p.requires_grad]
        parts = torch.autograd.grad(loss, trainable, materialize_grads=True)
        rows.append(torch.cat([part.flatten() for part in parts]).double())
        each_loss.append(loss.item())
    return torch.stack(rows), torch.tensor(each_loss, dtype=torch.float64)


def assert_equal_to_one_by_one(build, lengths, *, separable, dtype=torch.float32):
    """Assets shorter than the longest are padded. Returns how many assets passed at once."""
    module = build().to(dtype)
    inputs, targets = batch(lengths, dtype)
    each, expected_losses = one_by_one(build, module, inputs, targets, lengths)
    clip = each.norm(dim=1).median().item()
    expected = (each * (clip / each.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)
    before = copy.deepcopy(module.state_dict())

    clipped = ClippedGradients(module, losses, separable=separable)
    total, found_losses = clipped.sum(inputs, targets, clip)

    tolerance = 2e-5 if dtype == torch.float32 else 1e-12
    assert (total - expected).norm() <= tolerance * clip
    torch.testing.assert_close(found_losses, expected_losses, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in module.parameters())
    return clipped.slots(inputs, targets)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("length", [1, 7])
@pytest.mark.parametrize("name", ANY)
def test_a_users_module_gives_one_by_one_gradients(name, length):
    slots = assert_equal_to_one_by_one(ANY[name], [length] * 6, separable=False)
    assert slots > 1 or name not in VECTORISED


@pytest.mark.parametrize("name", CAUSAL)
def test_padded_and_unpadded_sequences_agree(name):
    assert assert_equal_to_one_by_one(CAUSAL[name], [7, 2, 12, 1], separable=True) > 1


@given(
    kind=st.sampled_from([nn.LSTM, nn.GRU]),
    layers=st.integers(1, 3),
    bias=st.booleans(),
    two_way=st.booleans(),
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=6),
)
def test_recurrent_layers_of_any_shape_are_exact(kind, layers, bias, two_way, lengths):
    def build():
        return recurrent(kind, num_layers=layers, bias=bias, bidirectional=two_way)

    lengths = [max(lengths)] * len(lengths) if two_way else lengths
    assert assert_equal_to_one_by_one(build, lengths, separable=not two_way, dtype=torch.float64) > 1


@pytest.mark.parametrize("name", ["lstm", "deep lstm without bias", "two-way lstm", "states"])
def test_a_long_lstm_gives_the_same_gradients_from_the_fused_kernel(name):
    assert assert_equal_to_one_by_one(ANY[name], [48] * 3, separable=False) == 1


def test_more_assets_than_slots_give_the_same_sum(monkeypatch):
    monkeypatch.setattr(gradients, "MOST_SLOTS", 8)
    monkeypatch.setattr(gradients, "PASSES_A_SUBTOTAL", 2)
    assert assert_equal_to_one_by_one(CAUSAL["lstm"], [5, 3, 8, 2, 9, 4, 4] * 3, separable=True) == 8


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30, 1e15])
@pytest.mark.parametrize("name", ["mlp", "lstm", "convgru", "conv2d", "mixes the batch", "remembers"])
def test_a_wild_asset_moves_the_sum_by_at_most_the_clip(name, value):
    clipped = ClippedGradients(ANY[name](), losses, separable=name in CAUSAL)
    inputs, targets = batch([6] * 5)
    without, _ = clipped.sum(inputs[1:], targets[1:], 0.1)
    inputs[0, 2], targets[0, 3] = value, 1e15
    moved = (clipped.sum(inputs, targets, 0.1)[0] - without).norm()
    assert moved <= (0 if value != value else 0.1) + 1e-6


def test_a_gradient_whose_square_overflows_float32_is_clipped_not_dropped():
    inputs, targets = batch([3, 3])
    total, _ = ClippedGradients(CAUSAL["mlp"](), losses, separable=True).sum(
        inputs[:1], targets[:1] + 1e25, 0.5
    )
    assert total.norm().item() == pytest.approx(0.5)


def test_an_empty_batch_sums_to_zero():
    module = CAUSAL["lstm"]()
    total, found = ClippedGradients(module, losses, separable=True).sum(
        torch.empty(0, 4, WIDTH), torch.empty(0, 4), 1.0
    )
    assert total.tolist() == [0] * sum(p.numel() for p in module.parameters())
    assert found.shape == (0,)


def test_an_error_is_named_before_joining_and_counts_as_zero_after():
    module = Net(lambda net, x: net.table(x[..., 0].long()), 2, table=nn.Embedding(4, 2))
    good, targets = torch.rand(3, 5, 1) * 4, torch.randn(3, 5)
    bad = torch.cat([good[:2], good[2:] + 9])
    clipped = ClippedGradients(module, losses, separable=False)
    with pytest.raises(InputError, match="fails on this data: IndexError"):
        clipped.check(bad, targets)
    clipped.check(good, targets)
    torch.testing.assert_close(clipped.sum(bad, targets, 1.0)[0], clipped.sum(good[:2], targets[:2], 1.0)[0])


DROPOUTS = {
    "dropout": lambda: Net(lambda net, x: net.drop(x), WIDTH, drop=nn.Dropout(0.4)),
    "channels": lambda: Net(lambda net, x: net.drop(x.mT).mT, WIDTH, drop=nn.Dropout1d(0.4)),
    "lstm": lambda: recurrent(nn.LSTM, num_layers=2, dropout=0.4),
    "gru": lambda: recurrent(nn.GRU, num_layers=2, dropout=0.4),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_is_keyed_by_asset_and_step(name):
    clipped = ClippedGradients(DROPOUTS[name](), losses, separable=False)
    inputs, targets = batch([6] * 4)
    randomness, ids, generator = AssetRandomness(b"key"), asset_ids("abcd"), torch.get_rng_state()

    def total(assets, step):
        def draws(own, purpose, count):
            return randomness.uniform(own, step, purpose, count)

        return clipped.sum(inputs[assets], targets[assets], 1.0, ids=ids[assets], draws=draws)[0]

    together = total([0, 1, 2, 3], step=1)
    torch.testing.assert_close(together, total([3, 0, 1], 1) + total([2], 1), rtol=0, atol=1e-12)
    assert (together - total([0, 1, 2, 3], step=2)).norm() > 0.01
    assert torch.equal(generator, torch.get_rng_state())
    assert clipped.slots(inputs, targets) > 1


def test_assets_that_pass_one_at_a_time_draw_only_their_own_dropout():
    module, drawn = Net(lambda net, x: net.drop(x if x.sum() > 0 else -x), WIDTH, drop=nn.Dropout()), []

    def draws(places, purpose, count):
        drawn.extend(places)
        return torch.rand(len(places), count, generator=torch.Generator()).numpy()

    ids = asset_ids("abcde")
    ClippedGradients(module, losses, separable=False).sum(*batch([6] * 5), 1.0, ids=ids, draws=draws)
    assert drawn == list(ids)


def test_dropout_drops_its_share_and_scales_the_rest():
    module = nn.Sequential(nn.Dropout(0.25), nn.Linear(4000, 1, bias=False))
    clipped = ClippedGradients(module, lambda outputs, _: outputs.sum(1), separable=False)
    mask, _ = clipped.sum(torch.ones(1, 4000), torch.zeros(1), 1e9)
    assert mask.unique().tolist() == pytest.approx([0, 4 / 3])
    assert mask.mean().item() == pytest.approx(1, abs=0.06)
    module.eval()
    assert clipped.sum(torch.ones(1, 4000), torch.zeros(1), 1e9)[0].unique().tolist() == [1]


def test_other_randomness_is_refused():
    clipped = ClippedGradients(Net(lambda net, x: x + torch.randn_like(x), WIDTH), losses, separable=False)
    with pytest.raises(InputError, match=r"\(Net\) or its loss draws from torch's generator"):
        clipped.check(*batch([4, 4]))


def test_weights_that_a_copy_of_the_module_cannot_follow_are_refused():
    module = Net(lambda _, x: module.layer(x), WIDTH, layer=nn.Linear(WIDTH, WIDTH))
    with pytest.raises(InputError, match=r"parameter of shape \(3,.*from outside"):
        ClippedGradients(module, losses, separable=False).check(*batch([4, 4]))


def scaler():
    layer = nn.Identity()
    layer.register_buffer("mean", torch.zeros(3))
    return layer


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.BatchNorm1d(3), "mixes"),
        (lambda: nn.BatchNorm1d(3, affine=False, track_running_stats=False), "mixes"),
        (lambda: nn.InstanceNorm1d(3, track_running_stats=True), "statistics"),
        (lambda: nn.Embedding(3, 3, max_norm=1), "max_norm"),
        (lambda: nn.RNN(4, 2, 2, dropout=0.1), "generator"),
        (nn.RReLU, "generator"),
        (lambda: nn.LazyLinear(3), "no weights yet"),
        (scaler, "buffer 'mean'"),
    ],
)
def test_an_unsafe_layer_is_refused_by_name(build, cause):
    module = Net(None, 3, block=nn.Sequential(nn.Tanh(), build()))
    with pytest.raises(InputError, match=rf"layer 'block\.1' \(\w+\) .*{cause}"):
        ClippedGradients(module, losses, separable=False)


def test_a_public_buffer_never_takes_in_data_and_is_refused_if_it_tries():
    def body(net, rows):
        net.scaler.mean += rows.mean((0, 1))
        return rows - net.scaler.mean

    module = Net(body, WIDTH, scaler=scaler())
    module.scaler.public_buffers = ["mean"]
    check_module(module)
    ClippedGradients(module, losses, separable=False).sum(*batch([4, 4]), 1.0)
    assert not module.scaler.mean.any()
    with pytest.raises(InputError, match=r"'scaler\.mean' is declared public, but changes"):
        ClippedGradients(module, losses, separable=False).check(*batch([4, 4]))


def test_a_module_may_write_into_its_inputs():
    clipped = ClippedGradients(Net(lambda _, x: x.sub_(1), WIDTH), losses, separable=False)
    inputs, targets = batch([4, 4])
    assert clipped.check(inputs, targets)
    assert clipped.slots(inputs, targets) > 1


@pytest.mark.filterwarnings("ignore:dropout")
@pytest.mark.parametrize(
    ("kind", "axes"), [(1, 2), (1, 3), (2, 2), (2, 3), (2, 4), (3, 3), (3, 4), (3, 5)], ids=str
)
def test_channel_dropout_shares_its_draws_as_torch_does(kind, axes):
    shape, dropout = (6,) * axes, getattr(nn, f"Dropout{kind}d")()
    module = Net(lambda net, x: net.drop(x.view(shape)).view(1, -1), 6**axes, drop=dropout)
    clipped = ClippedGradients(module, lambda outputs, _: outputs, separable=False)

    def draws(ids, purpose, count):
        return torch.rand(1, count).numpy()

    clipped.slots = lambda *_: 1
    found = clipped.sum(torch.ones(1, 6**axes), torch.ones(1), 1e9, draws=draws)[0][:-1].view(shape)
    expected = dropout(torch.ones(shape))
    for axis in range(axes):
        assert found.diff(dim=axis).any() == expected.diff(dim=axis).any()


@pytest.mark.parametrize(("mask", "frozen"), [("mask", True), ("src_key_padding_mask", False)])
def test_a_transformer_with_a_mask_takes_many_assets_at_once(mask, frozen):
    """A frozen one keeps its dropout setting, which does nothing in evaluation mode."""

    def body(net, rows):
        masks = {"mask": torch.ones(4, 4).triu(1).bool(), "src_key_padding_mask": rows[..., 0] > 9}
        return net.layer(net.first(rows), **{mask: masks[mask]})

    def build():
        layer = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.1 * frozen, batch_first=True), 1)
        layer.requires_grad_(not frozen).train(not frozen)
        return Net(body, 4, first=nn.Linear(WIDTH, 4), layer=layer)

    assert assert_equal_to_one_by_one(build, [4] * 3, separable=False) > 1


@torch.jit.optimized_execution(True)  # and so restores it afterwards
def test_passes_that_overlap_keep_the_compiler_off_and_give_it_back():
    calls = []
    doubled = torch.compile(lambda rows: rows * 2, backend=lambda graph, _: calls.append(1) or graph.forward)
    first, second = uncompiled(), uncompiled()  # as two threads would enter and leave them
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    doubled(torch.ones(1))
    second.__exit__(None, None, None)
    assert not calls
    doubled(torch.ones(1))
    assert calls


def test_a_compiled_function_runs_uncompiled():
    """A compiler chooses its kernels by the shapes of the assets that it met before."""
    calls = []

    def backend(graph, _):
        return lambda *tensors: calls.append(1) or graph(*tensors)

    squashed = torch.compile(lambda rows: rows.tanh() * 2, backend=backend)
    squashed(torch.ones(1, 4, WIDTH))
    assert calls == [1]
    for body in (lambda _, rows: squashed(rows), lambda _, rows: squashed(rows).erf()):  # in slots and alone
        assert ClippedGradients(Net(body, WIDTH), losses, separable=False).sum(*batch([4] * 3), 1.0)[0].any()
    assert calls == [1]


@pytest.mark.parametrize("then", [torch.tanh, torch.erf], ids=["in slots", "alone"])
def test_indexing_with_repeats_gives_the_same_bits_with_several_threads(then):
    def build():
        table = nn.Parameter(torch.randn(5, WIDTH))
        return Net(lambda net, x: then(x * net.table[(x[..., 0].abs() > 1).long(), :]), WIDTH, table=table)

    assert_equal_to_one_by_one(build, [9] * 3, separable=False)
    clipped, threads = ClippedGradients(build(), losses, separable=False), torch.get_num_threads()
    inputs, targets = batch([2000 if then is torch.tanh else 40_000] * 4)
    torch.set_num_threads(4)
    try:
        totals = {clipped.sum(inputs, targets, 1e9)[0].numpy().tobytes() for _ in range(10)}
    finally:
        torch.set_num_threads(threads)
    assert len(totals) == 1
