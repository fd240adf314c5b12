"""The tree learners alone, on plain arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import HistGradientBoostingRegressor
from small_fleets import same_tensors, sum_to_the_end

from securefed.dp.noise import Noise
from securefed.errors import InputError
from securefed.learning.budget import Budget
from securefed.learning.settings import Privacy, TreeSettings
from securefed.learning.trees.bins import Quantiles
from securefed.learning.trees.boosting import LabelledRows
from securefed.learning.trees.ensemble import Ensemble
from securefed.learning.trees.learners import tree_learner
from securefed.protocol.aggregation import Aggregation
from securefed.transport.inprocess import run_alone, simulate

SMALL = TreeSettings(rounds=3, depth=3, bins=8, learning_rate=0.5, feature_share=0.8)


def make_data(count, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 5)).astype(np.float32)
    signal = np.tanh(x[:, 0]) + 0.5 * (x[:, 1] > 0) * x[:, 2].clip(-1, 1) + 0.2 * random.normal(size=count)
    return x, (0.5 + signal / 4).clip(0, 1)


def learners_of(x, y, cuts=(), settings=SMALL, privacy=None, rules=None, highest=None):
    arrays = (np.split(array, cuts) for array in (x, y, y if highest is None else highest))
    parts = [LabelledRows(*part, np.ones(len(part[0]), np.intp)) for part in zip(*arrays, strict=True)]
    budget = privacy and Budget(privacy, privacy.epsilon, len(parts), max(1, len(parts) - 1))
    return [tree_learner(rows, settings, budget, subtract=rules is None) for rows in parts]


def trained(*data, **options):
    return sum_to_the_end(learners_of(*data, **options))[0].export()


def rmse(predicted, truth):
    return np.sqrt(np.mean((predicted - truth) ** 2))


@pytest.mark.parametrize("scheme", ["mask", "ckks", "plain"])
def test_federated_trees_equal_pooled_trees(scheme):
    x, y = make_data(600)
    (pooled,) = learners_of(x, y)
    run_alone(pooled)
    order = np.argsort(y)  # the most unequal split there is
    learners = learners_of(x[order], y[order], [1, 50])
    summary = simulate(Aggregation(scheme=scheme), dict(zip("abc", learners, strict=True)), plan=b"{}")
    assert summary.rounds == 5 + SMALL.rounds * SMALL.depth
    assert pooled.export()["trees.gain"].any()
    assert all(same_tensors(learner.export(), pooled.export()) for learner in learners)


@given(st.lists(st.integers(1, 299), min_size=1, max_size=4, unique=True), st.integers(0, 99))
def test_no_split_changes_a_bit(cuts, seed):
    x, y = make_data(300, seed)
    order = np.random.default_rng(seed).permutation(len(y))
    assert same_tensors(trained(x[order], y[order], sorted(cuts)), trained(x, y))


def test_sums_stay_exact_over_many_blocks_of_rows():
    x, y = make_data(10_000)
    x[:, 0], y = 1, (y > 0.2) * 1.0  # whole blocks fall in one cell
    assert same_tensors(trained(x, y), trained(x, y, list(range(1000, 10_000, 1000))))


def test_subtracting_siblings_changes_nothing():
    x, y = make_data(600)
    assert same_tensors(trained(x, y), trained(x, y, rules=Aggregation(dropouts=1)))


def test_trees_are_as_accurate_as_scikit_learns():
    (x, y), (new_x, new_y) = make_data(3000), make_data(3000, seed=1)
    ours = Ensemble.found_in(
        trained(x, y, [1000], TreeSettings(rounds=40, depth=4, bins=32, learning_rate=0.15))
    )
    theirs = HistGradientBoostingRegressor(max_iter=40, max_depth=4, max_bins=32, learning_rate=0.15).fit(
        x, y
    )
    assert rmse(ours.predict(new_x), new_y) == pytest.approx(rmse(theirs.predict(new_x), new_y), rel=0.03)
    gain, splits = ours.importance(5)
    assert gain.argmax() == 0
    assert gain[3:].sum() < 0.02
    assert splits.sum() == np.count_nonzero(ours.gain)


@pytest.mark.parametrize("privacy", [None, Privacy(epsilon=1, assets=150, clip=0.03, trust="local")])
def test_the_saved_trees_predict_what_training_saw(privacy):
    x, y = make_data(150)  # so few that some nodes do not split
    (learner,) = learners_of(x, y, privacy=privacy)
    run_alone(learner, noise=Noise(0))
    trees = Ensemble.found_in(learner.export())
    assert privacy or np.count_nonzero(trees.gain) < SMALL.rounds * 7
    assert rmse(trees.predict(x), y) ** 2 == pytest.approx(learner.curves()["training"][-1])


def test_a_lower_bound_pulls_predictions_up_but_never_down():
    x, y = make_data(2000)
    bounded = np.arange(len(y)) % 2 == 0
    lowest, settings = np.where(bounded, y / 2, y), TreeSettings(rounds=25, depth=2, learning_rate=0.5)
    with_bounds = trained(x, lowest, settings=settings, highest=np.where(bounded, 1, y))
    assert rmse(Ensemble.found_in(with_bounds).predict(x), y) < 0.08
    assert rmse(Ensemble.found_in(trained(x, lowest, settings=settings)).predict(x), y) > 0.12
    only_bounds = trained(x, np.full(len(y), 0.9), settings=settings, highest=np.ones(len(y)))
    assert Ensemble.found_in(only_bounds).predict(x).min() > 0.89


@pytest.mark.parametrize("privacy", [None, Privacy(epsilon=3, assets=300, zero_noise=True)])
def test_a_learner_restored_after_every_sum_grows_the_same_trees(privacy):
    x, y = make_data(300)

    def restored(learners):
        fresh = learners_of(x, y, [100, 200], privacy=privacy)
        for new, old in zip(fresh, learners, strict=True):
            new.restore(old.save())
        return fresh

    resumed = sum_to_the_end(learners_of(x, y, [100, 200], privacy=privacy), restored)
    assert same_tensors(resumed[0].export(), trained(x, y, [100, 200], privacy=privacy))


def test_sums_have_the_same_shapes_whatever_the_data():
    def queries(x, y):
        (learner,), seen = learners_of(x, y), []
        while query := learner.describe():
            seen.append(query)
            learner.absorb(learner.contribute())
        return seen

    assert queries(*make_data(900)) == queries(np.zeros((1, 5), np.float32), np.zeros(1))


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_edges_are_the_pooled_quantiles_at_any_scale(scale):
    x = (scale * np.random.default_rng(0).standard_cauchy((1001, 3))).astype(np.float32)
    edges = sum_to_the_end([Quantiles(part, 8) for part in np.split(x, [7])])[0].export()["edges"]
    exact = np.quantile(x, np.arange(1, 8) / 8, axis=0, method="inverted_cdf").T
    assert edges == pytest.approx(exact, rel=2**-11, abs=0)
    assert (edges >= exact).all()


def test_trees_that_loop_are_refused():
    learnt = trained(*make_data(300))
    learnt["trees.children"][1] = 0
    with pytest.raises(InputError, match="damaged"):
        Ensemble.found_in(learnt)
