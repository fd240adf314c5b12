"""NASA's C-MAPSS turbofan engines, with each of the four subsets as one client."""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.rul.data.public import PublicData
from securefed.rul.data.regimes import regime_codes
from securefed.rul.fleet import Asset, Federation, Fleet
from securefed.rul.plan import Data, Plan

SOURCE = PublicData(
    "cmapss",
    "CMAPSSData.zip",
    "74bef434a34db25c7bf72e668ea4cd52afe5f2cf8e44367c55a82bfd91a5a34f",
    (
        "https://zenodo.org/records/15346912/files/CMAPSSData.zip?download=1",
        "https://data.nasa.gov/docs/legacy/CMAPSSData.zip",
    ),
)
SENSORS = tuple(f"sensor_{number}" for number in range(1, 22))
COLUMNS = ("unit", "cycle", "setting_1", "setting_2", "setting_3", *SENSORS)
DATA = {
    "asset": "unit",
    "time": "cycle",
    "horizon": 130,
    "features": SENSORS,
    "regime": ["setting_1"],
    "bins": {"setting_1": [5, 15, 22.5, 30, 38.5]},  # between the altitudes 0, 10, 20, 25, 35 and 42
    "ends_in_failure": True,
    "credit": "C-MAPSS engine simulations by Saxena et al. (2008), NASA Prognostics Center of Excellence",
}
PUBLISHED_SIZES = {"FD001": 100, "FD002": 260, "FD003": 100, "FD004": 249}
MAX_FILE_BYTES = 2**26  # six times NASA's largest


def load(data: Path | None = None, subset: str | None = None) -> Federation:
    """All four subsets, or those named in `subset`, with commas between."""
    asked = set(PUBLISHED_SIZES) if subset is None else {name.strip().upper() for name in subset.split(",")}
    if not asked <= set(PUBLISHED_SIZES):
        raise InputError(f"subset: turbofan has {', '.join(PUBLISHED_SIZES)} (got {subset!r})")
    names = sorted(asked)
    clients = [{"name": name, "group": name} for name in names]
    plan = Plan.parse({"name": "turbofan", "data": DATA, "clients": clients})
    place = SOURCE.locate(data)
    fleets = {name: _fleet(place, name, plan.data) for name in names}
    return Federation(plan, fleets, sum(PUBLISHED_SIZES[name] for name in names))


def _fleet(place: Path, subset: str, data: Data) -> Fleet:
    train, test = (_engines(place, f"{role}_{subset}.txt", data) for role in ("train", "test"))
    truth = _numbers(place, f"RUL_{subset}.txt", 1)[:, 0]
    if len(truth) != len(test):
        raise InputError(f"{place}: RUL_{subset}.txt has {len(truth)} labels for {len(test)} test engines")
    for engine, rul in zip(test, truth, strict=True):
        engine.rul[-1] = rul
    return Fleet([replace(engine, rul=engine.age[-1] - engine.age) for engine in train], test)


def _engines(place: Path, name: str, data: Data) -> list[Asset]:
    """The engines of one file, without labels."""
    table = _numbers(place, name, len(COLUMNS))
    units, cycles = table[:, 0].astype(np.int64), table[:, 1].astype(np.int64)
    step = np.diff(units)
    if (out_of_order := (step < 0) | ((step == 0) & (np.diff(cycles) <= 0))).any():
        raise InputError(f"{place}: {name}, row {out_of_order.argmax() + 2}: not in NASA's order")
    regime = regime_codes([table[:, 2]], data, len(table))
    sensors = np.ascontiguousarray(table[:, -len(SENSORS) :])
    starts = np.flatnonzero(np.r_[True, step > 0])
    return [
        Asset(
            name=str(units[start]),
            stamps=cycles[start:end],
            age=table[start:end, 1] - cycles[start],
            sensors=sensors[start:end],
            regime=regime[start:end],
            rul=np.full(end - start, np.nan),
        )
        for start, end in zip(starts, [*starts[1:], len(table)], strict=True)
    ]


def _numbers(place: Path, name: str, width: int) -> NDArray[np.float64]:
    try:
        lines = _content(place, name).splitlines()
        table = np.loadtxt(lines, ndmin=2, comments=None) if any(lines) else np.empty((0, 0))
    except FileNotFoundError, KeyError:
        raise InputError(f"{place} has no {name}: unpack {SOURCE.urls[0]} there") from None
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{place}: {name}: {error}") from None
    if table.shape[1] != width or not np.isfinite(table).all():
        raise InputError(f"{place}: {name} should have {width} finite numbers on each row")
    return table


def _content(place: Path, name: str) -> str:
    if place.is_dir():
        with (place / name).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    else:
        with zipfile.ZipFile(place) as archive:
            members = {Path(member).name: member for member in archive.namelist()}
            with archive.open(members[name]) as packed:
                content = packed.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"larger than {MAX_FILE_BYTES:,} bytes, so not NASA's file")
    return content.decode("utf-8-sig")
