"""The run folder: writing one, and opening a client's model from it."""

import json
from pathlib import Path

import numpy as np

from securefed.errors import InputError
from securefed.experiments.model_file import pack, plan_checksum, unpack
from securefed.experiments.result import FORMAT, Result
from securefed.files import client_folder, write_atomically
from securefed.learning.trainer import Tensors
from securefed.learning.trees.ensemble import Ensemble
from securefed.rul.checks.profile import Profile
from securefed.rul.features.pipelines import feature_names
from securefed.rul.fleet import Asset
from securefed.rul.models import model_of
from securefed.rul.models.factory import ModelOption
from securefed.rul.plan import Plan
from securefed.rul.predictor import Predictor

PLAN, RESULT, REPORT, MODEL = "plan.toml", "result.json", "report.html", "model.safetensors"
EVIDENCE = "evidence.json"
PROFILE = "profile.safetensors"  # apart from the model, since epsilon covers the model and not this


def claim(folder: Path, first: str | None = None) -> None:
    """Make an empty folder, or refuse: nothing is ever overwritten.

    Of two runs that come at once, only one can create the file named `first`.
    """
    taken = InputError(f"{folder} already holds files: choose another folder, or remove that one")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise taken
        if first:
            (folder / first).touch(exist_ok=False)
    except OSError as error:
        if isinstance(error, FileExistsError) and folder.is_dir():
            raise taken from None
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def write_json(path: Path, content: object) -> None:
    write_atomically(path, json.dumps(content, indent=2, allow_nan=False).encode())


def check_format(path: Path) -> None:
    """Refuse a JSON file that a later version wrote."""
    try:
        version = json.loads(path.read_bytes())["format"]
    except ValueError, LookupError, TypeError:
        raise InputError(f"{path} is damaged: it names no format") from None
    if version != FORMAT:
        raise InputError(f"{path} has format {version}, and this securefed reads {FORMAT}: upgrade it")


def write_models(result: Result, folder: Path) -> None:
    """All that `load` needs. result.json comes last, since it marks the folder as a finished run."""
    plan = result.plan.to_toml()
    write_atomically(folder / PLAN, plan.encode())
    checksum = plan_checksum(plan)
    for client, predictor in result.predictors.items():
        own = client_folder(folder, client)
        write_atomically(own / MODEL, pack(predictor.learnt, checksum))
        if predictor.profiles:
            write_atomically(own / PROFILE, pack(predictor.profiles[0].tensors(), checksum))
        write_json(own / "metrics.json", result.metrics and result.metrics["clients"].get(client))
    write_json(folder / RESULT, result.summary())


def write_report(result: Result, folder: Path) -> None:
    """Add the evidence and the report to a `folder` that has its models."""
    from securefed.reports.run import run_report

    summary = result.summary()
    for client, evidence in result.evidence.items():
        write_json(client_folder(folder, client) / EVIDENCE, evidence)
    write_json(folder / RESULT, summary)
    report = run_report(summary, result.plan, result.scored_rows(), result.curves)
    write_atomically(folder / REPORT, report.encode())


def load(run_folder: Path | str, client: str | None = None, *, model: ModelOption | None = None) -> Predictor:
    """A client's trained model.

    Args:
        run_folder: the folder of a finished run.
        client: whose model it is. It may be left out when all clients have the same.
        model: for a run of an own model, its factory or `package.module:factory`.
    """
    folder = Path(run_folder)
    if not (folder / RESULT).is_file():
        raise InputError(f"{folder} is not a finished run: it has no {RESULT}")
    check_format(folder / RESULT)
    plan = Plan.read(folder / PLAN)
    paths = {member.name: client_folder(folder, member.name) / MODEL for member in plan.clients}
    names = [name for name, path in paths.items() if path.is_file()]
    if not names:
        raise InputError(f"{folder} holds no client's model")
    if client is None and len(names) > 1 and plan.training.strategy in ("fedper", "local"):
        raise InputError(f"each client has its own model here: name one of {', '.join(names)}")
    if client is not None and client not in names:
        raise InputError(f"{folder} has no model of client {client!r}: name one of {', '.join(names)}")
    checksum = plan_checksum((folder / PLAN).read_text(encoding="utf-8-sig"))

    def read(path: Path) -> tuple[Tensors, bool]:
        tensors, trained_with = unpack(path)
        if trained_with not in (None, checksum):
            raise InputError(
                f"{folder / PLAN} is damaged, changed or another run's: it is not the plan of {path}"
            )
        return tensors, trained_with is not None

    served = names if client is None else [client]
    learnt, is_checked = read(paths[served[0]])
    files = (paths[name].with_name(PROFILE) for name in served)
    profiles = tuple(Profile.from_tensors(read(path)[0]) for path in files if path.is_file())
    predictor = Predictor(plan, model_of(plan, model), served[0], learnt, profiles)
    if not is_checked and not _works(predictor):
        raise InputError(f"{paths[served[0]]} is damaged, or is not a model of {folder / PLAN}")
    return predictor


def _works(predictor: Predictor) -> bool:
    """A model of format 1 has no checksum, so only damage that keeps it from working can be found."""
    plan, learnt = predictor.plan, predictor.learnt
    age, columns = np.arange(2.0), len(feature_names(plan))
    asset = Asset("", age, age, np.ones((2, len(plan.data.features))), np.zeros(2, np.int64), age)
    try:
        trees = Ensemble.found_in(learnt)
        if trees and not ((trees.feature >= 0) & (trees.feature < columns)).all():
            return False
        finite = all(np.isfinite(tensor).all() for name, tensor in learnt.items() if "threshold" not in name)
        return finite and bool(predictor.table([asset])["rul"].notna().all())
    except LookupError, ValueError, TypeError, RuntimeError:
        return False
