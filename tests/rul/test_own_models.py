"""A user's own module as the model of a run."""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from own_networks import Cnn, Gru, Rowwise, Tied, Transformer
from small_fleets import as_frame, make_federation, same_tensors, sum_to_the_end
from torch import nn

import securefed
from securefed import InputError
from securefed.cli.main import execute
from securefed.experiments.run import prepare
from securefed.rul.models import model_of
from securefed.rul.models.windows import Windows, windows_of

pytestmark = pytest.mark.filterwarnings("ignore:.*too few for epsilon")
FLEETS = make_federation(sizes=(5, 6, 4), tests=2)
ASSET = FLEETS.fleets["plant-0"].test[0]
NORMED = partial(Cnn, norm=nn.BatchNorm1d)


def test_a_window_ends_at_its_row_and_never_holds_another_assets_rows():
    rows = [torch.arange(1.0, 5)[:, None], torch.arange(11.0, 15)[:, None]]
    expected = [[11, 11, 11], [11, 11, 12], [11, 12, 13], [12, 13, 14]]
    assert windows_of(rows[1], 3)[..., 0].tolist() == expected
    examples = Windows(["a", "b"], rows, rows, 4, 3)
    (batch,) = examples.batches(np.array([1, 0]), lambda ids, count: np.zeros((len(ids), count)))
    assert batch.inputs[0, ..., 0].tolist() == expected
    assert torch.equal(batch.inputs[:, :, -1], batch.targets)
    assert examples._windows.untyped_storage().nbytes() == 4 * (8 + 2 * 2)


@pytest.mark.parametrize("options", [{}, {"epsilon": 1000, "rounds": 15}], ids=["exact", "private"])
def test_a_cnn_learns_with_the_defaults(options):
    result = securefed.run(FLEETS, model=Cnn, window=8, **options)
    rows = result.predictions
    truth = rows["truth"].clip(upper=30)
    assert (rows["rul"] - truth).abs().mean() < 0.75 * (truth - truth.mean()).abs().mean()


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (NORMED, {"window": 8, "aggregation": "ckks", "features": "fleet", "validation": 0.25}),
        (Transformer, {"window": 8, "epsilon": 3, "features": "thesis"}),
        (Tied, {"strategy": "fedadam", "epsilon": 3, "unit": "client"}),
        (Gru, {"strategy": "local", "target": "fraction"}),
        (Cnn, {"window": 8, "strategy": "fedprox", "epsilon": 3, "local_steps": 2, "sampling_rate": 0.5}),
    ],
)
def test_a_stored_model_predicts_as_it_did_and_only_from_the_past(factory, options, tmp_path):
    state = torch.get_rng_state()
    result = securefed.run(FLEETS, model=factory, rounds=2, out=tmp_path, **options)
    loaded = securefed.load(tmp_path, "plant-0", model=factory)
    outputs = loaded.table([ASSET])["output"]
    assert outputs.tolist() == result.predictions["output"][: len(ASSET)].tolist()
    assert loaded.table([ASSET.until(20)])["output"].tolist() == pytest.approx(outputs[:20], abs=1e-5)
    assert type(loaded.module()) is getattr(factory, "func", factory)
    assert torch.equal(torch.get_rng_state(), state)


def test_clients_end_with_the_same_batch_statistics():
    first, second, _ = securefed.run(FLEETS, model=NORMED, window=8, rounds=2).predictors.values()
    assert first.learnt["network.body.1.running_mean"].any()
    assert same_tensors(first.learnt, second.learnt)


@pytest.mark.parametrize(("factory", "window", "layer"), [(Cnn, 8, "out"), (Gru, None, "head")])
def test_fedper_keeps_the_head_or_the_layer_that_is_called_last(factory, window, layer):
    result = securefed.run(FLEETS, model=factory, window=window, strategy="fedper", rounds=3)
    first, second, _ = (own.learnt for own in result.predictors.values())
    differing = {name for name in first if not np.array_equal(first[name], second[name])}
    assert differing == {f"network.{layer}.weight", f"network.{layer}.bias"}


class NormedRows(Rowwise):
    def __init__(self, features):
        super().__init__(features)
        self.norm = nn.BatchNorm1d(features)

    def forward(self, rows):
        return super().forward(self.norm(rows.mT).mT)


def with_a_zero_head(features):
    module = Rowwise(features, before=lambda rows: rows.flip(1))
    nn.init.zeros_(module.layer.weight)
    return module


def seeded_by_numpy(features):
    module = Rowwise(features)
    module.layer.bias.data.fill_(np.random.default_rng().random())
    return module


FUTURE = "looks into the future.*set window"


@pytest.mark.parametrize(
    ("factory", "window", "words"),
    [
        (partial(Gru, bidirectional=True), None, FUTURE),
        (partial(Rowwise, before=lambda rows: rows / rows.shape[1]), None, FUTURE),
        (partial(Rowwise, before=lambda rows: rows - rows.mean(1, keepdim=True)), None, FUTURE),
        (with_a_zero_head, None, FUTURE),
        (NormedRows, None, "in training mode.*set window"),
        (partial(Gru, batch_first=False), None, "one asset of a batch.*batch_first"),
        (partial(Transformer, batch_first=False), 8, "one window of a batch.*batch_first"),
        (Cnn, None, r"to \[3, 32\], not \[3\].*set window"),
        (Rowwise, 8, "leave out window"),
        (partial(Rowwise, after=lambda outputs: outputs), None, r"squeeze\(-1\)"),
        (partial(Rowwise, after=lambda outputs: outputs[:, -1].squeeze()), 8, r"squeeze\(-1\)"),
        (partial(Rowwise, after=lambda outputs: (outputs, 1)), None, "not a tuple"),
        (partial(Rowwise, after=lambda outputs: outputs[..., 0].sigmoid().mul_(2)), None, "inplace"),
        (lambda: None, None, "given the number of features, fails: TypeError"),
        (lambda features: None, None, "must return a torch.nn.Module"),
        (seeded_by_numpy, None, "another layer.bias at each call"),
        (nn.Linear(1, 1), None, "already built"),
        ("nets.py:cnn", None, "package.module:factory"),
        ("own_networks:Absent", None, "own_networks.py has no 'Absent'"),
        ("trend", 8, "window has no effect on trend"),
    ],
)
def test_a_fault_is_named_before_any_sum(factory, window, words, tmp_path):
    with pytest.raises(InputError, match=words):
        securefed.run(FLEETS, model=factory, window=window, features="fleet", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("unit", ["asset", "client"])
def test_statistics_without_noise_are_refused_under_epsilon(unit):
    with pytest.raises(InputError, match="GroupNorm"):
        prepare(FLEETS, model=NORMED, window=8, epsilon=3, unit=unit)


def test_a_causal_transformer_is_accepted():
    assert prepare(FLEETS, model=partial(Transformer, causal=True)).plan.training.architecture


@pytest.mark.parametrize("unit", ["asset", "client"])
def test_a_module_that_fails_on_a_private_clients_features_does_not_stop_it_after_joining(unit):
    failures = []

    def picky(windows):
        steps = windows * 2**15 / 3**0.5  # Made-up features lie on this grid.
        if (steps - steps.round()).abs().max() > 0.1 and not (windows == 1).all():
            failures.append(1)
            raise ValueError("a real reading")
        return windows[:, -1]

    options = {"epsilon": 3, "unit": unit, "features": "thesis", "rounds": 1, "window": 2}
    learners = prepare(FLEETS, model=partial(Rowwise, before=picky), **options).learners()
    assert not failures
    assert [own.progress() for own in sum_to_the_end(list(learners.values()))] == [1, 1, 1]
    assert failures


def changed(change):
    def factory(features):
        module = Cnn(features)
        with torch.no_grad():
            change(module)
        return module

    return factory


@pytest.fixture(scope="module")
def plan():
    return prepare(FLEETS, model=Cnn, window=8).plan


@pytest.mark.parametrize(
    ("factory", "words"),
    [
        (partial(Cnn, width=9), "other layers or shapes"),
        (partial(Cnn, activation=nn.Tanh), "another forward computation"),
        (partial(Cnn, activation=nn.LeakyReLU), "another forward computation"),
    ],
)
def test_the_pin_catches_another_module(plan, factory, words):
    with pytest.raises(InputError, match=words):
        model_of(plan, factory)


@pytest.mark.parametrize(
    "factory",
    [
        changed(lambda module: module.out.bias.add_(0.01)),
        changed(lambda module: module.out.requires_grad_(False)),
        partial(Cnn, dropout=0.2),
    ],
)
def test_another_start_keeps_a_module_from_training_but_not_from_predicting(plan, factory):
    assert model_of(plan, factory).weights(plan) == 209
    with pytest.raises(InputError, match="other starting weights"):
        prepare(replace(FLEETS, plan=plan), model=factory)


def test_the_pin_survives_other_rounding_and_another_seed(plan):
    class Relu(nn.Module):
        def forward(self, values):
            return (values.double().relu() * (1 + 3e-7)).float()

    def rounded(features):
        module = Cnn(features, activation=Relu)
        for weight in module.parameters():
            weight.data *= 1 + 3e-7
        return module

    again = prepare(replace(FLEETS, plan=plan), model=rounded, seed=5).plan
    assert again == plan.with_options(seed=5)


def test_only_the_local_option_imports_a_module(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    trace = tmp_path / "trace"
    (tmp_path / "traced_nets.py").write_text("open('trace', 'w').close()\nfrom own_networks import Tied\n")
    as_frame([ASSET]).to_csv("today.csv", index=False)
    securefed.run(FLEETS, model="traced_nets:Tied", rounds=1, out="run")
    trace.unlink()
    del sys.modules["traced_nets"]

    stored = replace(FLEETS, plan=securefed.Plan.read(tmp_path / "run" / "plan.toml"))
    for call in (securefed.run, partial(securefed.sweep, epsilon=1)):
        with pytest.raises(InputError, match="never causes an import"):
            call(stored)
    assert execute(["predict", "run", "today.csv"]) == 2
    assert "--model" in capsys.readouterr().err
    assert execute(["audit", "run", "--no-simulate"]) == 0
    assert not trace.exists()

    assert execute(["predict", "run", "today.csv", "--model", "traced_nets:Tied"]) == 0
    assert f"t0,{len(ASSET)}," in capsys.readouterr().out
    assert trace.exists()
    del sys.modules["traced_nets"]
