"""Starting from an earlier run's shared model. The plan pins its file by hash, and each site has a copy."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.numpy

from securefed.errors import InputError
from securefed.learning.trainer import Tensors
from securefed.rul.features.references import WITH_WEAR
from securefed.rul.models.architecture import Architecture
from securefed.rul.plan import Plan
from securefed.rul.predictor import Predictor
from securefed.rul.training import OWN

SHARED_MODEL = "shared.safetensors"
MAX_MODEL_BYTES = 2**30


def shared_model(predictor: Predictor) -> bytes:
    """What all sites have learnt alike of a network, with what it means. It holds no personal layer."""
    from securefed.rul.models.network import Network

    plan, network = predictor.plan, predictor.model
    assert isinstance(network, Network)
    personal = network.personal_tensors(plan)
    shared = {name: tensor for name, tensor in predictor.learnt.items() if name not in personal}
    about = {"format": 1, "private": plan.privacy is not None, "meaning": _meaning(plan)}
    return safetensors.numpy.save(shared, {"securefed": json.dumps(about, sort_keys=True)})


def read_start(plan: Plan, path: Path | None) -> Tensors:
    """The weights that the plan pins, from their file or the run folder that holds it."""
    if plan.start is None and path is None:
        return {}
    if plan.start is None or path is None:
        raise InputError(
            "to start from an earlier model, the plan needs its hash as `start` and the site its file"
        )
    path = path / SHARED_MODEL if path.is_dir() else path
    try:
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise InputError(f"{path}: a model holds at most {MAX_MODEL_BYTES:,} bytes")
        content = path.read_bytes()
        if (found := hashlib.sha256(content).hexdigest()) != plan.start:
            raise InputError(
                f"{path} has the hash {found}, not the plan's: get a copy of the file that it pins"
            )
        with safetensors.safe_open(path, "numpy") as file:
            about = json.loads(file.metadata()["securefed"])
        if plan.privacy and not about["private"]:
            raise InputError(
                f"{path} was trained without differential privacy, so no epsilon holds for what builds on it"
            )
        ours, theirs = _meaning(plan), about["meaning"]
        differing = [key for key in ours | theirs if not _agree(key, ours.get(key), theirs.get(key))]
        if differing:
            raise InputError(f"{path} was trained with another {differing[0]} than the plan has")
        if about["private"] and not plan.privacy and _depends_on_privacy(plan):
            raise InputError(
                f"{path} was trained with differential privacy, and without it the same weights would "
                f"compute something else in {plan.training.model} on the features {plan.training.features!r}"
            )
        return safetensors.numpy.load(content)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except safetensors.SafetensorError, json.JSONDecodeError, LookupError, TypeError, AttributeError:
        raise InputError(f"{path} is not the {SHARED_MODEL} of a deployed run") from None


def _depends_on_privacy(plan: Plan) -> bool:
    """Whether the network or its features have other constants under differential privacy."""
    return plan.training.model == "lifetime" or plan.training.features in WITH_WEAR


def _meaning(plan: Plan) -> dict[str, Any]:
    """The settings without which the same weights would compute something else."""
    settings = {
        "data": ("features", "horizon", "time_unit", "regime", "bins"),
        "training": ("model", "features", "hidden", "target", "label_cap"),
    }
    tables = json.loads(plan.public_bytes())
    meaning = {f"{table}.{key}": tables[table].get(key) for table, keys in settings.items() for key in keys}
    if pin := plan.training.architecture:  # The name of an own model is only a label.
        meaning |= {
            "training.model": OWN,
            "training.window": plan.training.window,
            "training.architecture": pin,
        }
    return meaning


def _agree(key: str, ours: Any, theirs: Any) -> bool:
    if key == "training.architecture" and ours and theirs:
        return not Architecture.from_text(ours).difference(Architecture.from_text(theirs), training=False)
    return bool(ours == theirs)
