import numpy as np
import pytest
import torch
from small_fleets import make_federation, same_tensors, sum_to_the_end
from torch import nn

from securefed import InputError, RunError
from securefed.dp.generator import OwnGenerator
from securefed.experiments.run import prepare
from securefed.learning.examples import Sequences
from securefed.learning.moments import Moments
from securefed.learning.network import Objective
from securefed.learning.settings import TrainingSettings
from securefed.learning.strategies import network_learner


def level_learner(name, level, assets, personal=(), **settings):
    """Learns one number from assets that all say `level`."""
    with OwnGenerator(0):
        module = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    examples = Sequences(
        [str(number) for number in range(assets)],
        [torch.ones(2, 1)] * assets,
        [torch.full((2, 1), level)] * assets,
    )
    task = Objective(
        name, module, lambda outputs, targets: (outputs - targets).square().mean((1, 2)), examples, personal
    )
    return network_learner(task, TrainingSettings(**{"batch_size": 100} | settings), None)


def test_clients_weigh_in_by_their_number_of_assets():
    def bias(*clients):
        learners = [level_learner(str(level), level, assets, rounds=1) for level, assets in clients]
        return sum_to_the_end(learners)[0].export()["1.bias"]

    up, down = bias((9.0, 1)), bias((-9.0, 3))
    assert abs(up - down) > 0.01
    assert bias((9.0, 1), (-9.0, 3)) == pytest.approx(0.25 * up + 0.75 * down, abs=1e-6)


def test_personal_layers_are_neither_sent_nor_shared():
    learners = [level_learner(str(level), level, 2, ["1"], rounds=3) for level in (5.0, -5.0)]
    for learner in learners:
        learner.absorb(np.array([4.0]))
    assert learners[0].describe().length == 2 + 1  # the first layer, and the client's share
    first, second = (learner.export() for learner in sum_to_the_end(learners))
    assert first["0.weight"] == second["0.weight"]
    assert first["1.bias"] > second["1.bias"]


def test_the_round_with_the_least_summed_validation_loss_is_kept():
    def train(rounds):
        options = {"rounds": rounds, "validation": 0.5, "learning_rate": 0.5}
        return sum_to_the_end([level_learner(name, 1.0, 4, **options) for name in "ab"])[0]

    learner = train(8)
    best = int(np.argmin(learner.curves()["validation"])) + 1
    assert 1 < best < 8
    assert same_tensors(learner.export(), train(best).export())


def test_a_diverged_update_is_an_error_at_the_client():
    with pytest.raises(RunError, match="diverged"):
        sum_to_the_end([level_learner("a", float("nan"), 2)])


def test_an_unknown_personal_layer_is_named():
    with pytest.raises(InputError, match="'head'"):
        level_learner("a", 1.0, 2, ["head"])


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "fedper"},
        {"model": "lstm", "hidden": 4},
        {"epsilon": 3, "zero_noise": True, "noise_seed": 1, "strategy": "fedper"},
        {"epsilon": 3, "zero_noise": True, "noise_seed": 1, "local_steps": 2},
        {"epsilon": 3, "zero_noise": True, "unit": "client"},
    ],
)
def test_a_learner_rebuilt_from_its_state_after_every_round_ends_with_the_same_model(options):
    experiment = prepare(make_federation(), rounds=3, **options)

    def rebuilt(learners):
        fresh = list(experiment.learners().values())
        for new, old in zip(fresh, learners, strict=True):
            new.restore(old.save())
        return fresh

    steady = sum_to_the_end(list(experiment.learners().values()))
    restarted = sum_to_the_end(list(experiment.learners().values()), rebuilt)
    assert same_tensors(steady[1].export(), restarted[1].export())


def test_moments_equal_those_of_the_pooled_rows_despite_a_large_offset():
    random = np.random.default_rng(0)
    values, groups = 1e9 + random.normal(size=(90, 2)), random.integers(0, 2, 90)
    values[3, 1] = np.nan
    found = sum_to_the_end([Moments(values[:30], groups[:30], 3), Moments(values[30:], groups[30:], 3)])[
        0
    ].export()
    for group in (0, 1):
        np.testing.assert_allclose(found["mean"][group], np.nanmean(values[groups == group], 0), rtol=1e-14)
        np.testing.assert_allclose(
            found["deviation"][group], np.nanstd(values[groups == group], 0), rtol=1e-5
        )
    assert not found["deviation"][2].any()
