"""Tensors in a safetensors file whose header holds a checksum of the whole file and one of its plan."""

import hashlib
import json
import tomllib
from pathlib import Path

import safetensors.numpy

from securefed.errors import InputError
from securefed.learning.trainer import Tensors

FORMAT = "2"  # format 1 has no metadata at all, so no flipped bit can turn a later file into one
_UNSET = b"0" * 64


def plan_checksum(text: str) -> str:
    """Of the values in a stored plan. Comments, line ends and settings that are added later do not count."""
    return hashlib.sha256(json.dumps(tomllib.loads(text), sort_keys=True, default=str).encode()).hexdigest()


def pack(tensors: Tensors, plan: str) -> bytes:
    """The file's content. `plan` is a `plan_checksum`, and `sha256` is taken with zeros in its own place."""
    about = json.dumps({"format": FORMAT, "plan": plan, "sha256": _UNSET.decode()})
    content = safetensors.numpy.save(tensors, {"securefed": about})  # several keys would come in any order
    return content.replace(_UNSET, hashlib.sha256(content).hexdigest().encode(), 1)


def unpack(path: Path) -> tuple[Tensors, str | None]:
    """A sound file's tensors and the checksum of its plan, which a file of format 1 lacks."""
    content = path.read_bytes()
    try:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        about = json.loads(header["__metadata__"]["securefed"]) if "__metadata__" in header else None
        if about is not None:
            stored = about["sha256"]
            if hashlib.sha256(content.replace(stored.encode(), _UNSET, 1)).hexdigest() != stored:
                raise ValueError("its checksum does not match")
        tensors = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged, so restore it from a copy: {error!s:.100}") from None
    if about is not None and about["format"] != FORMAT:
        raise InputError(
            f"{path} has format {about['format']}, and this securefed reads {FORMAT}: upgrade it"
        )
    return tensors, None if about is None else about["plan"]
