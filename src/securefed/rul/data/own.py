"""A federation from a plan and its clients' own data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from securefed.errors import InputError
from securefed.rul.data.assets import read_records, to_assets
from securefed.rul.data.side_tables import join_key
from securefed.rul.data.sources import Source
from securefed.rul.data.spelling import Spelling
from securefed.rul.fleet import Asset, Federation, Fleet
from securefed.rul.plan import Data, Member, Plan
from securefed.rul.site_tables import SIDE_TABLES, Form, SiteTables

FRAMES = "frames should map each client's name to a DataFrame, a pair (train, test) or a dict of tables"


def read_site(
    sources: Mapping[str, Source], data: Data, form: Form | None, name: str, *, listed: bool = True
) -> tuple[Fleet, Data]:
    """The fleet in the `sources` of the site `name`, by their key, and the `data` table with its features.

    `listed` is false where the plan left the features to the files.
    """
    spelling, beside = Spelling(form), {side: sources[side] for side in SIDE_TABLES if side in sources}
    common: dict[str, Any] = {"beside": beside, "spelling": spelling, "owner": f"{name}'s"}
    records = read_records(sources["train"], data, "train", listed=listed, **common)
    data, (train, notes), settled = records.data, to_assets(records), spelling.settled_form()
    test: list[Asset] = []
    if "test" in sources:
        test, test_notes = to_assets(read_records(sources["test"], data, "test", **common))
        notes += tuple(f"test data: {note}" for note in test_notes)
    names = {part: Path(own).name if isinstance(own, str | Path) else "" for part, own in sources.items()}
    return Fleet(train, test, notes, SiteTables.parse(names | {"form": settled})), data


def load_plan(plan: Plan, folder: Path, frames: Mapping[str, Any]) -> Federation:
    """The plan's paths start from `folder`, and `frames` takes their place for the clients that it names."""
    if not isinstance(frames, Mapping):
        raise InputError(FRAMES)
    names = [member.name for member in plan.clients]
    for name in frames:
        if name not in names:
            raise InputError(f"frames: the plan has no client {name!r}")
    sources = {member.name: _sources(member, folder, frames) for member in plan.clients}
    _refuse_reuse(sources)

    data, fleets = plan.data, {}
    for member in plan.clients:
        own = sources[member.name]
        fleets[member.name], data = read_site(
            own, data, member.form, member.name, listed=bool(plan.data.features)
        )
    _refuse_shared_names(sources, fleets)
    tables = plan.model_dump(exclude_unset=True)
    tables["data"]["features"] = data.features
    return Federation(Plan.parse(tables), fleets)


def _sources(member: Member, folder: Path, frames: Mapping[str, Any]) -> dict[str, Source]:
    sources: dict[str, Any] = {part: folder / path for part, path in member.paths.items()}
    if isinstance(given := frames.get(member.name), Mapping):
        if strays := set(given) - {"train", "test", *SIDE_TABLES}:
            raise InputError(
                f"frames: {min(map(repr, strays))} is none of train, test, {', '.join(SIDE_TABLES)}"
            )
        sources |= given
    elif member.name in frames:
        train, test = given if isinstance(given, tuple | list) and len(given) == 2 else (given, None)
        sources |= {"train": train, "test": test}
    if sources.get("train") is None:
        raise InputError(f'clients: {member.name!r} has no training data; give it train = "<path>"')
    return {part: source for part, source in sources.items() if source is not None}


def _refuse_reuse(sources: Mapping[str, Mapping[str, Source]]) -> None:
    """An asset at two clients would have twice the influence that epsilon allows it."""
    owners: dict[Path | int, str] = {}
    for name, own in sources.items():
        identity = _identity(own["train"])
        if owners.setdefault(identity, name) != name:
            raise InputError(f"clients: {owners[identity]!r} and {name!r} train on the same data")


def _refuse_shared_names(sources: Mapping[str, Mapping[str, Source]], fleets: Mapping[str, Fleet]) -> None:
    """A side table that serves several clients cannot tell their assets of one name apart."""
    owners: dict[tuple[Path | int, str], str] = {}
    for client, own in sources.items():
        for side in own.keys() & set(SIDE_TABLES):
            table = _identity(own[side])
            for asset in fleets[client].train:
                if (other := owners.setdefault((table, join_key(asset.name)), client)) != client:
                    raise InputError(
                        f"clients: {other!r} and {client!r} share a table of {side}, "
                        f"and both have an asset {asset.name!r}: give each its own table"
                    )


def _identity(source: Source) -> Path | int:
    return Path(source).resolve() if isinstance(source, str | Path) else id(source)
