"""What an earlier version stored opens whole. Mend the code, never an archive that a release has shipped."""

import json
import re
import tarfile
from contextlib import closing
from hashlib import sha256
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import safetensors.numpy
from deployments import Deployment
from stored import MODELS, SWEEP, embedded_client

import securefed
from securefed.cli.main import execute
from securefed.deployment.journal import Status
from securefed.deployment.plan import find_run
from securefed.deployment.site import Site
from securefed.protocol.transcript import Transcript
from securefed.rul.resolve import resolve

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SITES = ["plant-0", "plant-1", "plant-2"]


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda own: own.name)
def unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="tar")
    monkeypatch.chdir(tmp_path)


def deployment_of(plan):
    deployment = Deployment.__new__(Deployment)
    deployment.root, deployment.names, deployment.plan = Path(), SITES, Path(plan)
    return deployment


def charged_rounds():
    site, home = Site.locate(Path("plant-0"))
    with closing(site.open_ledger(home)) as ledger:
        return len(ledger.entries())


@pytest.mark.parametrize("model", MODELS)
def test_a_model_predicts_what_it_did(model):
    predicted = securefed.load(f"runs/{model}", "plant-0").predict("plant-0-test.csv", every_row=True)
    assert list(predicted["rul"]) == pytest.approx(list(pd.read_csv("predictions.csv")[model]), abs=1e-3)


def test_a_result_and_an_audit_keep_their_keys():
    stored = json.loads(Path("runs/trend/result.json").read_text())
    fresh = securefed.run("plan.toml", strategy="fedper").summary()
    assert stored.keys() <= fresh.keys()
    assert stored["metrics"]["mean"].keys() <= fresh["metrics"]["mean"].keys()
    stored = json.loads(Path("runs/trend/audit.json").read_text())
    audit = securefed.audit("runs/trend", write=False)
    assert stored.keys() <= audit.summary.keys()
    assert audit.summary["verdict"]["level"] == "passed"


def test_a_transcript_verifies_against_the_sites_records(capsys):
    deployment = deployment_of("finished.toml")
    audit = securefed.audit(deployment.folder("hub"), sites=[deployment.folder(name) for name in SITES])
    assert {audit.status(check) for check in ("plan", "chain", "closing", "sites", "budget")} == {"passed"}
    assert execute(["status", "plant-0"]) == 0
    assert "in 2 private runs" in capsys.readouterr().out


def test_a_paused_deployment_gives_up_its_model_and_its_ledger_forgets_nothing(capsys):
    paused, starts = deployment_of("paused.toml"), set()
    for party in ("hub", "plant-0"):
        assert execute(["status", str(paused.folder(party))]) == 0
        assert "saves its model so far" in capsys.readouterr().out
    with pytest.raises(securefed.InputError, match="earlier release"), paused.open_coordinator():
        pass
    for name in [*SITES, "plant-0"]:
        with pytest.raises(securefed.InputError, match="earlier release") as refusal, paused.open_site(name):
            pass
        starts.add(re.search('start = "[0-9a-f]{64}"', str(refusal.value))[0])
    assert charged_rounds() == 5
    assert securefed.audit(paused.folder("hub"), sites=[paused.folder("plant-0")]).status("sites") == "passed"

    (start,) = starts
    Path("next.toml").write_text(f"{start}\n{Path('paused.toml').read_text()}")
    assert len(deployment_of("next.toml").run_here(start=paused.folder("plant-0"))) == 3
    assert charged_rounds() == 8


def test_a_finished_deployment_still_says_what_its_coordinator_saw():
    with deployment_of("finished.toml").open_site("plant-0") as site:
        assert "and so the shared model" in site.keep_model().protection


def naming_no_model(plan):
    text = Path(plan).read_text()
    assert 'model = "trend"\n' in text
    Path(plan).write_text(text.replace('model = "trend"\n', ""))
    return Path(plan)


@pytest.fixture
def other_defaults(monkeypatch):
    """Whatever the default model is, it is not the stored runs' one."""
    for module in ("deployment.plan", "experiments.run"):
        monkeypatch.setattr(
            import_module(f"securefed.{module}"),
            "resolve",
            lambda plan: resolve(plan.with_defaults({"model": "mlp"})),
        )


@pytest.mark.usefixtures("other_defaults")
def test_a_paused_deployment_keeps_the_defaults_that_it_began_with(capsys):
    plan, folders = naming_no_model("paused.toml"), set(Path().glob("*/runs/*"))
    (paused,) = Path("hub/runs").glob("paused-*")
    assert execute(["status", str(plan)]) == 0
    assert capsys.readouterr().out.startswith(Status.read(paused).fingerprint)
    assert find_run(plan, Path("elsewhere"), paused)[0].training.model == "trend"
    with pytest.raises(securefed.InputError, match="model so far"), deployment_of(plan).open_site("plant-0"):
        pass
    assert set(Path().glob("*/runs/*")) == folders


@pytest.mark.usefixtures("other_defaults")
def test_a_new_run_of_the_same_file_gets_todays_defaults():
    plan = naming_no_model("paused.toml")
    for home, out in (("hub", Path("new")), ("elsewhere", None)):
        training = find_run(plan, Path(home), out)[0].training
        assert (training.model, training.intervals) == ("mlp", True)
    for _ in ("begins", "resumes"):
        assert list(securefed.sweep("plan.toml", out="new", **SWEEP)["model"]) == ["mlp"]


@pytest.mark.usefixtures("other_defaults")
def test_a_stored_sweep_grows_with_the_model_that_it_began_with():
    table = securefed.sweep("plan.toml", out="sweep", **SWEEP | {"epsilon": [3, 8]})
    assert list(table["model"]) == ["trend"] * 2
    assert len(list(Path("sweep/runs").iterdir())) == 2


def test_a_shared_model_starts_a_new_run():
    earlier = deployment_of("finished.toml").folder("plant-0")
    digest = sha256((earlier / "shared.safetensors").read_bytes()).hexdigest()
    Path("next.toml").write_text(f'start = "{digest}"\n{Path("finished.toml").read_text()}')
    assert len(deployment_of("next.toml").run_here(start=earlier)) == 3


def test_a_sweep_resumes_without_training_again(monkeypatch):
    monkeypatch.delattr("securefed.experiments.sweep.carry_out")
    stored = pd.read_csv("sweep/sweep.csv")
    table = securefed.sweep("plan.toml", out="sweep", **SWEEP)
    assert set(stored) <= set(table)
    assert list(table["rmse"]) == pytest.approx(list(stored["rmse"]))


def test_an_agreement_keeps_its_bytes_and_its_fingerprint():
    content = Path("embedded/agreement").read_bytes()
    agreement = securefed.Agreement.from_bytes(content)
    assert agreement.to_bytes() == content
    assert agreement.manifest.document == Transcript(Path("embedded/server")).manifest.document
    assert securefed.audit("embedded/server", write=False).status("chain") == "passed"


def test_a_paused_embedded_run_gives_up_its_model():
    agreement = securefed.Agreement.from_bytes(Path("embedded/agreement").read_bytes())
    with pytest.raises(securefed.InputError, match="earlier release"):
        securefed.Coordinator(agreement, folder="embedded/server")
    with embedded_client(agreement, "a") as client:
        assert "earlier release" in str(client.ended)
        model = client.model()
    start = safetensors.numpy.load(agreement.start)["weight"]
    assert client.round == 1  # the count of assets, which moves no weight
    assert (model.weight.detach().numpy() == start).all()
    assert b"exchange_key" not in Path("embedded/a/protocol.sqlite").read_bytes()


def test_a_later_format_is_refused():
    for path in ("runs/trend/result.json", "sweep/sweep.json"):
        Path(path).write_text('{"format": 99}')
    with pytest.raises(securefed.InputError, match="format 99"):
        securefed.load("runs/trend", "plant-0")
    with pytest.raises(securefed.InputError, match="format 99"):
        securefed.sweep("plan.toml", out="sweep", **SWEEP)
