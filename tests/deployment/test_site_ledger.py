"""A site's ledger and its command, and a site that has lost its run folder."""

import re
import shutil

import pytest
from deployments import Deployment, Party

from securefed.cli.main import execute
from securefed.deployment.keys import site_key
from securefed.deployment.site import Site
from securefed.dp.events import Gaussian
from securefed.errors import InputError

SITE = "plant-0"


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("securefed.reports.run.run_report", lambda *_: "")


def ledger_of(home):
    return Site.locate(home)[0].open_ledger(home)


def remove_ledger(home):
    for path in home.glob("ledger.sqlite*"):
        path.unlink()


def as_if_of_format_1(home):
    """That keygen left an empty file, and no id."""
    remove_ledger(home)
    (home / "ledger.sqlite").touch()
    (home / "site.toml").write_text(re.sub("ledger_id.*\n", "", (home / "site.toml").read_text()))


@pytest.mark.parametrize("cause", ["empty", "missing", "another ledger"])
def test_no_command_opens_or_renews_a_wiped_or_swapped_ledger(tmp_path, capsys, cause):
    home, other = tmp_path / "site", tmp_path / "other"
    site_key(home), site_key(other)
    ledger_of(home).charge(b"run", 0, Gaussian(1.0))
    sound = (home / "ledger.sqlite").read_bytes()
    remove_ledger(home)
    if cause != "missing":
        (home / "ledger.sqlite").write_bytes(
            b"" if cause == "empty" else (other / "ledger.sqlite").read_bytes()
        )
    assert execute(["status", str(home)]) == 2
    assert cause in capsys.readouterr().err
    assert execute(["ledger", str(home), "--create"]) == 2
    (home / "ledger.sqlite").write_bytes(sound)
    assert len(ledger_of(home).entries()) == 1


def test_a_new_site_file_keeps_the_ledger_and_does_not_renew_a_lost_one(tmp_path):
    site_key(tmp_path)
    ledger_of(tmp_path).charge(b"run", 0, Gaussian(1.0))
    (tmp_path / "site.toml").unlink()
    site_key(tmp_path)
    assert len(ledger_of(tmp_path).entries()) == 1
    (tmp_path / "site.toml").unlink()
    (tmp_path / "ledger.sqlite").unlink()
    with pytest.raises(InputError, match="missing"):
        site_key(tmp_path)


def test_an_empty_ledger_is_made_by_an_explicit_step_only_at_a_site_that_never_ran(tmp_path, capsys):
    deployment = Deployment(tmp_path, epsilon=3)
    as_if_of_format_1(home := tmp_path / SITE)
    with pytest.raises(InputError, match=f"securefed ledger {home} --create"):
        deployment.run_here()
    assert execute(["ledger", str(home), "--create"]) == 0
    deployment.run_here(exchanges=4)
    as_if_of_format_1(home)
    shutil.rmtree(home / "runs")
    assert execute(["ledger", str(home), "--create"]) == 2
    assert "would forget what it spent" in capsys.readouterr().err


def test_a_site_that_has_pinned_no_ledger_holds_it_to_its_finished_runs(tmp_path):
    deployment, home = Deployment(tmp_path), tmp_path / SITE
    unused = (home / "ledger.sqlite").read_bytes()

    def swap_in_an_unused_ledger():
        as_if_of_format_1(home)
        (home / "ledger.sqlite").write_bytes(unused)

    deployment.run_here()
    swap_in_an_unused_ledger()
    assert len(ledger_of(home).runs_without_dp()) == 1
    deployment.write_plan(epsilon=3)
    deployment.run_here()
    swap_in_an_unused_ledger()
    for _ in range(2):
        with pytest.raises(InputError, match="lacks charges"):
            ledger_of(home)


def test_the_command_shows_and_releases_what_an_abandoned_run_holds(tmp_path, capsys):
    deployment, home = Deployment(tmp_path, cap=4.0, epsilon=3, rounds=10), str(tmp_path / SITE)
    deployment.run_here(exchanges=4)
    second = tmp_path / "second"
    with pytest.raises(InputError, match="above its cap of 4"), deployment.open_site(SITE, second):
        pass
    assert execute(["ledger", home]) == 0
    [id] = re.findall(rf"Reserved as (\w+): epsilon 3, .*{deployment.folder(SITE)}", capsys.readouterr().out)
    assert execute(["ledger", home, "--release", "mistyped"]) == 2
    assert execute(["ledger", home, "--release", id]) == 0
    assert "Reserved" not in capsys.readouterr().out
    with deployment.open_site(SITE, second), deployment.open_site(SITE) as abandoned:
        assert "left the run for good" in abandoned.describe()


def test_a_run_without_dp_shows_also_if_it_began_before_the_ledger_knew_of_it(tmp_path, capsys):
    deployment, home = Deployment(tmp_path), tmp_path / SITE
    unused = {path: path.read_bytes() for path in home.glob("ledger.sqlite*")}
    deployment.run_here(exchanges=5)
    for path, content in unused.items():
        path.write_bytes(content)
    with deployment.open_site(SITE) as site:
        assert site.ledger.runs_without_dp() == (site.client.run,)
    assert SITE in deployment.run_here()
    assert execute(["status", str(home)]) == 0
    shown = capsys.readouterr().out
    assert "epsilon 0 counted" in shown
    assert "1 run without differential privacy" in shown
    deployment.write_plan(epsilon=3)
    assert "which no epsilon covers" in deployment.run_here()[SITE].notes[-1]


@pytest.mark.parametrize("setting", ["colluders = 0", 'allow = ["no-colluders"]'])
def test_a_site_file_needs_no_name_and_accepts_no_colluders_in_either_way(tmp_path, setting):
    deployment, path = Deployment(tmp_path, epsilon=3, colluders=0), tmp_path / SITE / "site.toml"
    text = path.read_text().replace(f'name = "{SITE}"\n', "").partition("[policy]")[0]
    path.write_text(f"{text}[policy]\n{setting}\n")
    with deployment.open_site(SITE) as site:
        assert site.journal.status.site == SITE


def test_a_site_reports_its_lost_folder_even_if_that_run_holds_its_whole_cap(tmp_path):
    deployment = Deployment(tmp_path, cap=3.0, epsilon=3)  # no room for a second run
    deployment.run_here(exchanges=4)
    shutil.rmtree(deployment.folder(SITE))
    hub = Party(
        tmp_path / "hub.log", "serve", deployment.plan, tmp_path / "hub", "--listen", deployment.address
    )
    site = Party(tmp_path / "site.log", "join", deployment.plan, tmp_path / SITE)
    try:
        site.ends_with(1)
        assert "If it is lost, the run cannot go on" in site.output
        hub.wait_for("cannot go on")
    finally:
        hub.end(), site.end()
