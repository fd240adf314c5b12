"""A second record of what a site has sent and which sums it took, kept outside the folders of its runs."""

import sqlite3
from contextlib import closing
from pathlib import Path

import platformdirs

from securefed.crypto.identity import PublicIdentity
from securefed.errors import InputError, RunError
from securefed.protocol.refusals import SetBack

FORMAT = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS sent (nonce, round, kind, digest, PRIMARY KEY (nonce, round, kind)) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
"""


def state_path(kind: str, member: PublicIdentity) -> Path:
    """Where this machine's user keeps that `kind` of state for a `member`. A site's backups miss it."""
    return (
        platformdirs.user_state_path("securefed", appauthor=False)
        / kind
        / member.fingerprint.replace(" ", "")
    )


def default_witness(member: PublicIdentity) -> Path:
    """The witness of a `member`, unless it is given another."""
    return state_path("witnesses", member).with_suffix(".sqlite")


class Witness:
    """Stops a `folder` that was copied, or restored from a backup, from contradicting what it did before.

    `path` is the witness's own SQLite file, which must lie outside that folder.
    """

    def __init__(self, path: Path, folder: Path | None) -> None:
        if folder and path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"the witness {path} must lie outside {folder}, which it watches over")
        self._path = path.absolute()  # it is opened anew for each note
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
            with closing(sqlite3.connect(path)) as db:
                tables = db.execute("SELECT name FROM sqlite_master").fetchall()
                version = db.execute("PRAGMA user_version").fetchone()[0]
                if tables not in ([], [("sent",)]) or version not in (0, FORMAT):
                    raise InputError(f"{path} is not a securefed witness of format {FORMAT}")
                db.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"the witness {path} cannot be opened ({error}): give another as `witness`"
            ) from None

    def note(self, nonce: bytes, round: int, kind: str, digest: bytes) -> None:
        """Record the `digest` of a reply before it leaves, or of a "total" before it is used.

        The client's `nonce` names its part in one run. Raises `SetBack` if that part already has another
        digest for this `round` and `kind`.
        """
        key = nonce, round, kind
        try:
            with closing(sqlite3.connect(self._path, timeout=30)) as db, db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("INSERT OR IGNORE INTO sent VALUES (?, ?, ?, ?)", [*key, digest])
                (first,) = db.execute(
                    "SELECT digest FROM sent WHERE (nonce, round, kind) = (?, ?, ?)", key
                ).fetchone()
        except sqlite3.Error as error:
            raise RunError(f"{self._path}: {error}") from None
        if first != digest:
            deed = "taken another sum" if kind == "total" else f"sent another {kind} message"
            raise SetBack(
                f"this site has {deed} in round {round}: "
                "its folder was copied or restored from a backup, so start a new run"
            )
