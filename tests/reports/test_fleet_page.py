"""The fleet page: its ranking, counts, drivers and flags, and what a browser makes of it."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from plants import plant, write_plant
from scipy.stats import poisson_binom

import securefed
from securefed.cli.main import execute
from securefed.errors import InputError
from securefed.rul.outlook import failure_count

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
HOSTILE = "</script><img src=x onerror=alert(1)><!--"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("plants")
    securefed.draft_plan(
        [write_plant(root / name, plant(seed)) for seed, name in enumerate("abc")],
        root / "plan.toml",
        time_unit="days",
    )
    securefed.run(root / "plan.toml", rounds=80, evidence=False, out=root / "run")
    return root / "run"


@pytest.fixture(scope="module")
def page(run, tmp_path_factory):
    tables = {name: own.replace("M7-0", HOSTILE) for name, own in plant(7, machines=60, days=100).items()}
    rows = tables["train"]
    is_today = rows["date"] == rows["date"].max()
    rows.loc[is_today & (rows["machine"] == "M7-1"), "hum"] = 50
    rows.loc[(rows["machine"] == "M7-3") & (rows["date"] > "2024-03-20"), "heat"] = np.nan
    tables["failures"].loc[-1] = rows["date"].max(), "M7-4", "pump"
    for name in ("train", "failures", "repairs"):
        tables[name] = tables[name].query("machine != 'M7-2' or date < '2024-03-25'")
    folder = write_plant(tmp_path_factory.mktemp("today") / "site", tables)
    path = folder.parent / "fleet.html"
    assert execute(["predict", str(run), str(folder), "--within", "10", "--report", str(path)]) == 1
    return path, securefed.load(run).predict(folder, within=10).set_index("asset")


def listed(path):
    fleet = json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])
    return pd.DataFrame(fleet["assets"]).set_index("name"), fleet["inputs"]


def test_it_ranks_and_counts_what_predict_gives(page):
    (assets, _), predicted = listed(page[0]), page[1]
    ranked = assets[assets["state"] == 0]
    assert assets["state"].is_monotonic_increasing and ranked["risk"].round(2).is_monotonic_decreasing
    columns = ["rul", "low", "high", "risk"]
    np.testing.assert_allclose(ranked[columns], predicted.loc[ranked.index, columns], rtol=5e-3)
    assert (
        f"Expect {predicted.loc[ranked.index, 'risk'].sum():.1f}\nof {len(ranked)} running"
        in page[0].read_text()
    )
    latest = np.array([history[-4:] for history in ranked["history"]])
    np.testing.assert_allclose(latest[:, 1:] * ranked["high"].max() / 1000, ranked[columns[:3]], atol=0.05)


def test_it_names_the_input_that_wears_and_flags_the_odd_records(page):
    assets, inputs = listed(page[0])
    assert {inputs[drivers[0][0]] for drivers in assets["drivers"][:6]} == {"heat"}
    assert list(assets.index[assets["lag"] > 0]) == ["M7-2"]
    assert {name: inputs[own[0][0]] for name, own in assets["unlike"].items() if own} == {"M7-1": "hum"}
    assert list(assets.loc[["M7-3", "M7-4"], "state"]) == [1, 2]


@pytest.mark.parametrize("count", [1, 2, 7, 61])
def test_the_range_of_failures_is_that_of_independent_risks(count):
    risks = np.random.default_rng(count).beta(0.5, 2, count)
    assert failure_count(risks, 0.8) == (pytest.approx(risks.sum()), *poisson_binom(risks).ppf([0.1, 0.9]))


def test_a_page_replaces_only_a_page(run):
    with pytest.raises(InputError, match=r"must end in \.html"):
        securefed.load(run).predict(run.parent / "a", report=run.parent / "a" / "telemetry.csv")


def test_users_text_stays_text(page):
    assert "<img" not in page[0].read_text()
    assert HOSTILE in listed(page[0])[0].index


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_one_page_of_rows_and_the_first_history(page, tmp_path):
    options = (
        "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    )
    command = [
        "chromium",
        *options.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}",
    ]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shown = subprocess.run(
        [*command, "--dump-dom", page[0].as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    shown = shown[shown.index('<table id="assets"') : shown.index('<script type="application/json"')]
    assert shown.count("aria-expanded") == 50
    assert "1 to 50 of 60" in shown and "<polygon" in shown and "<b>heat</b> shortens" in shown
    assert "<img" not in shown
