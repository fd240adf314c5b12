"""Paths made from users' names, and writes that a crash cannot leave half done."""

import os
import tempfile
from pathlib import Path
from urllib.parse import quote


def client_folder(run_folder: Path, name: str) -> Path:
    """Where a client's files lie. Escaping keeps a name such as `../x` inside the run folder."""
    return run_folder / "clients" / quote(name, safe="").replace(".", "%2E")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` in one step, with a file that only its owner can read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".partial-")
    try:
        with os.fdopen(descriptor, "wb") as partial:
            partial.write(content)
            partial.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    except OSError as error:
        Path(name).unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None  # a failed write names no file
