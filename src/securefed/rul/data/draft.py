"""A first plan, drafted from the clients' files."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from securefed.errors import InputError
from securefed.rul.data import cells, guess
from securefed.rul.data.assets import read_assets, read_records, unchecked_assets
from securefed.rul.data.leaks import leaking_features
from securefed.rul.data.names import LABEL, key, label_key, names_a_label, natural
from securefed.rul.data.sources import tables
from securefed.rul.data.table import Sheet
from securefed.rul.data.timestamps import holds_timestamps
from securefed.rul.fleet import Asset
from securefed.rul.plan import Data, Plan

HEADING = """\
# Every client and the coordinator will see this plan, all but its file paths. The values that the
# line `drafted` names came from your data, and epsilon does not cover them. Check that you are willing
# to publish them, or put in values that are public already. Then delete that line: until you do,
# `securefed run` works, but `serve` and `join` refuse the plan.
drafted = {drafted}

"""
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Draft:
    """The outcome of `draft_plan`."""

    plan: Plan
    text: str  # the plan file
    notes: tuple[str, ...]  # what was guessed, and what the plan will make public


def draft_plan(
    paths: Sequence[str | Path],
    out: str | Path = "plan.toml",
    *,
    asset: str | None = None,
    time: str | None = None,
    failed: str | None = None,
    time_unit: str | None = None,
    horizon: float | None = None,
    epsilon: float | None = None,
) -> Draft:
    """Write a plan with one client for each of `paths` to the new file `out`. What is not given is guessed.

    The plan's `drafted` names the values that came from the data, and must be deleted to deploy it.

    Args:
        paths: for each client a table, a folder with a table for each asset, or a folder that holds `train`
            and `test`.
        out: the plan file to write, which must not exist.
        asset: the column that names the asset.
        time: the column with each row's time.
        failed: the column that says which assets failed, if some still run.
        time_unit: for a column of timestamps, the unit of the horizon: seconds, minutes, hours or days.
        horizon: the longest remaining life to predict, in the time column's unit or in `time_unit`.
        epsilon: turns differential privacy on, with this budget.
    """
    out = Path(out)
    if out.exists():
        raise InputError(f"{out} exists: move it, or name another file with --out")
    if not paths or isinstance(paths, str | Path):
        raise InputError("give a list of paths, with a file or a folder for each client")
    trains = [_training_data(Path(path)) for path in paths]
    notes: list[str] = []
    data = _columns(trains, notes, asset=asset, time=time, failed=failed, time_unit=time_unit)
    fleets = [unchecked_assets(read_records(train, _checked(data), "train"))[0] for train in trains]
    assets = _settle_features(data, fleets, notes)

    lives = [one.age[-1] for one in assets if one.failed]
    if not lives:
        raise InputError(f"column {data['failed']!r} marks no asset as failed, so there is no life to learn")
    short, typical, long = np.percentile(lives, [10, 50, 90])
    by_fraction = long > 5 * short
    data["horizon"] = _round_up(long if by_fraction else 0.65 * typical) if horizon is None else horizon
    size = max(_one_digit(len(assets), round), _one_digit(max(map(len, fleets)), math.ceil))
    clients = [
        {"name": name, "train": _relative(train, out), **_test_data(train, _checked(data), out, notes)}
        for name, train in zip(_client_names(trains), trains, strict=True)
    ]
    content: dict[str, Any] = {"format": 1, "name": "federation" if out.stem == "plan" else out.stem}
    content["data"] = data
    if by_fraction:
        content["training"] = {"target": "fraction"}
        notes.append("lives differ more than fivefold, so the model learns the share of life that is left")
    if len(clients) == 2:
        content["aggregation"] = {"colluders": 0}
        notes.append("with two clients colluders is 0, and each can work out the other's updates")
    if len(clients) == 1:
        notes.append("one client is no federation: add [[clients]], or run with --strategy local")
    drafted = [f"data.{name}" for name in ("features", "regime", "bins") if name in data]
    if horizon is None:
        drafted.append("data.horizon")
    if by_fraction:
        drafted.append("training.target")
    if epsilon is None:
        content["assets"] = size
        drafted.append("assets")
    else:
        content["privacy"] = {"epsilon": epsilon, "assets": size}
        drafted.append("privacy.assets")
    plan = Plan.parse(content | {"drafted": drafted, "clients": clients})
    heading = HEADING.format(drafted=json.dumps(drafted))
    text = "\n[[clients]]\n".join([heading + tomli_w.dumps(content), *map(tomli_w.dumps, clients)])
    if epsilon is None:
        text += "\n# For differential privacy:\n# [privacy]\n# epsilon = 3\n"
    public = [f"horizon = {data['horizon']:g}", f"assets = {size}"]
    if "bins" in data:
        public.append("the bin edges")
    notes.append(
        f"the plan will be published, with the column names, {', '.join(public)}: "
        "check them, and delete the line `drafted` before you deploy it"
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"{out}: {error.strerror}") from None
    return Draft(plan, text, tuple(notes))


def _checked(data: dict[str, Any]) -> Data:
    return Plan.parse({"data": {"horizon": 1} | data, "clients": [{"name": "any"}]}).data


def _columns(trains: Sequence[Path], notes: list[str], **given: str | None) -> dict[str, Any]:
    """The `[data]` table, as far as the first file of each client shows it."""
    wanted = {key(name) for name in (given["asset"], given["time"]) if name}
    first, *others = (next(tables(train, wanted)) for train in trains)
    names = [name for name in first.names if key(name) not in ("", LABEL)]
    if all(train.is_dir() for train in trains):
        asset = given["asset"] or guess.named(names, guess.ASSET) or "asset"
    elif not (asset := given["asset"] or guess.asset_column(first, names) or ""):
        raise first.header_error("no column looks like the asset's name: give it with --asset")
    names = [name for name in names if key(name) != key(asset)]
    if not (time := given["time"] or guess.time_column(first, names, asset)):
        raise first.header_error("no column looks like the time: give it with --time")
    data: dict[str, Any] = {"asset": asset, "time": time}
    notes.append(
        f"assets are named by {repr(asset) if asset in first else 'their files'}, and timed by {time!r}"
    )
    if given["time_unit"] or holds_timestamps(first, time):
        data["time_unit"] = given["time_unit"] or "hours"

    if failed := given["failed"] or _failed_column(first, names):
        data["failed"] = failed
        notes.append(f"column {failed!r} says which assets failed")
    else:
        data["ends_in_failure"] = True
        notes.append("every asset is taken to fail on its last row: if some still run, use --failed")

    data["features"] = []
    for name in sorted(names, key=natural):
        if key(name) in (key(time), key(failed or "")):
            continue
        if names_a_label(name):
            notes.append(f"left out {name!r}: it is a label")
        elif lacking := next((table for table in others if name not in table), None):
            notes.append(f"left out {name!r}: {lacking.source} does not have it")
        elif guess.named([name], guess.REGIME) and len(cells.labels(first, name)[1]) <= guess.MAX_REGIMES:
            data.setdefault("regime", []).append(name)
        elif cells.share_of_numbers(first, name) < 0.5:
            notes.append(
                f"left out {name!r}: it is not numbers; if it is an operating condition, add it to regime"
            )
        else:
            data["features"].append(name)
    if not data["features"]:
        raise first.header_error("no column holds a sensor's numbers at every client")
    return data


def _failed_column(table: Sheet, names: Sequence[str]) -> str | None:
    if failed := guess.named(names, guess.FAILED):
        return failed
    if not (status := guess.named(names, guess.STILL_RUNNING)):
        return None
    if "failed" in map(label_key, cells.labels(table, status)[1]):
        return status
    raise table.header_error(
        f"column {status!r} may mark assets that still run: with --failed, name a column that is 1 for a "
        "failure, or rename this one"
    )


def _settle_features(data: dict[str, Any], fleets: Sequence[list[Asset]], notes: list[str]) -> list[Asset]:
    """Drop the features that are labels, and make a regime of one that is a setting. Returns all assets."""
    leaks = {index: what for fleet in fleets for index, what in leaking_features(fleet).items()}
    notes += [f"left out {data['features'][index]!r}: it is {what}" for index, what in leaks.items()]
    kept = [index for index in range(len(data["features"])) if index not in leaks]
    if not kept:
        raise InputError(f"every sensor column gives the label away: {data['features'][0]!r} is {leaks[0]}")
    data["features"] = [data["features"][index] for index in kept]
    assets = [asset for fleet in fleets for asset in fleet]
    early = [replace(asset, sensors=asset.sensors[:200, kept]) for asset in assets[:: len(assets) // 200 + 1]]
    if "regime" not in data and (setting := guess.regime_column(early)):
        name = data["features"].pop(setting[0])
        data |= {"regime": [name], "bins": {name: setting[1]}}
        notes.append(f"{name!r} jumps between {len(setting[1]) + 1} levels, which are taken as regimes")
    return assets


def _training_data(path: Path) -> Path:
    if path.is_dir():
        inside = [entry for entry in path.iterdir() if _TRAIN.fullmatch(entry.stem)]
        if len(inside) == 1:
            return inside[0]
    return path


def _test_data(train: Path, data: Data, out: Path, notes: list[str]) -> dict[str, str]:
    """The `test` key, if a file of that name lies beside the training data and can be scored."""
    test = train.parent / _TRAIN.sub("test", train.name)
    if test == train or not test.exists():
        return {}
    try:
        read_assets(test, data, role="test")
    except InputError as error:
        notes.append(f"left out a test file: {error}")
        return {}
    return {"test": _relative(test, out)}


def _client_names(trains: Sequence[Path]) -> list[str]:
    paths = [train.resolve() for train in trains]
    if len(set(paths)) < len(paths):
        raise InputError("a path is given twice, and each client needs its own data")
    stems = [_TRAIN.sub("", path.name if path.is_dir() else path.stem).strip("-_ .") for path in paths]
    for names in (stems, [path.parent.name for path in paths]):
        if all(names) and len({name[:60].casefold() for name in names}) == len(names):
            return [name[:60] for name in names]
    return [f"client-{number + 1}" for number in range(len(paths))]


def _relative(path: Path, out: Path) -> str:
    return Path(os.path.relpath(path.resolve(), out.resolve().parent)).as_posix()


def _one_digit(count: int, rounding: Any) -> int:
    step = max(10, 10 ** (len(str(count)) - 1))
    return int(rounding(count / step) * step)


def _round_up(value: float) -> float:
    """The next round number. A horizon that is too short loses more than one that is too long."""
    power = math.floor(math.log10(value))
    options = (float(f"{digits}e{power}") for digits in (1, 1.5, 2, 3, 4, 5, 7, 10, 15))
    above = next(option for option in options if option >= value)
    return int(above) if above.is_integer() else above
