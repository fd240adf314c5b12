"""Each client's name and tables, from the paths that `init` is given."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.rul.data import cells, turbofan
from securefed.rul.data.files import is_clutter
from securefed.rul.data.headers import NoHeader
from securefed.rul.data.names import key, side_named
from securefed.rul.data.side_tables import join_key, side_table
from securefed.rul.data.sources import tables
from securefed.rul.data.spelling import Spelling
from securefed.rul.data.table import Sheet
from securefed.rul.data.timestamps import holds_timestamps, timestamps, with_whole_days
from securefed.rul.drafting.given import Given
from securefed.rul.site_tables import SIDE_TABLES, Form, SideTable

TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
TIME_WORDS = r"time|date|cycle|hour|day|\bage\b"
SIDE_OPTIONS = "--failures, --repairs, --attributes or --events"


@dataclass
class Site:
    """One client while its plan is drafted. `sheets` has its readings, and `sides` its side tables."""

    name: str
    train: Path
    beside: dict[str, Path]
    spelling: Spelling
    sheets: list[Sheet] = field(default_factory=list)
    sides: dict[SideTable, Sheet] = field(default_factory=dict)

    def declare(self, **values: Any) -> None:
        """Put these `values` into the site's form."""
        self.spelling.form = Form.parse(self.spelling.form.model_dump() | values)

    def read(self, wanted: Collection[str], notes: list[str]) -> None:
        """Read the tables, whose headers hold the `wanted` keys."""
        try:
            self.sheets = list(tables(self.train, wanted, self.spelling, without=self.beside.values()))
        except NoHeader as error:
            if self.spelling.form.header or not error.width:
                raise
            numbered = [f"column_{number + 1}" for number in range(error.width)]
            self.declare(header=turbofan.COLUMNS if _is_cmapss(self.train, numbered) else numbered)
            notes.append(
                "the files have no header, so the form names their columns: give your own with --header"
            )
            self.sheets = list(tables(self.train, wanted, self.spelling, without=self.beside.values()))
        for title in self.sheets[0].unread if self.train.is_file() else ():
            if (side := side_named(title)) and side not in self.beside:
                self.beside[side] = self.train
                notes.append(f"the sheet {title!r} is taken as the table of {side}")
        self.sides = {
            side: table
            for side in SIDE_TABLES
            if side in self.beside and (table := side_table(self.beside[side], side, wanted, self.spelling))
        }
        first = set(map(key, self.sheets[0].names))
        for table in self.sheets[1:]:
            if 2 * len(first & (own := set(map(key, table.names)))) <= max(len(first), len(own)):
                raise InputError(
                    f"{self.sheets[0].source} and {table.source} have other columns: unpack any archive, "
                    f"and name each table that holds no readings with {SIDE_OPTIONS}"
                )
        for side, table in self.sides.items():
            if side != "attributes" and len(first) > 3 and set(map(key, table.names)) == first:
                raise InputError(
                    f"{table.source} has the columns of the readings, so it is no table of {side}: rename it"
                )

    def match_columns(
        self, asset: str, time: str, has_dates: bool, names: Collection[str], notes: list[str]
    ) -> None:
        """Find the columns `asset` and `time` in each side table. `names` are those of the site's assets."""
        known, renamed = set(map(join_key, names)), {}
        for side, table in self.sides.items():
            columns, found = list(filter(None, table.names)), {}
            if asset not in table:
                fitting = [name for name in columns if _names_assets(table, name, known)]
                found[_only(table, fitting, asset)] = asset
            if time not in table and side != "attributes":
                others = [name for name in columns if name not in found and key(name) != key(asset)]
                dates = [name for name in others if holds_timestamps(table, name)]
                # Any number could pass for a time, such as a cost, so its name must say so.
                numbers = [
                    name for name in others if re.search(rf"{TIME_WORDS}|{re.escape(key(time))}", key(name))
                ]
                found[_only(table, dates if has_dates and dates else numbers, time)] = time
            if found:
                renamed[side] = found
                notes += [f"{own!r} in the {side} is taken for {name!r}" for own, name in found.items()]
                self.sides[side] = table.renamed(found)
        if renamed:
            self.declare(rename=renamed)

    def declare_whole_days(self, time: str, readings: NDArray[np.datetime64], notes: list[str]) -> None:
        """Say in the form which logs give only the day, if the `readings` or another log give the hour."""
        logs = {side: table for side, table in self.sides.items() if side in ("failures", "repairs")}
        times = {side: timestamps(table, time, allow_gaps=True) for side, table in logs.items()}
        if days := with_whole_days(times, readings):
            self.declare(whole_days=days)
            notes.append(
                f"the {' and the '.join(days)} give only the day, so a life ends with that day's readings"
            )


def _is_cmapss(path: Path, header: list[str]) -> bool:
    return len(header) == len(turbofan.COLUMNS) and "FD00" in path.name.upper()


def _names_assets(table: Sheet, name: str, known: set[str]) -> bool:
    """Whether most of a column's values are `known` names, or it holds most of those."""
    own = set(map(join_key, cells.few_values(table, name, len(table.rows))))
    return 2 * len(own & known) > min(len(own), len(known)) and (len(own) > 2 or own <= known)


def _only(table: Sheet, fitting: list[str], name: str) -> str:
    if len(fitting) != 1:
        which = f", and {' or '.join(map(repr, fitting[:3]))} could be it" if fitting else ""
        raise table.header_error(f"there is no column {name!r} as in the readings{which}: give it that name")
    return fitting[0]


def find_sites(paths: Sequence[Path], given: Given, notes: list[str]) -> list[Site]:
    """The sites at these `paths`, of which nothing is read yet."""
    found = [
        _tables_at(path, _given_sides(given, path, index, len(paths)), notes)
        for index, path in enumerate(paths)
    ]
    names = _client_names([train for train, _ in found])
    if strays := set(given.time_scale) - set(names):
        raise InputError(f"time_scale: there is no client {min(strays)!r} among {', '.join(names)}")
    form: dict[str, Any] = {
        name: getattr(given, name) or None for name in ("decimal", "dates", "header", "long", "missing")
    }
    return [
        Site(name, train, beside, Spelling(Form.parse(form | {"time_scale": given.time_scale.get(name)})))
        for name, (train, beside) in zip(names, found, strict=True)
    ]


def _given_sides(given: Given, path: Path, index: int, clients: int) -> dict[str, Path]:
    sides: dict[str, Path] = {}
    for side in SIDE_TABLES:
        option = getattr(given, side) or ()
        paths = [Path(option)] if isinstance(option, str | Path) else list(map(Path, option))
        if len(paths) == 1:
            places = (path / paths[0], path.parent / paths[0])
            sides[side] = next((place for place in places if place.exists()), paths[0])
        elif len(paths) == clients:
            sides[side] = paths[index]
        elif paths:
            raise InputError(
                f"give one table of {side} for all, or one for each of the {clients} clients, "
                f"not {len(paths)}"
            )
    return sides


def _tables_at(path: Path, sides: dict[str, Path], notes: list[str]) -> tuple[Path, dict[str, Path]]:
    """The readings at `path` and the side tables. A folder may hold them all, or be the readings itself."""
    if not path.is_dir():
        return path, sides
    taken = {own.resolve() for own in sides.values()}
    entries = [
        entry for entry in sorted(path.iterdir()) if not is_clutter(entry) and entry.resolve() not in taken
    ]
    named = [entry for entry in entries if TRAIN.fullmatch(stem(entry))]
    if len(named) != 1 and not 0 < len(entries) <= 2 + len(SIDE_TABLES):
        return path, sides
    train = (
        named[0]
        if len(named) == 1
        else max(entries, key=lambda own: math.inf if own.is_dir() else own.stat().st_size)
    )
    found, others = (
        dict[str, Path](),
        [entry for entry in entries if entry not in (train, test_beside(train))],
    )
    for side in SIDE_TABLES:
        matches = [entry for entry in others if side_named(entry.name) == side]
        if len(matches) == 1 and side not in sides and side_named(train.name) != side:
            found[side] = matches[0]
            others.remove(matches[0])
    if len(named) != 1 and (others or not (found or any(own.parent == path.resolve() for own in taken))):
        return path, sides
    notes += [f"{own.name} is taken as the table of {side}" for side, own in found.items()]
    notes += [f"left out {own.name}: if it belongs, give it with {SIDE_OPTIONS}" for own in others]
    return train, sides | found


def test_beside(train: Path) -> Path:
    """Where the test data would lie, which is `train` itself if its name does not say so."""
    return train.parent / TRAIN.sub("test", train.name)


def stem(path: Path) -> str:
    """A folder's name, or a file's without its suffixes."""
    return path.name if path.is_dir() else Path(re.sub(r"(?i)\.(gz|zip)$", "", path.name)).stem


def _client_names(trains: Sequence[Path]) -> list[str]:
    paths = [train.resolve() for train in trains]
    if len(set(paths)) < len(paths):
        raise InputError("a path is given twice, and each client needs its own data")
    stems = [TRAIN.sub("", stem(path)).strip("-_ .") for path in paths]
    for names in (stems, [path.parent.name for path in paths]):
        if all(names) and len({name[:60].casefold() for name in names}) == len(names):
            return [name[:60] for name in names]
    return [f"client-{number + 1}" for number in range(len(paths))]
