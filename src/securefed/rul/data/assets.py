"""A user's rows as assets. An asset's arrays depend on its own rows and the plan, and on nothing else."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.rul.data import turbofan
from securefed.rul.data.gaps import fill_gaps
from securefed.rul.data.leaks import leaking_features
from securefed.rul.data.names import LABEL, key
from securefed.rul.data.records import Records, Role
from securefed.rul.data.regimes import regime_codes
from securefed.rul.data.sources import tables
from securefed.rul.data.timestamps import MICROSECONDS
from securefed.rul.fleet import Asset
from securefed.rul.plan import Data

type Source = str | Path | pd.DataFrame


def read_assets(source: Source, data: Data, *, role: Role) -> tuple[list[Asset], tuple[str, ...]]:
    """The assets of a file, a folder or a DataFrame in the order of their names, and notes for their owner.

    Training assets have `rul` on every row, test assets where the source gives it, and others nowhere. Where
    some test assets are still running, all of them have it on every row.
    """
    return to_assets(read_records(source, data, role))


def read_records(
    source: Source, data: Data, role: Role, *, listed: bool | None = None, title: str = "the DataFrame"
) -> Records:
    """The columns of `source` that the plan's `data` table names, checked and sorted for this `role`.

    `listed` says whether the plan itself lists the features. `title` names a DataFrame in errors.
    """
    _check_plan(data, role)
    if not isinstance(source, str | Path | pd.DataFrame):
        raise InputError(f"{title} should be a path or a DataFrame, not {type(source).__name__}")
    source = Path(source) if isinstance(source, str) else source
    wanted = set(map(key, (data.asset, data.time, *data.regime, *data.features)))
    nasa = turbofan.COLUMNS if data.features and wanted <= set(map(key, turbofan.COLUMNS)) else ()
    folder = isinstance(source, Path) and source.is_dir()
    listed = bool(data.features) if listed is None else listed
    return Records(tables(source, wanted, nasa, title), data, role, folder=folder, listed=listed)


def to_assets(records: Records) -> tuple[list[Asset], tuple[str, ...]]:
    """The assets in `records`, and notes for their owner.

    A training feature that gives the label away is refused. A test asset is left out if it has no label, and
    no column says whether it failed.
    """
    assets, notes = unchecked_assets(records)
    if records.role == "train":
        for feature, what in leaking_features(assets).items():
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
        if not all(asset.failed for asset in scored):
            scored = [_on_every_row(asset) for asset in scored]
        return scored, notes
    return assets, notes


def _on_every_row(asset: Asset) -> Asset:
    """Running assets are scored on every row, so failed ones must be too, or failures would seem rarer."""
    labelled = ~np.isnan(asset.rul)
    if labelled.all():
        return asset
    rul = (asset.age + asset.rul)[labelled][-1] - asset.age
    return replace(asset, rul=np.where(labelled, asset.rul, rul.clip(0)), sampled=labelled)


def unchecked_assets(records: Records) -> tuple[list[Asset], tuple[str, ...]]:
    """Like `to_assets`, but every asset is kept, and no feature is refused for giving the label away."""
    starts, ends = records.starts[:-1], records.starts[1:]
    stamps, age = _time(records)
    failed = _failed(records, age)
    rul = np.repeat(age[ends - 1], ends - starts) - age
    if records.role == "predict":
        rul[:] = np.nan
    elif records.role == "test":
        # A label is exact. Without any, the record is its own truth or bound, if a column says which.
        labels, column = records.columns[LABEL], records.data.failed
        labelled = np.logical_or.reduceat(~np.isnan(labels), starts)
        flagged = ~np.isnan(records.columns[column][ends - 1]) if column else False
        rul = np.where(np.repeat(~labelled & flagged, ends - starts), rul, labels)
        failed |= labelled
    regime, filled, notes = _regimes(records)
    sensors = _sensors(records)
    assets = [
        Asset(name, stamps[rows], age[rows], sensors[rows], regime[rows], rul[rows], has_failed)
        for name, rows, has_failed in zip(
            records.names, map(slice, starts, ends, strict=True), failed.tolist(), strict=True
        )
    ]
    if records.role == "predict" and filled.any():
        for rows in map(slice, starts, ends, strict=True):
            if _switches_often(regime[rows], filled[rows]):
                # The regime before is then a poor guess, and a reading in the wrong one is worse than none.
                sensors[rows][filled[rows]] = np.nan
    assets = [fill_gaps(asset, np.isnan(asset.sensors)) for asset in assets]
    notes = (*records.notes, *notes, *_gap_notes(assets, records.data))
    if records.role == "train" and not failed.all():
        notes += (
            f"{(~failed).sum():,} of {len(failed):,} assets are still running, and teach a lower bound",
        )
    return assets, notes


def _check_plan(data: Data, role: Role) -> None:
    if role == "train" and bool(data.ends_in_failure) == bool(data.failed):
        raise InputError(
            "data: give either ends_in_failure = true, if every training asset ran until it failed, "
            'or failed = "<column>"'
        )
    parts = {"asset": [data.asset], "time": [data.time], "failed": [data.failed or ""]}
    # A measured setting may serve both as a regime and as a feature.
    labelled = [name for name in data.regime if name not in data.bins]
    for others in ({"regime": labelled, "features": list(data.features)}, {"regime": list(data.regime)}):
        seen = {LABEL: "the label"}
        for part, names in (parts | others).items():
            for name in filter(None, names):
                if key(name) in seen:
                    raise InputError(f"data.{part}: {name!r} is already {seen[key(name)]}")
                seen[key(name)] = f"in data.{part}"


def _time(records: Records) -> tuple[NDArray[Any], NDArray[np.float64]]:
    stamps = records.columns[records.data.time]
    since_first = stamps - np.repeat(stamps[records.starts[:-1]], np.diff(records.starts))
    if stamps.dtype.kind == "M":
        return stamps, since_first.astype(np.int64) / MICROSECONDS[str(records.data.time_unit)]
    whole = (np.abs(stamps) < 2**53).all() and (stamps == np.floor(stamps)).all()
    return stamps.astype(np.int64) if whole else stamps, since_first


def _failed(records: Records, age: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For each asset, whether its last row is its failure."""
    column, starts, lengths = records.data.failed, records.starts[:-1], np.diff(records.starts)
    last = starts + lengths - 1
    failed = np.full(len(starts), records.role == "train")
    if column:
        flags = records.columns[column] == 1
        failed, marked = flags[last], np.add.reduceat(flags, starts, dtype=np.int64)
        unclear = (marked > failed) & (marked < lengths)
        cause = "has rows after its failure: mark its last row or all of them, and rename it after a repair"
        records.refuse(flags & np.repeat(unclear, lengths), column, cause)
    if records.role == "train":
        bad = np.zeros(len(age), bool)
        bad[last] = failed & (lengths == 1)
        records.refuse(bad, records.data.asset, "would have failed on its only row")
        # Some count the last row as one step from failure.
        bad[last] = failed & (records.columns[LABEL][last] > 1.001 * (age[last] - age[last - 1]))
        records.refuse(bad, LABEL, "has life left on its last row, where a training asset fails")
    return failed


def _fill(values: NDArray[Any], gaps: NDArray[np.bool_], records: Records) -> NDArray[Any]:
    """Each gap with the asset's last value before it."""
    known = np.where(gaps, 0, np.arange(len(values)))
    known[records.starts[:-1]] = records.starts[:-1]
    return values[np.maximum.accumulate(known)]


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
        if records.role == "train" and np.isnan(records.columns[name]).all():
            raise InputError(f"{records.where(0, name)}: no row has a reading; leave it out of data.features")
    return np.stack([records.columns.pop(name) for name in records.data.features], axis=1)


def _gap_notes(assets: list[Asset], data: Data) -> list[str]:
    gaps, unread = np.zeros((2, len(data.features)), np.int64)
    for asset in assets:
        if asset.gaps is not None:
            gaps += asset.gaps.sum(axis=0)
            unread += np.isnan(asset.sensors).sum(axis=0)
    notes = []
    for counts, note in (
        (gaps - unread, "filled {:,} gaps with the reading before ({})"),
        (unread, "left {:,} gaps empty, as they come before an asset's first reading ({})"),
    ):
        if most := sorted(np.flatnonzero(counts), key=lambda column: -counts[column]):
            listed = [f"{counts[column]:,} in {data.features[column]!r}" for column in most]
            if len(listed) > 5:
                listed[5:] = ["..."]
            notes.append(note.format(counts.sum(), ", ".join(listed)))
    return notes
