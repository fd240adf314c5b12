"""The site file: one client's own paths, key and privacy policy. No other party sees or sets it."""

import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from securefed.crypto.identity import Identity
from securefed.deployment.journal import STATUS
from securefed.dp.ledger import Ledger, Policy
from securefed.dp.ledger_file import id_file
from securefed.errors import InputError
from securefed.learning.settings import Table
from securefed.protocol.witness import default_witness
from securefed.rul.site_tables import SiteTables

DEFAULT_ADDRESS = "127.0.0.1:9443"
DEFAULT_CAP = 8.0
KEY_FILE, LEDGER_FILE, SITE_FILE = "identity.pem", "ledger.sqlite", "site.toml"
EXTRACT_FILE = "ledger.json"  # a finished run's part of the ledger
FORMAT_1_WITNESS = "sent.sqlite"  # beside the ledger


class Source(SiteTables):
    """The site's own files, or a client of a built-in data set."""

    dataset: Literal["turbofan", "mosfet-sim", "mosfet-nasa"] | None = None
    client: str | None = None  # by default the one with the site's name
    folder: str | None = None
    devices: int | None = None

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if (self.paths or self.form) and (self.dataset or self.client or self.folder or self.devices):
            raise ValueError("give either train and test, or a dataset")
        return self


class Site(Table):
    """The settings in a site file. Its paths start from the file's folder, which methods take as `home`."""

    format: Literal[1] = 1
    name: str = Field(default="", min_length=1, max_length=60)  # by default the folder's
    coordinator: str = DEFAULT_ADDRESS
    key: str = KEY_FILE
    ledger: str = LEDGER_FILE
    ledger_id: str | None = None
    witness: str | None = None  # by default outside the site's folder
    device: str = "cpu"
    data: Source = Source()
    policy: Policy = Policy(DEFAULT_CAP)

    @field_validator("policy", mode="before")
    @classmethod
    def _read_cap(cls, table: Any) -> Any:
        """The file calls the cap `epsilon`."""
        if not isinstance(table, dict):
            return table
        return {"cap": DEFAULT_CAP} | {
            "cap" if key == "epsilon" else key: value for key, value in table.items()
        }

    @classmethod
    def read(cls, path: Path) -> Self:
        """The site in the file `path`. Without a name, it takes that of the file's folder."""
        site = super().read(path)
        return site if site.name else cls.parse(site.model_dump() | {"name": path.parent.resolve().name})

    @classmethod
    def locate(cls, path: Path) -> tuple[Self, Path]:
        """The site, given its file or the folder that holds site.toml, and where its paths start."""
        path = path / SITE_FILE if path.is_dir() else path
        return cls.read(path), path.parent

    def open_ledger(self, home: Path) -> Ledger:
        """Open the site's ledger. It never makes one, so a ledger that is lost is not started anew."""
        path = within(home, self.ledger)
        if self.lacks_first_ledger(home):
            raise InputError(
                f"{path} is {'empty' if path.exists() else 'missing'}: put this site's ledger back, or, "
                f"if it has never taken part in a run, make one with `securefed ledger {home} --create`"
            )
        ledger = Ledger(path, self.policy, create=False, expected_id=self.ledger_id)
        if self.ledger_id is None:
            _compare_with_finished_runs(ledger, home)
        return ledger

    def witness_file(self, home: Path) -> Path:
        """The path of the site's witness."""
        if self.witness:
            return within(home, self.witness)
        return default_witness(Identity.load(within(home, self.key)).public)

    def lacks_first_ledger(self, home: Path) -> bool:
        """Whether the site has no ledger, and nothing shows that it has had one."""
        path = within(home, self.ledger)
        if self.ledger_id or (path.exists() and path.stat().st_size > 0):
            return False
        witnesses = [path.with_name(FORMAT_1_WITNESS)]
        if self.witness or within(home, self.key).exists():
            witnesses.append(self.witness_file(home))
        return not any(
            trace.exists() for trace in (id_file(path), *witnesses, *home.glob(f"runs/*/{STATUS}"))
        )


def _compare_with_finished_runs(ledger: Ledger, home: Path) -> None:
    """A site from format 1 has pinned no ledger, and only its run folders show all that it took part in."""
    charged = Counter(entry.run for entry in ledger.entries())
    for path in home.glob(f"runs/*/clients/*/{EXTRACT_FILE}"):
        try:
            extract = json.loads(path.read_bytes())
            run, private = bytes.fromhex(extract["run"]), extract["private"]
            lacks_charges = charged[run] < extract["charged_rounds"]
        except ValueError, KeyError, TypeError:
            raise InputError(f"{path} is damaged: put it back or delete it") from None
        if lacks_charges:
            raise InputError(
                f"{ledger.path} lacks charges that {path} shows: put this site's ledger back, and delete the "
                ".id file beside it"
            )
        if not private:
            ledger.record_without_dp(run)


def within(home: Path, path: str) -> Path:
    """A `path` from a site file, as seen from the site's folder `home`. It may start with `~`."""
    return home / os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def split_address(address: str) -> tuple[str, int]:
    """The host and the port of an `address` such as host:9443 or [::1]:9443."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})", address)
    if not match or not 0 < int(match[3]) < 2**16:
        raise InputError(f"{address!r} is not an address such as {DEFAULT_ADDRESS}, host:9443 or [::1]:9443")
    return match[1] or match[2], int(match[3])
