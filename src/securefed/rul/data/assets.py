"""A user's rows as assets. An asset's arrays depend on its own rows and the plan, and on nothing else."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.rul.data import turbofan
from securefed.rul.data.columns import BLANK, UNLISTED, input_columns
from securefed.rul.data.gaps import fill_gaps
from securefed.rul.data.histories import Histories
from securefed.rul.data.leaks import leaking_features
from securefed.rul.data.names import LABEL, key
from securefed.rul.data.records import Records, Role
from securefed.rul.data.regimes import regime_codes
from securefed.rul.data.side_tables import side_table
from securefed.rul.data.sources import Source, tables
from securefed.rul.data.spelling import Spelling
from securefed.rul.features.context import event_columns
from securefed.rul.fleet import Asset, lives_of
from securefed.rul.plan import Data
from securefed.rul.site_tables import SIDE_TABLES, Form

type Notes = tuple[str, ...]


def read_assets(
    source: Source,
    data: Data,
    *,
    role: Role,
    beside: Mapping[str, Source] | None = None,
    form: Form | None = None,
) -> tuple[list[Asset], Notes]:
    """The assets of a file, a folder or a DataFrame in the order of their names, and notes for their owner.

    Training assets have `rul` on every row, test assets where the source gives it, and others nowhere. Where
    some test assets are still running, all of them have it on every row. `beside` has any side tables by
    their key, and `form` is that of the site.
    """
    return to_assets(read_records(source, data, role, beside=beside, spelling=Spelling(form)))


def read_records(
    source: Source,
    data: Data,
    role: Role,
    *,
    beside: Mapping[str, Source] | None = None,
    spelling: Spelling | None = None,
    listed: bool | None = None,
    owner: str = "the",
) -> Records:
    """The columns of `source` that the plan's `data` table names, checked and sorted for this `role`.

    `listed` says whether the plan itself lists the features. Errors call DataFrames those of `owner`.
    """
    beside, spelling = beside or {}, spelling or Spelling()
    spelling.is_binding = role == "train"
    _check_plan(data, role, "failures" in beside)
    if data.time_unit and spelling.form.time_scale not in (None, 1):
        raise InputError("form.time_scale is for a time column of numbers, and the plan has timestamps")
    wanted = set(map(key, (data.asset, data.time, *input_columns(data))))
    if not spelling.form.header and data.features and wanted <= set(map(key, turbofan.COLUMNS)):
        spelling.form = spelling.form.model_copy(update={"header": turbofan.COLUMNS})
    sides = {
        side: side_table(beside[side], side, wanted, spelling, f"{owner} DataFrame of {side}")
        for side in SIDE_TABLES
        if side in beside
    }
    kind = {"train": "training ", "test": "test ", "predict": ""}[role]
    readings = tables(source, wanted, spelling, title=f"{owner} {kind}DataFrame", without=beside.values())
    return Records(
        readings, sides, data, role, spelling, listed=bool(data.features) if listed is None else listed
    )


def to_assets(records: Records) -> tuple[list[Asset], Notes]:
    """The assets in `records`, and notes for their owner.

    A training feature that gives the label away is refused. A test asset is left out if it has no label, and
    nothing says whether it failed.
    """
    assets, notes = unchecked_assets(records)
    if records.role == "train":
        for feature, what in leaking_features(lives_of(assets)).items():
            name = records.data.features[feature]
            raise InputError(
                f"{records.where(0, name)}: this column is {what}; leave it out of data.features"
            )
    if records.role == "test":
        scored = [asset for asset in assets if not np.isnan(asset.rul).all()]
        if not scored:
            raise InputError(f"{records.where(0, LABEL)}: no row gives a remaining life to score against")
        if len(scored) < len(assets):
            notes += (
                f"left out {len(assets) - len(scored):,} test assets whose remaining life is not known",
            )
        if not all(asset.failing.all() for asset in scored):
            scored = [Asset.of_lives(list(map(_on_every_row, asset.lives))) for asset in scored]
        return scored, notes
    return assets, notes


def _on_every_row(life: Asset) -> Asset:
    """Running assets are scored on every row, so failed ones must be too, or failures would seem rarer."""
    labelled = ~np.isnan(life.rul)
    if labelled.all() or not labelled.any():
        return life
    rul = (life.age + life.rul)[labelled][-1] - life.age
    return replace(life, rul=np.where(labelled, life.rul, rul.clip(0)), sampled=labelled)


def unchecked_assets(records: Records) -> tuple[list[Asset], Notes]:
    """Like `to_assets`, but every asset is kept, and no feature is refused for giving the label away."""
    data, histories = records.data, Histories(records)
    regime, filled, notes = _regimes(records)
    categories, category_notes = _categories(records)
    sensors, assets = _sensors(records), []
    for index, name in enumerate(records.names):
        rows, clock = slice(*records.starts[index : index + 2]), histories.clock(index)
        stamps = histories.stamps[rows]
        if records.role == "predict" and filled[rows].any() and _switches_often(regime[rows], filled[rows]):
            # The regime before is then a poor guess, and a reading in the wrong one is worse than none.
            sensors[rows][filled[rows]] = np.nan
        record = Asset(
            name,
            stamps,
            clock.since_first(stamps).astype(np.float64, copy=False),
            sensors[rows],
            regime[rows],
            records.columns[LABEL][rows],
            context=None if categories is None else categories[rows],
        )
        if data.rows_hold:  # An empty cell then says that nothing has changed.
            record = replace(fill_gaps(record, np.isnan(record.sensors)), gaps=None)
        lives = []
        for life, birth, since in histories.lives(index, record):
            if data.events and life.context is not None:
                events = _events(records, histories, index, life.age + birth, since)
                life = replace(life, context=np.hstack([life.context, *events]))
            lives.append(life if data.rows_hold else fill_gaps(life, np.isnan(life.sensors)))
        assets.append(Asset.of_lives(lives))
    return assets, (
        *records.notes,
        *notes,
        *category_notes,
        *_gap_notes(assets, data),
        *histories.notes(assets),
    )


def _events(
    records: Records, histories: Histories, asset: int, times: NDArray[np.float64], since: float
) -> Iterator[NDArray[np.float32]]:
    """The columns of an asset's events at these `times` of one life, which follows the time `since`."""
    for name, listed in (records.data.events or {}).items():
        when, codes = np.zeros(0), np.zeros(0, np.int8)
        if name in records.events:  # A table of events may have no rows.
            stamps, codes = records.events[name].at(asset)
            when = histories.clock(asset).since_first(stamps)
        for code in range(max(len(listed), 1)):
            yield event_columns(times, when[(codes == code) & (when > since)], records.data.horizon)


def _check_plan(data: Data, role: Role, has_failures_table: bool) -> None:
    ways = bool(data.ends_in_failure) + bool(data.failed or has_failures_table)
    if role == "train" and ways != 1:
        raise InputError(
            "data: give either ends_in_failure = true, if every training asset ran until it failed, "
            'or failed = "<column>", or the site a table of failures'
        )
    if data.count_rows and (data.time_unit or data.stop):
        raise InputError("data.count_rows makes the time a row's number: leave out time_unit and stop")
    if data.time_unit and data.age == data.time:
        raise InputError(f"data.age: the timestamps in {data.time!r} are no age; name another column")
    if stray := set(data.optional or ()) - set(data.features):
        raise InputError(f"data.optional: {min(stray)!r} is not in data.features")
    parts = {"asset": [data.asset], "time": [data.time], "stop": [data.stop or ""]}
    parts |= {"failed": ["" if data.limit else data.failed or ""]}
    parts |= {"repaired": ["" if data.repaired == data.failed else data.repaired or ""]}
    parts |= {"age": ["" if data.age == data.time else data.age or ""]}
    parts |= {"categories": list(data.categories or ()), "events": list(data.events or ())}
    # A measured setting may serve both as a regime and as a feature.
    labelled = [name for name in data.regime if name not in data.bins]
    for others in ({"regime": labelled, "features": list(data.features)}, {"regime": list(data.regime)}):
        seen = {LABEL: "the label"}
        for part, names in (parts | others).items():
            for name in filter(None, names):
                if key(name) in seen:
                    raise InputError(f"data.{part}: {name!r} is already {seen[key(name)]}")
                seen[key(name)] = f"in data.{part}"


def _fill(values: NDArray[Any], gaps: NDArray[np.bool_], records: Records) -> NDArray[Any]:
    """Each gap with the asset's last value before it."""
    known = np.where(gaps, 0, np.arange(len(values)))
    known[records.starts[:-1]] = records.starts[:-1]
    return values[np.maximum.accumulate(known)]


def _categories(records: Records) -> tuple[NDArray[np.float32] | None, Notes]:
    """A column for each listed value of each category, which is 1 where it holds; and notes."""
    data, notes = records.data, []
    if not (data.categories or data.events):
        return None, ()
    columns = [np.zeros((records.starts[-1], 0), bool)]
    for name, listed in (data.categories or {}).items():
        codes = _fill(records.columns[name], records.columns[name] == BLANK, records)
        columns.append(codes[:, None] == np.arange(len(listed)))
        if (unlisted := codes == UNLISTED).any():
            notes.append(
                str(
                    records.error(
                        int(unlisted.argmax()),
                        name,
                        "has a value that data.categories lacks, and counts as none of them",
                    )
                )
            )
    return np.hstack(columns, dtype=np.float32), tuple(notes)


def _regimes(records: Records) -> tuple[NDArray[np.int64], NDArray[np.bool_], tuple[str, ...]]:
    """Each row's regime, whether it was filled in from the row before, and notes."""
    settings, notes, filled = [], [], np.zeros(records.starts[-1], bool)
    for name in records.data.regime:
        binned = name in records.data.bins
        values = records.columns[name]
        if (gaps := np.isnan(values) if binned else values == 0).any():
            records.refuse(_fill(gaps, gaps, records), name, "has no regime on its first row")
            values, filled = _fill(values, gaps, records), filled | gaps
            notes.append(f"filled {gaps.sum():,} gaps in {name!r} with the regime before")
        settings.append(values)
    return regime_codes(settings, records.data, int(records.starts[-1])), filled, tuple(notes)


def _switches_often(regime: NDArray[np.int64], filled: NDArray[np.bool_]) -> bool:
    """Not true of a record that names its regime only when it changes."""
    switches = (np.diff(regime) != 0)[~filled[1:] & ~filled[:-1]]
    return bool(len(switches) / 10 < switches.sum() < len(switches))


def _sensors(records: Records) -> NDArray[np.float64]:
    for name in records.data.features:
        is_needed = records.role == "train" and name not in (records.data.optional or ())
        if is_needed and np.isnan(records.columns[name]).all():
            raise InputError(
                f"{records.where(0, name)}: no row has a reading; leave it out of data.features, "
                "or list it in data.optional if other sites have it"
            )
    return np.stack([records.columns.pop(name) for name in records.data.features], axis=1)


def _gap_notes(assets: list[Asset], data: Data) -> list[str]:
    gaps, unread = np.zeros((2, len(data.features)), np.int64)
    rows = sum(map(len, assets))
    for asset in assets:
        if asset.gaps is not None:
            gaps += asset.gaps.sum(axis=0)
            unread += np.isnan(asset.sensors).sum(axis=0)
    lacking = unread == rows
    notes = [f"no row has a reading of {data.features[column]!r}" for column in np.flatnonzero(lacking)]
    for counts, note in (
        (gaps - unread, "filled {:,} gaps with the reading before ({})"),
        (unread * ~lacking, "left {:,} gaps empty, as they come before an asset's first reading ({})"),
    ):
        if most := sorted(np.flatnonzero(counts), key=lambda column: -counts[column]):
            listed = [f"{counts[column]:,} in {data.features[column]!r}" for column in most]
            if len(listed) > 5:
                listed[5:] = ["..."]
            notes.append(note.format(counts.sum(), ", ".join(listed)))
    return notes
