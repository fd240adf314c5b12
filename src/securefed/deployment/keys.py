"""A party's folder with its private key, and for a site its first site file and ledger."""

import os
from pathlib import Path

import tomli_w

from securefed.crypto.identity import Identity
from securefed.deployment.site import KEY_FILE, SITE_FILE, Site, split_address, within
from securefed.dp.ledger import Ledger
from securefed.errors import InputError
from securefed.files import write_atomically

_POLICY_HELP = """
# epsilon caps all of this site's runs together, and cannot change once the ledger has a charge.
# allow may list "no-dp", "plain", "exposure" and "no-colluders". A plan that needs another is refused.
[policy]
"""


def load_key(path: Path) -> Identity:
    """The private key in the file `path`, which is refused if other users can get at it."""
    identity = Identity.load(path)
    if path.stat().st_mode & 0o077:
        raise InputError(f"{path} is open to other users of this machine: chmod 600 it, or replace it")
    return identity


def coordinator_key(folder: Path) -> Identity:
    """The coordinator's key in `folder`, which is made if it is missing."""
    return _own_key(folder / KEY_FILE)


def site_key(folder: Path, **settings: object) -> tuple[Site, Identity]:
    """Make whichever of the site file and the key is missing. Nothing is ever overwritten.

    `settings` are those of a new site file, with paths as seen from the working directory.
    """
    if not (folder / SITE_FILE).exists():
        _write_site(folder, Site.parse({"name": folder.resolve().name, **settings}))
    elif settings:
        raise InputError(f"{folder / SITE_FILE} exists: edit it there, and leave out the options")
    site = Site.read(folder / SITE_FILE)
    return site, _own_key(within(folder, site.key))


def create_ledger(site: Site, home: Path) -> Ledger:
    """Make the ledger of a site that has never had one."""
    path = within(home, site.ledger)
    if not site.lacks_first_ledger(home):
        raise InputError(f"this site has or had a ledger at {path}, and a new one would forget what it spent")
    path.unlink(missing_ok=True)  # it is empty
    return Ledger(path, site.policy)


def _own_key(path: Path) -> Identity:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        Identity.generate().save(path)
    return load_key(path)


def _write_site(folder: Path, site: Site) -> None:
    split_address(site.coordinator)
    tables = site.model_dump(mode="json", exclude_none=True)
    for role in {"train", "test", "folder"} & tables["data"].keys():
        path = Path(tables["data"][role])
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if not path.is_absolute():
            tables["data"][role] = os.path.relpath(path.resolve(), folder.resolve())
    policy = tables.pop("policy")
    policy = {"epsilon": policy.pop("cap"), **policy}
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A ledger that has outlived its site file is kept, and one that is lost is not started anew.
    is_new = site.lacks_first_ledger(folder)
    tables["ledger_id"] = (create_ledger(site, folder) if is_new else site.open_ledger(folder)).id
    text = tomli_w.dumps(tables) + _POLICY_HELP + tomli_w.dumps(policy)
    write_atomically(folder / SITE_FILE, text.encode())
