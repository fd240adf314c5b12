"""Each page's `sh` and `python` blocks run in order, in a folder with the files that they name.

They are cut down to two rounds, one seed and small simulated fleets. A `console` block is a template for
several machines, or installs something; tests/deployment runs commands of that form.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import joblib
import pandas as pd
import pytest
import typer
from combinations import table_of
from deployments import free_port
from pydantic import BaseModel
from small_fleets import as_frame, make_federation

import securefed
from securefed.cli.main import app, execute
from securefed.deployment.site import Site
from securefed.rul.data.federations import load_federation
from securefed.rul.resolve import resolve

ROOT = Path(__file__).parents[2]
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in sorted(ROOT.glob("docs/*.md"))}
PAGES |= {path.name: path.read_text() for path in ROOT.glob("*.md")}
WALK_THROUGH, TUTORIAL = "docs/deployment.md", "docs/tutorial.md"
SMALLER = {"1020": "40", "--seeds 5": "--seeds 1", "seeds=5": "seeds=1", "--sample 6": "--sample 2 --seeds 1"}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if language in languages]


@pytest.fixture
def readers_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b, c = (as_frame(fleet.train) for fleet in make_federation().fleets.values())
    for name, table in {"plant-a": a, "a": a, "b": b, "c": c, "today": a}.items():
        table.to_csv(f"{name}.csv", index=False)
    b.to_excel("plant-b.xlsx", index=False)
    Path("plant-c").mkdir()
    for unit, rows in c.groupby("unit"):
        rows.drop(columns="unit").to_csv(f"plant-c/{unit}.csv", index=False)
    mosfets = load_federation("mosfet-sim")
    table_of(mosfets.fleets["round-2"].test[0], mosfets.plan.data).to_csv("devices.csv", index=False)


@pytest.fixture
def two_rounds(monkeypatch):
    monkeypatch.setattr(
        "securefed.experiments.run.resolve", lambda plan: resolve(plan.with_options(rounds=2))
    )


def run_command(line):
    if line == "make demo":
        (line,) = re.findall(r"^demo:.*\n\t\$\(BIN\)/(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
        line = smaller(line)
    program, *arguments = shlex.split(line, comments=True)
    if program != "make":  # CI itself runs the other targets
        assert Path(program).name == "securefed"
        assert execute(arguments) == 0, line


def lay_out_tutorial():
    """With a tenth of the drives."""
    downloads = Path(os.environ.get("SECUREFED_DATA", "")).resolve()
    if not all((downloads / name).exists() for name in re.findall(r"(?m)^\| `([\w-]+)/", PAGES[TUTORIAL])):
        pytest.skip("SECUREFED_DATA lacks the tutorial's fleets")
    subprocess.run([sys.executable, ROOT / "examples/tutorial_sites.py", downloads], check=True)
    for path in Path("drives").iterdir():
        rows = pd.read_csv(path)
        rows[pd.factorize(rows["serial_number"])[0] % 10 == 0].to_csv(path, index=False)


def smaller(code):
    return re.sub("|".join(SMALLER), lambda match: SMALLER[match[0]], code)


@pytest.mark.usefixtures("readers_files", "two_rounds")
@pytest.mark.parametrize(
    "page", [page for page in sorted(PAGES) if blocks(page, "sh", "python") and page != WALK_THROUGH]
)
def test_the_examples_of_a_page_run(page, request):
    examples, names = blocks(page, "sh", "python"), {}
    if any("turbofan" in code or "mosfet-nasa" in code for _, code in examples):
        request.getfixturevalue("real_data")
    if page == TUTORIAL:
        lay_out_tutorial()
    with joblib.parallel_config("sequential"), warnings.catch_warnings(action="ignore", category=UserWarning):
        for language, code in examples:
            if language == "python":
                exec(smaller(code), names)
            else:
                for line in smaller(code).splitlines():
                    run_command(line.partition(" #")[0].strip())


@pytest.mark.usefixtures("real_data")
def test_the_deployment_walk_through_runs(tmp_path):
    ((_, script),) = blocks(WALK_THROUGH, "sh")
    address = f"127.0.0.1:{free_port()}"
    script = script.replace(" join ", f" join --address {address} ").replace(
        " serve ", f" serve --listen {address} "
    )
    plan = Path(shutil.copytree(ROOT / "examples", tmp_path / "examples"), "turbofan.toml")
    plan.write_text(plan.read_text() + "\n[training]\nrounds = 2\n")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", f"trap 'kill $(jobs -p) 2> /dev/null || true' EXIT\n{script}"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    assert "in 1 private run" in done.stdout
    assert securefed.load(next(tmp_path.glob("runs/demo/FD001/runs/*"))).plan.privacy.epsilon == 3


@pytest.mark.usefixtures("readers_files", "two_rounds")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_plans_in_the_manual_are_valid():
    Path("plan.toml").write_text(blocks("docs/reference.md", "toml")[0][1])
    assert securefed.run("plan.toml").plan.aggregation.scheme == "ckks"
    assert securefed.Plan.parse(tomllib.loads(blocks("docs/own-data.md", "toml")[0][1])).data.bins


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings]
    for script in re.findall(r"(?:benchmarks|tests|examples)/[\w/]+\.py", PAGES[page]):
        assert (ROOT / script).is_file()


def test_the_manual_names_every_setting_and_option():
    def keys(model):
        for name, field in model.model_fields.items():
            kinds = [field.annotation, *getattr(field.annotation, "__args__", ())]
            tables = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
            yield from keys(tables[0]) if tables else [name]

    commands = typer.main.get_command(app).commands.values()
    options = {
        flag.strip("-") for own in commands for given in own.params for flag in given.opts if "--" in flag
    }
    code = " ".join(re.findall(r"```.*?```|`.*?`", "\n".join(PAGES.values()), re.DOTALL))
    named = set(re.findall(r"\w+", re.sub(r"(?<=\w)-(?=\w)", "_", code)))
    wanted = {name.replace("-", "_") for name in (*keys(securefed.Plan), *keys(Site), *options)}
    assert sorted(wanted - named) == []
