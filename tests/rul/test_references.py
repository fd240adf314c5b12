"""Typical readings and spreads: from exact sums, from the privacy budget, or from the plan."""

from dataclasses import replace

import numpy as np
import pytest
from small_fleets import SENSORS, make_federation, same_tensors, sum_to_the_end

from securefed.errors import InputError
from securefed.rul.features.references import find_references, references_at, references_share
from securefed.rul.plan import Plan
from securefed.rul.resolve import resolve

FEDERATION = make_federation((60, 90, 50), tests=0)
FLEETS = [own.train for own in FEDERATION.fleets.values()]
GIVEN = {"heat": [[500, 3], [540, 3]], "wear": [40, 20], "hum": [20, 20]}


def plan_with(options=None, **data):
    tables = FEDERATION.plan.model_dump(exclude_unset=True)
    return Plan.parse(tables | {"data": tables["data"] | data}).with_options(**options or {})


def changed(change):
    return [[replace(asset, **change(asset)) for asset in fleet] for fleet in FLEETS]


def exact(fleets, plan=FEDERATION.plan):
    def restarted(learners):
        fresh = [find_references(plan, fleet, None) for fleet in fleets]
        for own, learner in zip(fresh, learners, strict=True):
            own.restore(learner.save())
        return fresh

    return sum_to_the_end([find_references(plan, fleet, None) for fleet in fleets], restarted)[0].export()


def bought(plan, fleets):
    learners = [find_references(plan, fleet, plan.budget) for fleet in fleets]
    random, spent = np.random.default_rng(0), 0
    while query := learners[0].describe():
        total = sum(learner.contribute() for learner in learners)
        total += random.normal(0, query.charge.noise_multiplier * plan.budget.noise_factor, len(total))
        spent += (plan.budget.whole.noise_multiplier / query.charge.noise_multiplier) ** 2
        for learner in learners:
            learner.absorb(total)
    assert spent == pytest.approx(references_share(plan), rel=1e-3)
    return learners[0].export()


SMALL = [fleet[:5] for fleet in FLEETS]


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-12, 0), (-1e15, 0), (1, 1e6), (1, -520)])
def test_exact_sums_find_the_median_of_the_assets_medians_in_any_unit(unit, offset):
    fleets = [[replace(asset, sensors=asset.sensors * unit + offset) for asset in fleet] for fleet in SMALL]
    found = exact(fleets)
    for regime in range(2):
        readings = [asset.sensors[asset.regime == regime] for fleet in fleets for asset in fleet]
        typical = np.median([np.quantile(own, 0.5, 0, method="lower") for own in readings], 0)
        spread = 1.48 * np.median([np.median(np.abs(own - typical), 0) for own in readings], 0)
        assert np.abs((found["typical"][regime] - typical) / spread).max() < 0.02
        np.testing.assert_allclose(found["spread"][regime], spread, rtol=0.15)


def in_one_regime(fleet):
    return [
        replace(asset, sensors=asset.sensors - 40 * asset.regime[:, None], regime=0 * asset.regime)
        for asset in fleet
    ]


def summed(plan, fleets, senders):
    """The exact search, if `senders` gives the places of the fleets that are in each sum."""
    learners, turn = [find_references(plan, fleet, None) for fleet in fleets], 0
    while learners[0].describe():
        total, turn = sum(learners[place].contribute() for place in senders(turn)), turn + 1
        for learner in learners:
            learner.absorb(total)
            learner.restore(learner.save())
    return learners[0].export()


@pytest.mark.parametrize("away", [0, 1, 7, 8, 10])
def test_a_regime_keeps_its_values_if_its_only_site_misses_a_sum(away):
    fleets = [SMALL[0], in_one_regime(SMALL[1])]
    found, whole = (
        summed(FEDERATION.plan, fleets, lambda turn: [1] if turn == away else [0, 1]),
        exact(fleets),
    )
    np.testing.assert_allclose(found["typical"][1], whole["typical"][1], rtol=1e-4)
    np.testing.assert_allclose(found["spread"][1], whole["spread"][1], rtol=0.1)


@pytest.mark.parametrize("data", [{}, {"bins": {}}], ids=["numbered", "named"])
def test_cohorts_find_what_all_sites_find_together(data):
    fleets, plan = [in_one_regime(SMALL[1]), SMALL[0]], plan_with(**data)
    in_turns = plan.model_copy(update={"aggregation": plan.aggregation.model_copy(update={"cohorts": 2})})
    assert same_tensors(summed(in_turns, fleets, lambda turn: [turn % 2]), exact(fleets, plan))


def test_a_constant_has_no_spread_and_a_rare_count_and_a_static_attribute_have_one():
    fleets = [[replace(asset, sensors=np.zeros_like(asset.sensors)) for asset in fleet] for fleet in SMALL]
    for index, asset in enumerate(asset for fleet in fleets for asset in fleet):
        asset.sensors[:, 0], asset.sensors[-9:, 1], asset.sensors[:, 2] = 518.67, 8 * (index < 2), 100 + index
    found = exact(fleets)
    np.testing.assert_allclose(found["typical"], [[518.67, 0, 107]] * 2, atol=1e-5)
    np.testing.assert_allclose(found["spread"], 1.48 * np.array([[0, 8, 4]] * 2), rtol=0.02)


def test_named_regimes_get_their_own_values_and_an_unknown_one_gets_none():
    fleets = [[replace(asset, regime=asset.regime * 2**40 + 5) for asset in fleet] for fleet in SMALL]
    typical, spread = references_at(exact(fleets, plan_with(bins={})), np.array([5, 2**40 + 5, 6]))
    np.testing.assert_allclose(typical[:2], exact(SMALL)["typical"])
    assert spread[:2].all()
    assert not spread[2].any()


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-9, 0), (1e9, -3e13)])
def test_the_budget_buys_values_within_a_spread_without_knowing_their_range(unit, offset):
    plan = plan_with({"epsilon": 3, "assets": 200})
    found = bought(plan, changed(lambda asset: {"sensors": asset.sensors * unit + offset}))
    truth = exact(SMALL)
    assert np.abs(((found["typical"] - offset) / unit - truth["typical"]) / truth["spread"]).max() < 1
    assert np.abs(np.log(found["spread"] / unit / truth["spread"])).max() < np.log(2)


def test_one_assets_readings_do_not_stand_out_from_the_noise():
    assert not bought(plan_with({"epsilon": 3, "assets": 200}), [FLEETS[0][:1]])["spread"].any()


def test_public_values_alone_decide_whether_there_are_levels():
    def features(options, **data):
        return resolve(plan_with({"epsilon": 3} | options, **data)).training.features

    assert features({"assets": 200}) == "levels"
    assert features({"assets": 30}) == features({"assets": 200, "sampling_rate": 0.5}) == "wear"
    assert features({"assets": 200}, bins={}) == "wear"
    assert features({"assets": 30, "sampling_rate": 0.5}, reference=GIVEN) == "levels"
    with pytest.raises(InputError, match=r"give rough, public ones in data\.reference"):
        features({"assets": 30, "features": "levels"})


def test_values_in_the_plan_cost_no_sum_and_survive_its_file(tmp_path):
    (tmp_path / "plan.toml").write_text(plan_with({"epsilon": 3, "assets": 200}, reference=GIVEN).to_toml())
    plan = Plan.read(tmp_path / "plan.toml")
    learner = find_references(plan, FLEETS[0], plan.budget)
    assert learner.describe() is None
    assert references_share(plan) == 0
    assert learner.export()["typical"].tolist() == [[500, 40, 20], [540, 40, 20]]


def test_only_the_sensors_that_the_plan_leaves_out_are_sought():
    found = exact(SMALL, plan_with(reference={"wear": [40, 20]}))
    assert found["spread"][:, SENSORS.index("wear")].tolist() == [20, 20]
    np.testing.assert_array_equal(found["typical"][:, ::2], exact(SMALL)["typical"][:, ::2])


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ({"heet": [1, 1]}, "'heet' is not in data.features"),
        ({"heat": [[1, 1]] * 3}, "has 3 pairs, and data.bins gives 2 regimes"),
        ({"heat": [1, 0]}, "data.reference.heat"),
        ({"heat": 500}, "data.reference.heat"),
    ],
)
def test_values_that_do_not_fit_are_refused(reference, message):
    with pytest.raises(InputError, match=message):
        resolve(plan_with(reference=reference))
