"""What `init` takes from private data is marked, and reaches no other party until the mark is gone."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from deployments import Deployment

import securefed
from securefed.cli.main import execute
from securefed.deployment.apps import server_app
from securefed.deployment.plan import read_plan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FILES = [f"plant-{number}-train.csv" for number in range(3)]


@pytest.fixture(autouse=True)
def deployment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Deployment(tmp_path)


def without_mark(text):
    return re.sub(r"(?m)^drafted = .*\n", "", text)


def test_the_mark_names_what_came_from_the_data():
    assert securefed.draft_plan(FILES, "a.toml").plan.drafted[-2:] == ("data.horizon", "assets")
    securefed.draft_plan(FILES, "b.toml", horizon=50, epsilon=3)
    assert securefed.Plan.read(Path("b.toml")).drafted == ("data.features", "data.regime", "privacy.assets")


def test_a_deployment_refuses_a_draft_until_its_mark_is_deleted(deployment, capsys):
    text = securefed.draft_plan(FILES, "draft.toml").text
    for member in deployment.tables["clients"]:
        text = text.replace(f'name = "{member["name"]}"', 'name = "{name}"\nkey = "{key}"'.format(**member))
    text += '[coordinator]\nkey = "{key}"\n'.format(**deployment.tables["coordinator"])
    Path("draft.toml").write_text(text)
    refusal = r"data\.horizon, assets came from private data.*delete the line `drafted`"
    with pytest.raises(securefed.InputError, match=refusal):
        server_app()(None, SimpleNamespace(run_config={"plan": "draft.toml", "out": "hub/runs/flower"}))
    for command in (
        ["serve", "draft.toml", "hub", "--listen"],
        ["join", "draft.toml", "plant-0", "--address"],
    ):
        assert execute([*command, deployment.address]) == 2
        assert re.search(refusal, capsys.readouterr().err)
    assert not list(Path().glob("*/runs"))
    Path("draft.toml").write_text(without_mark(text))
    assert read_plan(Path("draft.toml")).manifest().names == tuple(deployment.names)


def test_a_draft_runs_with_an_epsilon_and_without_one():
    assert execute(["init", *FILES, "--out", "draft.toml"]) == 0
    assert securefed.run("draft.toml", rounds=2).privacy is None
    assert securefed.run("draft.toml", rounds=2, epsilon=3, assets=70).plan.privacy.assets == 70
    # The number in the plan decides, and not the 30 assets in the files.
    Path("draft.toml").write_text(Path("draft.toml").read_text().replace("assets = 30", "assets = 50"))
    assert execute(["run", "draft.toml", "--epsilon", "3", "--rounds", "2", "--out", "run"]) == 0
    assert json.loads(Path("run/result.json").read_text())["privacy"]["epsilon"] == pytest.approx(3, rel=1e-3)
    stored = securefed.Plan.read(Path("run/plan.toml"))
    assert stored.privacy.assets == 50
    assert stored.drafted
    Path("run/plan.toml").write_text(stored.model_copy(update={"drafted": None}).to_toml())
    assert securefed.audit("run", simulate=False, write=False).status("plan") == "passed"
