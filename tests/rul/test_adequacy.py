import warnings
from dataclasses import replace

import pytest
from deployments import Deployment
from small_fleets import as_frame, make_federation, same_tensors

import securefed
from securefed.rul.adequacy import fleet_warnings
from securefed.rul.data.federations import load_federation


def with_data(federation, **data):
    plan = federation.plan
    return replace(federation, plan=plan.model_copy(update={"data": plan.data.model_copy(update=data)}))


def still_running(federation, *clients):
    fleets = dict(federation.fleets)
    for name in clients:
        fleets[name] = replace(fleets[name], train=[replace(a, failed=False) for a in fleets[name].train])
    return with_data(replace(federation, fleets=fleets), ends_in_failure=None, failed="broke")


@pytest.mark.parametrize(
    ("horizon", "cause"),
    [
        (30 * 24, "is 10.7 times the longest life"),
        (30 / 24, "only 2.0% of the failed assets' rows"),
        (30 / 60, "shorter than the 1 between two rows"),
    ],
)
def test_a_horizon_in_the_wrong_unit_gets_its_cause_and_remedy(horizon, cause):
    with pytest.warns(UserWarning, match=cause):
        result = securefed.run(with_data(make_federation(tests=0), horizon=horizon), rounds=1)
    assert cause in result.warnings[0]
    assert "in the unit of the column 'cycle', as about two thirds of a typical life" in result.warnings[0]


@pytest.mark.parametrize("name", ["turbofan", "mosfet-sim", "mosfet-nasa"])
@pytest.mark.usefixtures("real_data")
def test_no_site_of_a_built_in_fleet_is_warned(name):
    federation = load_federation(name)
    for client, fleet in federation.fleets.items():
        assert fleet_warnings(federation.plan, {client: fleet}) == []


def test_a_federation_without_failures_is_refused_before_anything_is_written(tmp_path):
    federation = make_federation()
    running = still_running(federation, *federation.fleets)
    with pytest.raises(securefed.InputError, match=r"no life to learn: check that the column 'broke'"):
        securefed.run(running, out=tmp_path / "run")
    with pytest.raises(securefed.InputError, match="no life to learn"):
        securefed.sweep(running, epsilon=3, out=tmp_path / "sweep")
    with pytest.raises(securefed.InputError, match="a later age than 10"):
        securefed.run(federation, censor=10)
    assert not list(tmp_path.iterdir())


def test_one_client_without_failures_joins_and_is_told_what_that_means():
    with pytest.warns(UserWarning, match="has failed at 'plant-1': .* relies on the others' failures"):
        result = securefed.run(still_running(make_federation(), "plant-1"), rounds=1)
    assert same_tensors(result.predictors["plant-1"].learnt, result.predictors["plant-0"].learnt)


def test_a_deployed_site_without_failures_is_told_and_the_others_are_not(tmp_path):
    deployment = Deployment(tmp_path)
    data = {key: value for key, value in deployment.tables["data"].items() if key != "ends_in_failure"}
    deployment.write_plan(tables={"data": data | {"failed": "broke"}})
    for name, fleet in make_federation().fleets.items():
        as_frame(fleet.train).assign(broke=int(name != "plant-1")).to_csv(tmp_path / f"{name}-train.csv")
        as_frame(fleet.test).assign(broke=1).to_csv(tmp_path / f"{name}-test.csv")
    with warnings.catch_warnings(action="ignore"):
        results = deployment.run_here()
    told = [name for name, own in results.items() if any("has failed at" in w for w in own.warnings)]
    assert told == ["plant-1"]
