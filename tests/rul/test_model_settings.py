"""Settings belong to their model, and are declared once."""

import tomllib

import pytest
from deployments import Deployment
from small_fleets import make_federation

import securefed
from securefed.cli.options import TYPES
from securefed.learning.settings import Privacy
from securefed.protocol.aggregation import Aggregation
from securefed.rul.training import Training


@pytest.mark.parametrize(
    ("model", "setting", "value", "owner"),
    [
        ("trend", "depth", 7, "gbdt"),
        ("trend", "depth", 4, "gbdt"),
        ("gbdt", "hidden", 8, "lstm"),
        ("lstm", "rows", 8, "mlp"),
    ],
)
def test_another_models_setting_is_refused(model, setting, value, owner):
    with pytest.raises(
        securefed.InputError, match=f"{setting} has no effect on {model}: it belongs to .*{owner}"
    ):
        securefed.run(make_federation(), model=model, **{setting: value})


def test_a_deployment_does_not_begin_with_another_models_setting(tmp_path):
    deployment = Deployment(tmp_path, epsilon=3, depth=7)
    with pytest.raises(securefed.InputError, match="depth has no effect"), deployment.open_site("plant-0"):
        pass
    assert not deployment.folder("plant-0").exists()


def test_a_runs_plan_lists_its_own_models_settings_only():
    training = tomllib.loads(securefed.run(make_federation(), rounds=1).plan.to_toml())["training"]
    assert "hidden" in training
    assert "depth" not in training


def test_a_sweep_gives_each_model_its_own_settings():
    options = {
        "epsilon": [float("inf")],
        "seeds": 1,
        "jobs": 1,
        "baselines": False,
        "rounds": 2,
        "depth": [1, 2],
    }
    table = securefed.sweep(make_federation(), model=["trend", "gbdt"], **options)
    assert sorted(table["model"]) == ["gbdt", "gbdt", "trend"]
    with pytest.raises(securefed.InputError, match="depth has no effect"):
        securefed.sweep(make_federation(), model=["trend", "mlp"], **options)


def test_every_described_setting_is_an_option_of_the_command():
    fields = Training.model_fields | Privacy.model_fields | Aggregation.model_fields
    assert {name for name, field in fields.items() if field.description} - set(TYPES) == {"scheme"}
    assert (TYPES["momentum"], TYPES["aggregation"], TYPES["zero_noise"]) == (float, str, bool)
