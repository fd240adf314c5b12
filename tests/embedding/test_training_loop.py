"""Strategies, penalties, `on_round` and buffers, through the embedded client."""

import copy
import math

import pytest
import torch
from embedded import MEMBERS, PRIVATE, client, drive, error_of, items
from torch import nn

from securefed import Agreement, Coordinator, InputError, RunError
from securefed.dp.generator import OwnGenerator
from securefed.learning.budget import Budget

with OwnGenerator(0):
    PLAIN = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    NORMED = nn.Sequential(nn.BatchNorm1d(10), nn.Linear(4, 8), nn.BatchNorm1d(10), nn.Linear(8, 1))
FLEETS = {name: items(count, seed=count) for name, count in zip(MEMBERS, (4, 8, 12), strict=True)}


def run(module, fleets=FLEETS, own=None, **options):
    """`own` has further arguments for the client a."""
    agreement = Agreement.draft(module, MEMBERS, **{"rounds": 3} | options)
    clients = {
        name: client(agreement, module, name, data=fleets[name], **(own or {}) if name == "a" else {})
        for name in MEMBERS
    }
    return list(drive(Coordinator(agreement), clients).values())


def same(first, second):
    first, second = first.state_dict(), second.state_dict()
    return all(torch.equal(first[name], second[name]) for name in first)


def stacked(data):
    return map(torch.stack, zip(*data, strict=True))


@pytest.mark.parametrize(
    ("options", "setting"),
    [({"strategy": "fedprox"}, "proximal"), ({"strategy": "fedadam"}, "server_rate")],
)
def test_a_strategy_learns_by_its_defaults_beside_personal_layers(options, setting):
    assert getattr(Agreement.draft(PLAIN, MEMBERS, **options).configuration.training, setting) > 0
    first, second, _ = (own.model() for own in run(PLAIN, personal=["2"], rounds=25, **options))
    assert error_of(first) < error_of(PLAIN) / 2
    assert same(first[0], second[0]) and not same(first[2], second[2])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (PRIVATE | {"strategy": "fedprox"}, "no local steps to pull back"),
        (PRIVATE | {"strategy": "fedadam"}, "no local updates to combine"),
        ({"strategy": "fedprox", "proximal": 0}, "is fedavg"),
        ({"strategy": "fedper"}, "needs personal"),
        ({"strategy": "central"}, "must be one of"),
        ({"optimizer": "sgd"}, "did you mean 'optimiser'"),
        ({"epsilon": 3, "unit": "client", "buffers": "averaged"}, "without noise"),
    ],
)
def test_settings_without_meaning_are_refused(options, reason):
    with pytest.raises(InputError, match=reason):
        Agreement.draft(NORMED, MEMBERS, **options)


def test_a_penalty_function_trains_as_the_setting_does():
    agreement = Agreement.draft(PLAIN, MEMBERS, rounds=3)

    def penalty(module):
        return 0.1 * sum(weight.square().sum() for weight in module.parameters())

    clients = {name: client(agreement, PLAIN, name, data=FLEETS[name], penalty=penalty) for name in MEMBERS}
    found, expected = (
        drive(Coordinator(agreement), clients)["a"].model(),
        run(PLAIN, l2_penalty=0.1)[0].model(),
    )
    torch.testing.assert_close(found.state_dict(), expected.state_dict())
    assert not torch.allclose(found[0].weight, run(PLAIN)[0].model()[0].weight, atol=1e-3)


@pytest.mark.parametrize(
    ("penalty", "reason"),
    [
        (lambda module: PLAIN[0].weight.sum(), "another module's weights"),
        (lambda module: module[0].weight.sum().item(), "one number"),
        (lambda module: (module[0].weight * torch.rand(4)).sum(), "random"),
        (lambda module: (module[0].weight * 0).sqrt().sum(), "not finite"),
        (0.01, "not callable"),
    ],
)
def test_an_unusable_penalty_is_refused_before_joining(penalty, reason):
    with pytest.raises(InputError, match=reason):
        client(Agreement.draft(PLAIN, MEMBERS, **PRIVATE), PLAIN, penalty=penalty)


def rmse(outputs, targets):
    return (outputs - targets).square().mean().sqrt()


def test_on_round_gets_the_model_of_its_round_and_its_scores():
    held_out, seen = items(3, rows=10, seed=5), []
    own = {"validation_data": held_out, "metrics": {"rmse": rmse}}
    own["on_round"] = lambda progress: seen.append((progress, progress.model()))
    assert run(NORMED, own=own, personal=["3"])[0].on_round_error is None
    assert [(progress.round, progress.rounds) for progress, _ in seen] == [(1, 3), (2, 3), (3, 3)]
    inputs, targets = stacked(held_out)
    for progress, model in seen:
        assert same(model, run(NORMED, personal=["3"], rounds=progress.round)[0].model())
        assert progress.metrics == {"rmse": pytest.approx(rmse(model(inputs), targets).item())}
        assert progress.validation_loss == pytest.approx(progress.metrics["rmse"] ** 2)
    with pytest.raises(RunError, match="inside on_round"):
        seen[0][0].model()


def test_a_metric_sees_all_rows_of_items_that_differ_in_length():
    held_out, seen = [*items(2, rows=3), *items(1, rows=20, seed=1)], []
    own = {"validation_data": held_out, "metrics": {"rmse": rmse}, "on_round": seen.append}
    model = run(PLAIN, own=own)[0].model()
    inputs, targets = map(torch.cat, zip(*held_out, strict=True))
    assert seen[-1].metrics["rmse"] == pytest.approx(rmse(model(inputs), targets).item())
    each = [rmse(model(inputs), targets).item() ** 2 for inputs, targets in held_out]
    assert seen[-1].validation_loss == pytest.approx(sum(each) / 3)


def test_without_validation_data_the_held_out_share_is_scored():
    fleets, seen = dict.fromkeys(MEMBERS, items(1) * 4), []
    own = {"on_round": lambda progress: seen.append((progress.validation_loss, progress.model()))}
    run(PLAIN, fleets, own, validation=0.5)
    inputs, targets = fleets["a"][0]
    assert [loss for loss, _ in seen] == pytest.approx(
        [rmse(m(inputs), targets).item() ** 2 for _, m in seen]
    )
    run(PLAIN, fleets, own)
    assert len(seen) == 6 and math.isnan(seen[-1][0])


class Remembering(nn.Module):
    """A loss that carries what it has seen into its later values."""

    def __init__(self):
        super().__init__()
        self.level = 0.0

    def forward(self, outputs, targets):
        self.level = self.level / 2 + targets.mean()
        return (outputs - targets - self.level).square().mean()


@pytest.mark.parametrize("options", [PRIVATE, {"epsilon": 1000, "unit": "client"}, {}])
def test_validation_data_changes_nothing_that_is_sent(options, monkeypatch):
    # With the secret draws fixed, each vector must be the same to the last bit.
    monkeypatch.setattr(Budget, "_experiment_key", lambda _, client, purpose: purpose.encode())
    module = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1)), nn.Dropout(0.2))
    agreement = Agreement.draft(module, MEMBERS, rounds=3, **options)

    def sent(**own):
        clients = {name: client(agreement, module, name, Remembering(), **own) for name in MEMBERS}
        learner, vectors = clients["a"]._learner, []
        contribute = learner.contribute
        learner.contribute = lambda: vectors.append(contribute()) or vectors[-1]
        drive(Coordinator(agreement), clients)
        return [vector.tobytes() for vector in vectors], clients["a"].charges

    seen, held_out = [], [(inputs * 100, targets + 50) for inputs, targets in items(5, seed=3)]
    assert sent(validation_data=held_out, metrics={"rmse": rmse}, on_round=seen.append) == sent()
    assert len(seen) == 9 and all(progress.validation_loss > 100 for progress in seen)


@pytest.mark.parametrize(
    ("own", "reason"),
    [
        ({"validation_data": items(), "on_round": None}, "without on_round"),
        ({"metrics": {"rmse": rmse}}, "give validation_data"),
        ({"validation_data": []}, "no items"),
        ({"validation_data": [(torch.ones(3), torch.ones(1))]}, "fails on validation data"),
        ({"validation_data": items(), "metrics": [rmse]}, "map each name"),
    ],
)
def test_unusable_validation_is_refused_before_joining(own, reason):
    with pytest.raises(InputError, match=reason):
        client(Agreement.draft(PLAIN, MEMBERS), PLAIN, **{"on_round": print} | own)


@pytest.mark.parametrize(("scale", "scheme"), [(1e-6, "mask"), (1e15, "mask"), (1e6, "ckks")])
def test_running_statistics_are_averaged_by_the_number_of_assets(scale, scheme):
    module = copy.deepcopy(NORMED)
    module[0].momentum = 1.0
    fleets = {name: [(x * scale, y) for x, y in own] for name, own in FLEETS.items()}
    first, *others = (own.model() for own in run(module, fleets, rounds=1, aggregation=scheme))
    assert all(same(first, other) for other in others)
    expected = sum(len(own) / 24 * next(stacked(own)).double().var((0, 2)) for own in fleets.values())
    torch.testing.assert_close(first[0].running_var.double(), expected, rtol=1e-5, atol=0)


def test_counters_stay_integers_and_personal_layers_keep_their_statistics():
    first, _, last = (own.model() for own in run(NORMED, personal=["2"], batch_size=4, rounds=2))
    assert same(first[0], last[0])
    # The clients take 1, 2 and 3 steps a round, which is 2.33 on average.
    assert first[0].num_batches_tracked == 4
    assert (first[2].num_batches_tracked, last[2].num_batches_tracked) == (2, 6)


@pytest.mark.parametrize("options", [{"buffers": "own"}, {"epsilon": 1000, "unit": "client"}])
def test_buffers_stay_at_each_client_if_the_agreement_does_not_average_them(options):
    assert b"buffers" not in Agreement.draft(NORMED, MEMBERS, **options).to_bytes()
    clients = run(NORMED, rounds=1, **options)
    for own, fleet in zip(clients, FLEETS.values(), strict=True):
        torch.testing.assert_close(own.model()[0].running_mean, 0.1 * next(stacked(fleet)).mean((0, 2)))


def models_by_round(**options):
    seen = []
    own = run(NORMED, own={"on_round": lambda progress: seen.append(progress.model())}, **options)[0]
    return own, seen


def test_the_best_round_is_kept_with_its_own_statistics():
    # A client's items are alike, since which of them it holds out follows from its random identity.
    fleets = {name: fleet[:1] * len(fleet) for name, fleet in FLEETS.items()}
    own, seen = models_by_round(fleets=fleets, rounds=4, validation=0.5, learning_rate=1.0, personal=["2"])
    best = int(own._learner.losses[1].argmin())
    assert best < 3 and same(own.model(), seen[best])


def test_the_average_of_the_last_rounds_covers_the_statistics():
    _, seen = models_by_round(rounds=4)
    averaged = run(NORMED, rounds=4, average=0.5)[0].model()
    torch.testing.assert_close(averaged[2].running_var, (seen[2][2].running_var + seen[3][2].running_var) / 2)
    assert averaged[2].num_batches_tracked == 4


class Tabled(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("table", torch.full((5000,), -math.inf))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("late", torch.tensor(0.0))

    def forward(self, rows):
        self.calls = self.calls + 1
        if self.calls > 1:
            self.late = rows.mean()
        return super().forward(rows)


def test_a_buffer_travels_once_it_changes_and_a_constant_never_does():
    agreement = Agreement.draft(Tabled(), MEMBERS, rounds=3)
    own = client(agreement, Tabled())._learner
    own.absorb(own.contribute())
    assert own.describe().length < 20
    first, second, _ = (own.model() for own in run(Tabled()))
    assert same(first, second) and first.table.isinf().all()
    torch.testing.assert_close(
        first.late, next(stacked([item for own in FLEETS.values() for item in own])).mean()
    )


@pytest.mark.parametrize("options", [{"average": 0.75}, {"validation": 0.5, "strategy": "fedadam"}])
def test_averaged_buffers_survive_restarts(options, tmp_path):
    options = options | {"rounds": 4, "personal": ["2"]}
    agreement = Agreement.draft(NORMED, MEMBERS, **options)
    coordinator = Coordinator(agreement)
    clients = {name: client(agreement, NORMED, name, data=FLEETS[name]) for name in "bc"}
    while not coordinator.done:
        with client(agreement, NORMED, data=FLEETS["a"], folder=tmp_path / "a") as clients["a"]:
            drive(coordinator, clients, until=coordinator.round + 1)
    assert same(clients["a"].model(), run(NORMED, **options)[0].model())
