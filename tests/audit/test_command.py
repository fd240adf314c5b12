import json
import os
import re
import shutil
import warnings
from pathlib import Path

import pytest
from audited_fleets import run_into, two_regime_federation
from small_fleets import as_frame

from securefed.cli.main import execute

NAMES = ("<script>a", "$b$", "c")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A plan file with its clients' files, and a run of it with split fleets."""
    folder = tmp_path_factory.mktemp("own")
    federation = two_regime_federation()
    clients = [{"name": name, "train": f"{number}.csv"} for number, name in enumerate(NAMES)]
    for number, fleet in enumerate(federation.fleets.values()):
        as_frame(fleet.train).to_csv(folder / f"{number}.csv", index=False)
    plan = federation.plan.parse(federation.plan.model_dump(exclude_unset=True) | {"clients": clients})
    (folder / "plan.toml").write_text(plan.model_copy(update={"name": "<b>fleet"}).to_toml())
    options = ["--rounds", "3", "--hidden", "8", "--clients", "4", "--holdout", "0.1"]
    assert execute(["run", str(folder / "plan.toml"), "--out", str(folder / "run"), *options]) == 0
    return folder


def summary_of(folder):
    return json.loads((folder / "audit.json").read_text())


def statuses(folder):
    return {check["name"]: check["status"] for check in summary_of(folder)["checks"]}


def test_a_run_finds_its_data_again_and_gets_a_page(home, capsys):
    assert execute(["audit", str(home / "run")]) == 0
    assert "Exposure: no differential privacy" in capsys.readouterr().out
    assert summary_of(home / "run")["findings"] == []
    assert set(statuses(home / "run").values()) == {"passed", "not promised"}
    page = (home / "run" / "audit.html").read_text()
    assert page.count('<img src="data:image/png') == 2
    assert page.index("No promise was found broken") < page.index("Who learns what") < page.index("<img")
    assert not re.search("<script|<b>fleet|https?://", page)


def test_a_deployed_run_has_no_data(home, tmp_path):
    shutil.copytree(home / "run" / "coordinator", tmp_path / "coordinator")
    shutil.copy(home / "run" / "plan.toml", tmp_path)
    assert execute(["audit", str(tmp_path)]) == 0
    found = statuses(tmp_path)
    assert (found["hiding"], found["sites"], found["uploads"]) == ("passed", "not checked", "not checked")
    assert {own["status"] for own in summary_of(tmp_path)["measurements"]} == {"not checked"}

    assert (
        execute(["audit", str(tmp_path), "--data", str(home / "plan.toml"), "--site", str(home / "run")]) == 0
    )
    assert set(statuses(tmp_path).values()) == {"passed", "not promised"}


def test_a_finding_exits_with_1(tmp_path):
    run_into(tmp_path, two_regime_federation(), rounds=2, aggregation="plain")
    assert execute(["audit", str(tmp_path), "--no-simulate"]) == 1
    assert summary_of(tmp_path)["findings"][0]["name"] == "hiding"


def test_bad_input_exits_with_2(home, tmp_path, capsys):
    def refusal(*arguments):
        assert execute(["audit", *map(str, arguments)]) == 2
        return capsys.readouterr().err

    assert "not the folder of a federated run" in refusal(tmp_path)
    assert "not a site's folder" in refusal(home / "run", "--site", tmp_path)
    assert "plan file" in refusal(home / "run", "--data", tmp_path)
    (tmp_path / "plan.toml").write_text(two_regime_federation().plan.with_options(strategy="local").to_toml())
    assert "a local run" in refusal(tmp_path)
    (tmp_path / "transcript.sqlite").write_text("not a database")
    assert "transcript.sqlite" in refusal(tmp_path)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_read_only_folder_is_left_alone(tmp_path, monkeypatch, capsys):
    folder = run_into(tmp_path / "run", two_regime_federation(), rounds=1, hidden=1)
    before = files_in(folder)
    # File modes do not bind a test that runs as root.
    monkeypatch.setattr(
        "os.access", lambda path, mode: mode != os.W_OK or not Path(path).is_relative_to(folder)
    )
    with warnings.catch_warnings(action="always"):
        assert execute(["audit", str(folder), "--no-simulate"]) == 0
    printed = capsys.readouterr()
    assert "is read-only" in printed.err
    assert "No promise was found broken" in printed.out
    assert "Report:" not in printed.out

    assert execute(["audit", str(folder), "--no-simulate", "--out", str(tmp_path / "a" / "b")]) == 0
    assert f"Report: {tmp_path}/a/b/audit.html" in capsys.readouterr().out
    assert statuses(tmp_path / "a" / "b")["chain"] == "passed"
    assert files_in(folder) == before

    assert execute(["audit", str(folder), "--out", str(folder / "plan.toml")]) == 2
    assert "cannot write to" in capsys.readouterr().err
