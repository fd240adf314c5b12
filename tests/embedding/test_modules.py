"""Modules and losses as people write them: each trains rightly, or is refused with a remedy that works."""

import pytest
import torch
from embedded import IDENTITIES, MEMBERS, PRIVATE, client, error_of, items, train
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import securefed
from securefed import Agreement, InputError

with_and_without_privacy = pytest.mark.parametrize("privacy", [{}, PRIVATE], ids=["not private", "private"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network(first=None):
    return nn.Sequential(first or nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))


class Blocks(nn.Module):
    def __init__(self, order=("body", "middle", "other", "head"), frozen="other"):
        super().__init__()
        sizes = {"body": (4, 8), "middle": (8, 8), "other": (8, 8), "head": (8, 1)}
        for name in order:
            self.add_module(name, nn.Linear(*sizes[name]).requires_grad_(name != frozen))

    def forward(self, rows):
        return self.head(self.other(self.middle(self.body(rows).tanh())))


@with_and_without_privacy
def test_layers_declared_in_another_order_end_with_the_same_weights(privacy):
    modules = [Blocks(), Blocks(), Blocks(order=("head", "other", "middle", "body"))]
    first, _, last = train(modules, rounds=30, **privacy)
    torch.testing.assert_close(dict(last.state_dict()), dict(first.state_dict()), rtol=0, atol=0)
    assert error_of(last) < 0.1


def test_another_frozen_block_is_refused():
    with pytest.raises(InputError, match=r"middle\.weight is frozen in this module"):
        client(Agreement.draft(Blocks(), MEMBERS), Blocks(frozen="middle"))


def test_other_ties_are_refused():
    tied = Blocks(frozen=None)
    tied.other.weight = tied.middle.weight
    with pytest.raises(InputError, match="ties weights"):
        client(Agreement.draft(Blocks(frozen=None), MEMBERS), tied)
    with pytest.raises(InputError, match=r"other\.weight is trainable in this module"):
        client(Agreement.draft(tied, MEMBERS), Blocks(frozen=None))


def normalised(freeze):
    module = nn.Sequential(nn.BatchNorm1d(10), nn.Linear(4, 1))
    module[0].running_mean.fill_(7.0)
    freeze(module)
    return module


FREEZES = {
    "the layer": lambda module: module[0].requires_grad_(False).eval(),
    "only its statistics": lambda module: module[0].eval(),
    "in a module that was predicting": lambda module: module.eval()[0].requires_grad_(False),
}


@pytest.mark.parametrize("options", [{"validation": 0.3}, PRIVATE], ids=["not private", "private"])
@pytest.mark.parametrize("freeze", FREEZES)
def test_a_frozen_batch_norm_stays_frozen(freeze, options):
    module = normalised(FREEZES[freeze])
    model, *_ = train(module, rounds=3, **options)
    assert model[0].running_mean.tolist() == [7.0] * 10
    assert not torch.equal(model[1].weight, module[1].weight)


def test_a_batch_norm_in_a_module_that_was_only_predicting_trains():
    model, *_ = train(normalised(nn.Module.eval), rounds=3)
    assert model[0].running_mean.max() < 6


def test_a_batch_norm_that_is_frozen_at_one_member_only_is_refused():
    frozen, live = normalised(FREEZES["only its statistics"]), normalised(lambda _: None)
    with pytest.raises(InputError, match="layer '0' is frozen in the agreement's module only"):
        client(Agreement.draft(frozen, MEMBERS), live)


def test_batch_norm_on_ragged_assets_is_refused_until_it_is_frozen():
    module = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Conv1d(4, 1, 1))
    data = [(x.T, y.T) for rows in (5, 6, 7) for x, y in items(2, rows)]
    with pytest.raises(InputError, match=r"layer '1' normalises over a batch.*differ in shape"):
        train(module, data=data, rounds=1)
    module[1].requires_grad_(False).eval()
    train(module, data=data, rounds=1)


def test_a_batch_that_only_training_would_meet_is_tried_before_joining():
    """Batch normalisation fails on a batch of one, which an odd number of items leaves over."""
    module = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
    data = [(inputs[0], targets[0]) for inputs, targets in items(3)]
    with pytest.raises(InputError, match="more than 1 value per channel"):
        client(Agreement.draft(module, MEMBERS, batch_size=2), module, data=data)


class LearntScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, outputs, targets):
        return (outputs - targets).square() / self.log_scale.exp() + self.log_scale


@with_and_without_privacy
def test_a_penalty_on_the_original_and_a_loss_with_parameters_are_refused(privacy):
    module = network()

    def penalised(outputs, targets):
        return (outputs - targets).square().mean() + sum(w.square().sum() for w in module.parameters())

    scale = torch.ones((), requires_grad=True)
    for loss in (penalised, LearntScale(), lambda outputs, targets: scale * (outputs - targets).square()):
        with pytest.raises(InputError, match=r"from outside.*forward\(\)"):
            train(module, loss, rounds=1, **privacy)


class PenalisesItsSlope(nn.Linear):
    def forward(self, rows):
        outputs = super().forward(rows.requires_grad_())
        [slope] = torch.autograd.grad(outputs.sum(), rows, create_graph=True)
        return outputs + 0.01 * slope.square().sum(-1, keepdim=True)


@with_and_without_privacy
def test_a_module_may_differentiate_by_its_inputs(privacy):
    module = PenalisesItsSlope(4, 1)
    model, *_ = train(module, rounds=20, learning_rate=0.1, **privacy)
    assert error_of(model) < 0.15


class Penalised(nn.Sequential):
    def forward(self, rows):
        return super().forward(rows), sum(weight.square().sum() for weight in self.parameters())


@with_and_without_privacy
def test_a_penalty_that_the_module_returns_shrinks_the_weights(privacy):
    def size(strength):
        def loss(outputs, targets):
            return (outputs[0] - targets).square().mean() + strength * outputs[1]

        torch.manual_seed(0)
        model, *_ = train(Penalised(*network()), loss, rounds=30, learning_rate=0.02, **privacy)
        return model(torch.zeros(4))[1].item()

    assert size(100) < 0.1 * size(0)


@with_and_without_privacy
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_module_learns_and_comes_back_as_it_was(dtype, privacy):
    model, *_ = train(network().to(dtype), rounds=30, **privacy)
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    assert error_of(model) < 0.06


@with_and_without_privacy
def test_spectral_normalisation_holds_in_the_trained_model(privacy):
    module = network(parametrizations.spectral_norm(nn.Linear(4, 16)))
    model, *_ = train(module, data=items(4), rounds=20, learning_rate=0.1, **privacy)
    assert torch.linalg.matrix_norm(model[0].weight, 2).item() == pytest.approx(1, abs=0.01)


def test_the_older_spectral_normalisation_is_pointed_to_the_newer_under_privacy():
    with pytest.raises(InputError, match=r"parametrizations\.spectral_norm"):
        train(network(nn.utils.spectral_norm(nn.Linear(4, 16))), rounds=1, **PRIVATE)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@with_and_without_privacy
@pytest.mark.parametrize(
    "normalise", [nn.utils.weight_norm, parametrizations.weight_norm], ids=["old", "new"]
)
def test_weight_normalisation_learns(normalise, privacy):
    model, *_ = train(normalise(nn.Linear(4, 1)), rounds=25, learning_rate=0.1, **privacy)
    assert error_of(model) < 0.15


class WritesIntoItsActivation(nn.Linear):
    def forward(self, rows):
        return super().forward(rows).sigmoid().mul_(2)


class CheckpointsDropout(nn.Linear):
    def forward(self, rows):
        return checkpoint(lambda x: nn.Dropout()(x).square(), super().forward(rows), use_reentrant=False)


class RootOfZero(nn.Linear):
    def forward(self, rows):
        return (0 * super().forward(rows)).sqrt()


@with_and_without_privacy
@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (WritesIntoItsActivation, "inplace operation"),
        (CheckpointsDropout, "backward pass"),
        (RootOfZero, "finite"),
    ],
)
def test_a_backward_pass_that_cannot_work_is_found_before_joining(kind, cause, privacy):
    with pytest.raises(InputError, match=cause):
        client(Agreement.draft(kind(4, 1), MEMBERS, **privacy), kind(4, 1))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(items())

    def __len__(self):
        return 12


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"module": network}, "instance of torch.nn.Module"),
        ({"module": network().state_dict()}, "instance of torch.nn.Module"),
        ({"loss": nn.MSELoss}, "function of outputs and targets"),
        ({"loss": "mse"}, "function of outputs and targets"),
        ({"data": Stream()}, "not a Stream"),
        ({"data": {"first": items()[0]}}, "item 0 .* cannot be read: KeyError"),
        ({"data": []}, "no assets"),
        ({"agreement": b"bytes"}, "securefed.Agreement"),
        ({"identity": MEMBERS["a"]}, "securefed.Identity"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(given, cause):
    arguments = {
        "agreement": Agreement.draft(network(), MEMBERS),
        "identity": IDENTITIES["a"],
        "module": network(),
        "loss": nn.MSELoss(),
        "data": items(),
    }
    with pytest.raises(InputError, match=cause):
        securefed.Client(**arguments | given, allow=["no-dp"])


def test_data_that_requires_gradients_trains_and_gets_none():
    data = [(inputs.requires_grad_(), targets) for inputs, targets in items()]
    model, *_ = train(network(), data=data, rounds=30)
    assert error_of(model) < 0.06
    assert all(inputs.grad is None for inputs, _ in data)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@with_and_without_privacy
def test_a_scripted_module_learns(privacy):
    model, *_ = train(torch.jit._script.script(network()), rounds=30, **privacy)
    assert error_of(model) < 0.06


@with_and_without_privacy
def test_a_hook_on_a_weight_changes_its_gradient(privacy):
    """The hook does nothing to gradients of an ordinary size, so no trial on made-up assets can find it."""
    module = network()
    module[0].weight.register_hook(lambda gradient: gradient * (gradient.abs().max() < 1e3))
    data = [(inputs, 1e7 + targets) for inputs, targets in items()]
    learner = client(Agreement.draft(module, MEMBERS, weight_decay=0, **privacy), module, data=data)._learner
    if not privacy:
        learner.absorb(learner.contribute())
    assert learner.contribute().nonzero()[0].min() == module[0].weight.numel()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_dropout_leaves_the_hosts_generator_alone():
    module = torch.jit._script.script(nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.Linear(16, 1)))
    before = torch.get_rng_state()
    model, *_ = train(module, rounds=30)
    assert torch.equal(torch.get_rng_state(), before)
    assert error_of(model) < 0.06


def test_a_module_may_annotate_with_names_that_only_a_type_checker_imports():
    class Annotated(nn.Sequential):
        def forward(self, rows: Tensor) -> Tensor:  # noqa: F821
            return super().forward(rows)

    model, *_ = train(Annotated(*network()), rounds=30)
    assert error_of(model) < 0.06
