"""From raw sensor rows to the integers that leave: what can one asset, or one client, change?"""

from dataclasses import replace

import numpy as np
import pytest
from small_fleets import make_asset, make_federation, same_tensors

from securefed.dp import accounting
from securefed.dp.noise import ALLOWANCE, Noise
from securefed.experiments.run import prepare
from securefed.learning import medians
from securefed.protocol.release import plan_release
from securefed.rul.fleet import Asset
from securefed.transport.inprocess import simulate

FEDERATION = make_federation(sizes=(4, 1, 1), tests=0)
CLIENT = next(iter(FEDERATION.fleets))
CLIP = 1e-3  # so low that every asset reaches it
# The seed keys each asset's random choices alike in every neighbour.
OPTIONS = {"epsilon": 3, "assets": 20, "rounds": 3, "clip": CLIP, "noise_seed": 1}
NETWORKS = ["lifetime", "trend", "mlp", "lstm", "convgru"]


def strange_assets():
    asset = make_asset("stranger", np.random.default_rng(9))
    rows, holes = np.arange(600.0), asset.sensors.copy()
    holes[:5, 0] = holes[:, 1] = holes[20, 2] = np.nan
    return {
        "ordinary": asset,
        "huge": replace(asset, sensors=asset.sensors * np.geomspace(1, 1e300, len(asset))[:, None]),
        "constant": replace(asset, sensors=np.ones_like(asset.sensors)),
        "with NaN": replace(asset, sensors=holes),
        "without labels": replace(asset, rul=np.full(len(asset), np.nan)),
        "of one row": asset.until(1),
        "repaired many times": Asset.of_lives([asset] * 12),
        "long, in a new regime, still running": replace(
            asset,
            stamps=rows,
            age=rows * 1e6,
            sensors=np.resize(asset.sensors, (len(rows), 3)),
            regime=np.full(len(rows), 7),
            rul=rows[::-1],
            failed=False,
        ),
    }


def neighbours():
    """The first is the fleet itself. A stranger comes early in the list, to move the others' places."""
    own = FEDERATION.fleets[CLIENT].train
    added = {kind: [own[0], asset, *own[1:]] for kind, asset in strange_assets().items()}
    # Without test assets a site holds some out, as it does the first one here.
    return {"itself": own, "removed": [own[0], *own[2:]], "held out and removed": own[1:]} | added


def experiment_with(assets, options):
    fleets = FEDERATION.fleets | {CLIENT: replace(FEDERATION.fleets[CLIENT], train=assets)}
    options = dict(options)
    data = FEDERATION.plan.data.model_copy(update={"late_starts": options.pop("late_starts", None)})
    plan = FEDERATION.plan.model_copy(update={"data": data})
    return prepare(replace(FEDERATION, plan=plan, fleets=fleets), **OPTIONS | options)


@pytest.fixture
def local_releases(monkeypatch):
    """Turns noise off, and lists what a learner noises by itself.

    An observer would see one noisy value, and later steps are taken from it. So the learner gets back
    the values in `shown`, where there are any, in place of its own.
    """
    made, shown, add = [], [], Noise.add

    def recorded(noise, values, clip, noise_multiplier):
        made.append((add(noise, values, clip, noise_multiplier), clip, noise_multiplier))
        return (shown or made)[len(made) - 1][0].copy()

    monkeypatch.setattr(Noise, "integers", lambda _, length, deviation: np.zeros(length, np.int64))
    monkeypatch.setattr(Noise, "add", recorded)
    return made, shown


def upload_of(learner, query):
    release = plan_release(query, 3, 2)
    tally, forced = release.quantise(learner.contribute(), Noise())
    assert not forced
    return release.layout.decode(tally)


def largest_moves(options, local_releases, only=None):
    """Run all neighbours on the same totals. Gives how far each moves a step's releases, in clips.

    With `only`, the moves are those of the sums with that label.
    """
    learners = {kind: experiment_with(own, options).learners()[CLIENT] for kind, own in neighbours().items()}
    moves, charges, (made, shown) = dict.fromkeys(learners, 0.0), [], local_releases
    while query := learners["itself"].describe():
        charges.append(query.charge)
        shown.clear()
        for kind, learner in learners.items():
            assert learner.describe() == query, kind
            made.clear()
            upload = upload_of(learner, query)
            if kind == "itself":
                total, shown[:] = upload, made
            assert [noise for _, _, noise in made] == [query.charge.noise_multiplier] * len(shown), kind
            steps = [
                np.linalg.norm(own - seen) / clip
                for (own, clip, _), (seen, _, _) in zip(made, shown, strict=True)
            ]
            if query.clip is None:
                assert np.array_equal(upload, total), kind
            else:
                # The upload and a personal head are two parts of one release.
                steps = [np.linalg.norm([np.linalg.norm(upload - total) / query.clip, *steps])]
            assert len(steps) == query.charge.steps
            if only in (None, query.label):
                moves[kind] = np.max([moves[kind], *steps])
            learner.absorb(total.copy())

    assert 2.98 < accounting.epsilon(charges, 1e-5) <= 3
    for kind, learner in learners.items():
        assert learner.describe() is None, kind
        assert same_tensors(learner.export(), learners["itself"].export()), kind
    return moves


SETTINGS = [
    *(
        {"model": model, "strategy": strategy} | trust
        for model in NETWORKS
        for strategy in ("fedavg", "fedper")
        for trust in ({"trust": "distributed"}, {"trust": "local"}, {"trust": "local", "local_steps": 2})
    ),
    *({"model": model, "strategy": alone} for model in [*NETWORKS, "gbdt"] for alone in ("local", "central")),
    {"model": "lifetime", "late_starts": True},
    {"model": "gbdt", "trust": "distributed"},
    {"model": "gbdt", "trust": "local"},
    {"model": "gbdt", "features": "thesis"},
    {"model": "mlp", "features": "thesis"},
    {"model": "trend", "strategy": "fedper", "sampling_rate": 0.6, "rounds": 6},
    {"model": "lstm", "sampling_rate": 0.6, "local_steps": 2},
    *(
        {"model": "trend", "strategy": "fedper", "l1_penalty": 1e-4, "l2_penalty": 1e-3} | steps
        for steps in (
            {"optimiser": "sgd"},
            {"optimiser": "adam", "l2_penalty": 100.0},
            {"optimiser": "rmsprop", "local_steps": 2, "proximal": 0.1},
            {"optimiser": "sgd", "local_steps": 2, "server_rate": 0.02},
        )
    ),
]


def name_of(options):
    return " ".join(map(str, options.values()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", SETTINGS, ids=name_of)
def test_one_asset_moves_each_release_by_at_most_the_accounted_sensitivity(options, local_releases):
    moves = largest_moves(options, local_releases)
    assert all(move <= 1 + ALLOWANCE for move in moves.values()), moves
    assert min(moves["ordinary"], moves["removed"]) > 0.99


# So many assets are declared that the noise leaves room for a calibration.
CALIBRATED = [
    {"assets": 5000} | options
    for options in (
        *({"model": model} for model in [*NETWORKS, "gbdt"]),
        {"model": "lifetime", "late_starts": True},
        {"model": "trend", "target": "fraction", "assets": 200},
        {"model": "trend", "strategy": "fedper", "trust": "local", "local_steps": 2},
        {"model": "trend", "sampling_rate": 0.6, "rounds": 6},
        {"model": "trend", "strategy": "local"},
        {"model": "mlp", "features": "thesis", "strategy": "central"},
    )
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", CALIBRATED, ids=name_of)
def test_one_asset_moves_each_calibration_sum_by_at_most_the_accounted_sensitivity(options, local_releases):
    moves = largest_moves(options, local_releases, only="calibration")
    assert all(move <= 1 + ALLOWANCE for move in moves.values()), moves
    assert min(moves["ordinary"], moves["removed"]) > 0.1
    assert moves["without labels"] == 0
    if options.get("strategy") != "central":  # A pooled asset has another name, and so another lot.
        assert moves["held out and removed"] == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("label", ["spread", "coarse", "typical", "gradient"])
def test_one_asset_moves_each_sum_behind_the_levels_by_at_most_the_accounted_sensitivity(
    label, local_releases
):
    # The totals here have no noise, and so much is declared that a few assets' votes would not count.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(medians, "SIGNIFICANT", 0.0)
        moves = largest_moves({"model": "lifetime", "assets": 5000}, local_releases, only=label)
    assert all(move <= 1 + ALLOWANCE for move in moves.values()), moves
    assert min(moves["ordinary"], moves["removed"]) > 0.99


@pytest.mark.parametrize(
    ("model", "labels"),
    [("trend", ["calibration"]), ("lifetime", ["spread", "coarse", "typical", "calibration"])],
)
def test_a_whole_client_sends_at_most_the_accounted_sensitivity_beside_training(
    model, labels, local_releases
):
    fleets = [make_federation((30,)).fleets[CLIENT].train, *([asset] for asset in strange_assets().values())]
    options = {"model": model, "unit": "client", "epsilon": 1000}
    learners = [experiment_with(own, options).learners()[CLIENT] for own in fleets]
    norms = {label: [] for label in labels}
    while query := learners[0].describe():
        uploads = np.array([upload_of(learner, query) for learner in learners])
        if query.label in labels:
            norms[query.label].append(np.linalg.norm(uploads, axis=1).max() / query.clip)
        for learner in learners:
            learner.absorb(10 * uploads[0])  # Several clients must agree for votes to stand out.
    assert all(0.2 < max(own) <= 1 + ALLOWANCE for own in norms.values()), norms


@pytest.mark.parametrize(
    "options",
    [
        *({"model": model, "strategy": strategy} for model in NETWORKS for strategy in ("fedavg", "fedper")),
        {"model": "trend", "trust": "local"},
        {"model": "trend", "optimiser": "sgd", "l2_penalty": 1.0, "proximal": 0.1, "server_rate": 0.02},
        {"model": "gbdt"},
    ],
    ids=name_of,
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the mean loss of a client without labels
def test_a_whole_client_sends_at_most_the_accounted_sensitivity(options, local_releases):
    fleets = [FEDERATION.fleets[CLIENT].train[:2], *([asset] for asset in strange_assets().values())]
    learners = [experiment_with(own, options | {"unit": "client"}).learners()[CLIENT] for own in fleets]
    while query := learners[0].describe():
        assert all(learner.describe() == query for learner in learners)
        uploads = np.array([upload_of(learner, query) for learner in learners])
        assert 0.5 < np.linalg.norm(uploads, axis=1).max() / query.clip <= 1 + ALLOWANCE
        for learner in learners:
            learner.absorb(uploads[0].copy())
    assert not any(learner.describe() for learner in learners)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "trend", "strategy": "fedper", "sampling_rate": 0.6, "rounds": 6},
        {"model": "lstm", "aggregation": "plain"},
        {"model": "gbdt"},
        {"model": "trend", "assets": 5000},
    ],
    ids=name_of,
)
def test_one_asset_changes_no_message_size_and_no_charge(options):
    def observed(assets):
        experiment, sizes = experiment_with(assets, options), []
        summary = simulate(
            experiment.plan.aggregation,
            experiment.learners(),
            plan=experiment.plan.public_bytes(),
            tap=lambda name, request, reply: sizes.append((name, len(request), len(reply))),
        )
        return sizes, summary

    first, *others = map(observed, neighbours().values())
    assert all(other == first for other in others)
