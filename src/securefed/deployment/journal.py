"""A party's run folder while it is in use: who holds it, and the status that it leaves there."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from securefed.deployment.stops import Stop
from securefed.errors import InputError, SecureFedError
from securefed.experiments.folder import PLAN, claim
from securefed.files import write_atomically
from securefed.rul.plan import Plan

STATUS = "status.json"
REPORT_SECONDS = 2.0  # from the end of one report to the next
Say = Callable[[str], None]


class Status(BaseModel):
    """The content of status.json: how far a party has come. `fingerprint` is that of its plan."""

    format: Literal[1] = 1
    site: str | None  # None at the coordinator
    fingerprint: str
    inputs: str = ""  # a hash of the site's training data, if the run began in format 1
    state: Literal["running", "failed", "finished"] = "running"
    released: bool = False  # the coordinator needs nothing more from this site
    round: int = 0
    text: str = "Starting."
    written: float = 0.0
    uploaded: int = 0  # a site's bytes, which may miss the last seconds before a kill
    downloaded: int = 0
    stops: dict[str, Stop] = {}  # at the coordinator, the members whose last answer was to stop

    @classmethod
    def read(cls, folder: Path) -> Status:
        """The status in a party's run `folder`."""
        try:
            return cls.model_validate_json((folder / STATUS).read_bytes())
        except OSError, ValidationError:
            raise InputError(f"{folder} is not the folder of a deployed run: no readable {STATUS}") from None


class Journal:
    """Tells `say` and status.json what happens, at a pace that does not slow the run."""

    def __init__(self, folder: Path, status: Status, say: Say) -> None:
        self.folder, self.status, self.say = folder, status, say
        self._due, self._said = 0.0, ""

    def report(self, describe: Callable[[], str], *, now: bool = False) -> None:
        """Save the text that `describe` gives, and say it if it is new.

        Unless `now` is true, nothing happens within `REPORT_SECONDS` of the last report.
        """
        if now or time.monotonic() >= self._due:
            self.status.text = describe()
            self.save()
            if self.status.text != self._said:
                self.say(self.status.text)
                self._said = self.status.text
            self._due = time.monotonic() + REPORT_SECONDS

    def save(self) -> None:
        """Write status.json."""
        self.status.written = time.time()
        write_atomically(self.folder / STATUS, self.status.model_dump_json(indent=2).encode())


@contextmanager
def open_run(folder: Path, plan: Plan, site: str | None, say: Say) -> Iterator[Journal]:
    """Start a run in an empty folder, or resume the one in it. One process at a time holds a folder."""
    fresh = Status(site=site, fingerprint=plan.manifest().fingerprint)
    if not (folder / STATUS).exists():
        plan.check_model_settings()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    with _lock(folder, fcntl.LOCK_EX, tries=10) as is_free:
        if not is_free:
            raise InputError(f"{folder} is in use by another process")
        resuming = (folder / STATUS).exists()
        # Writes that were killed leave these behind.
        for partial in folder.glob("**/.partial-*" if resuming else ".partial-*"):
            partial.unlink()
        if not resuming:
            claim(folder)
            folder.chmod(0o700)
        journal = Journal(folder, _resumed(folder, fresh) if resuming else fresh, say)
        journal.save()
        if not (folder / PLAN).exists():
            write_atomically(folder / PLAN, plan.to_toml().encode())
        try:
            yield journal
        except SecureFedError as error:
            if journal.status.state != "finished":
                journal.status.state, journal.status.text = "failed", f"Stopped: {error}"
            raise
        finally:
            journal.save()


def in_use(folder: Path) -> bool:
    """Whether a process holds this run `folder`."""
    with _lock(folder, fcntl.LOCK_SH, tries=1) as is_free:
        return not is_free


def _resumed(folder: Path, fresh: Status) -> Status:
    status = Status.read(folder)
    if status.site != fresh.site:
        raise InputError(f"{folder} belongs to {status.site or 'the coordinator'}: choose another folder")
    if status.fingerprint != fresh.fingerprint:
        raise InputError(
            f"{folder} holds a run of another plan, which is in its {PLAN}: choose another folder"
        )
    if status.state == "failed":
        status.state = "running"
    return status


@contextmanager
def _lock(folder: Path, mode: int, tries: int) -> Iterator[bool]:
    """The system drops the lock with its process. Further tries outlast a glance by `status`."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        for attempt in range(tries):
            time.sleep(0.02 * attempt)
            try:
                fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield True
            return
        yield False
    finally:
        os.close(descriptor)
