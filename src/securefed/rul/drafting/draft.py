"""A first plan, drafted from the clients' files."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from securefed.errors import InputError
from securefed.rul.adequacy import other_time_unit
from securefed.rul.data.assets import read_assets, read_records, unchecked_assets
from securefed.rul.data.leaks import leaking_features
from securefed.rul.drafting.ages import time_is_age
from securefed.rul.drafting.clocks import EARLY
from securefed.rul.drafting.columns import draft_columns
from securefed.rul.drafting.given import Given
from securefed.rul.drafting.inputs import regime_column
from securefed.rul.drafting.sites import Site, find_sites, test_beside
from securefed.rul.fleet import Asset, lives_of
from securefed.rul.plan import Data, Plan

HEADING = """\
# Every client and the coordinator will see this plan, all but its paths and forms. The values that the
# line `drafted` names came from your data, and epsilon does not cover them. Check that you are willing
# to publish them, or put in values that are public already. Then delete that line: until you do,
# `securefed run` works, but `serve` and `join` refuse the plan.
drafted = {drafted}

"""
FROM_THE_DATA = (  # keys of [data]
    *("features", "regime", "bins", "categories", "events", "optional"),
    *("failed_when", "age", "late_starts", "changes_only"),
)
PUBLISHED = {"bins": "the bin edges", "categories": "the categories", "events": "the event codes"}


@dataclass(frozen=True)
class Draft:
    """The outcome of `draft_plan`."""

    plan: Plan
    text: str  # the plan file
    notes: tuple[str, ...]  # what was guessed, and what the plan will make public


def draft_plan(paths: Sequence[str | Path], out: str | Path = "plan.toml", **options: Any) -> Draft:
    """Write a plan with one client for each of `paths` to the new file `out`. What is not given is guessed.

    Where the values leave doubt, an `InputError` names the option that settles it. The plan's `drafted` names
    the values that came from the data, and must be deleted to deploy it.

    Args:
        paths: for each client a table, a folder with a table for each asset, or a folder that holds its
            readings and its other tables.
        out: the plan file to write, which must not exist.
        options: those of `securefed init`, such as `time`, `failed` and `epsilon`. `Given` defines each.
    """
    out = Path(out)
    if out.exists():
        raise InputError(f"{out} exists: move it, or name another file with --out")
    if not paths or isinstance(paths, str | Path):
        raise InputError("give a list of paths, with a file or a folder for each client")
    if strays := set(options) - {field.name for field in fields(Given)}:
        raise InputError(f"draft_plan has no option {min(strays)!r}")
    given, notes = Given(**{name: value for name, value in options.items() if value is not None}), list[str]()
    sites = find_sites(list(map(Path, paths)), given, notes)
    data, fleets = draft_columns(sites, given, notes), {}
    for site in sites:
        records = read_records(
            site.train, _checked(data), "train", beside=site.beside, spelling=site.spelling
        )
        fleets[site.name] = unchecked_assets(records)[0]
        notes += [f"{site.name}: {note}" for note in records.notes]
    if "time_unit" not in data and (doubt := other_time_unit(fleets, settled=given.time_scale)):
        raise InputError(doubt)
    lives = _settle_ages(data, fleets, given, notes)
    _settle_features(data, fleets, notes)
    sizes = list(map(len, fleets.values()))
    by_fraction = _settle_horizon(data, lives, sum(sizes), given)
    size = max(_one_digit(sum(sizes), round), _one_digit(max(sizes), math.ceil))
    clients = [_client(site, _checked(data), out, notes) for site in sites]

    name = "federation" if out.stem == "plan" else out.stem
    content: dict[str, Any] = {"format": 1, "name": name, "data": data}
    drafted = [f"data.{part}" for part in FROM_THE_DATA if part in data]
    if given.horizon is None:
        drafted.append("data.horizon")
    if by_fraction:
        content["training"] = {"target": "fraction"}
        drafted.append("training.target")
        notes.append("lives differ more than fivefold, so the model learns the share of life that is left")
    if len(clients) == 2:
        content["aggregation"] = {"colluders": 0}
        notes.append("with two clients colluders is 0, and each can work out the other's updates")
    if len(clients) == 1:
        notes.append("one client is no federation: add [[clients]], or run with --strategy local")
    if any(site.spelling.form.until for site in sites):
        drafted.append("clients.form.until")
    if given.epsilon is None:
        content["assets"] = size
        drafted.append("assets")
    else:
        content["privacy"] = {"epsilon": given.epsilon, "assets": size}
        drafted.append("privacy.assets")
    plan = Plan.parse(content | {"drafted": drafted, "clients": clients})
    text = HEADING.format(drafted=json.dumps(drafted)) + tomli_w.dumps(content)
    text += "".join(map(_client_text, clients))
    if given.epsilon is None:
        text += "\n# For differential privacy:\n# [privacy]\n# epsilon = 3\n"
    public = [f"horizon = {data['horizon']:g}", f"assets = {size}"]
    public += [words for part, words in PUBLISHED.items() if part in data]
    notes.append(
        f"the plan will be published, with the column names, {', '.join(public)}: check them, "
        "and delete the line `drafted` before you deploy it"
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"{out}: {error.strerror}") from None
    return Draft(plan, text, tuple(dict.fromkeys(notes)))


def _checked(data: dict[str, Any]) -> Data:
    """Until the horizon is known, it is so long that no failure comes too late to count."""
    return Plan.parse({"data": {"horizon": 1e30} | data, "clients": [{"name": "any"}]}).data


def _settle_ages(
    data: dict[str, Any], fleets: Mapping[str, list[Asset]], given: Given, notes: list[str]
) -> list[tuple[float, bool]]:
    """Say in `data` whether records start in mid-life. Gives each life's length, and whether it failed."""
    is_open = not (given.whole_histories or data.keys() & {"age", "time_unit", "count_rows"})
    is_age = is_open and time_is_age(data["time"], fleets, given.time_scale)
    lives, starts = [], []
    for name, fleet in fleets.items():
        for asset in fleet:
            for number, life in enumerate(asset.lives):
                is_unseen = is_age and not (number or life.age[0])  # The lives were read without the age.
                unseen = life.stamps[0] * given.time_scale.get(name, 1) if is_unseen else 0
                lives.append((life.life + unseen, life.failed))
                starts.append(life.age[0])
    if is_age:
        data["age"] = data["time"]
        notes.append(
            f"{data['time']!r} is taken as the age, so some records start in mid-life: if not, "
            "use --whole-histories"
        )
    elif "age" not in data and (late := sum(np.array(starts) > EARLY * np.median(lives, axis=0)[0])):
        data["late_starts"] = True
        notes.append(
            f"{late:,} lives began well before their first reading, so the model learns to judge such records"
        )
    return lives


def _settle_horizon(data: dict[str, Any], lives: list[tuple[float, bool]], assets: int, given: Given) -> bool:
    """Put the horizon into `data`. Gives whether lives differ so much that their share should be learnt."""
    failed = [length for length, has_failed in lives if has_failed and length > 0]
    if not failed:
        where = f"column {data['failed']!r}" if "failed" in data else "the data"
        raise InputError(
            f"{where} marks no asset as failed after its first row, so there is no life to learn"
        )
    short, typical, long = np.percentile(failed, [10, 50, 90])
    # Where most assets outlive their records or are repaired, short lives are only chance.
    by_fraction = bool(long > 5 * short) and 2 * len(failed) > len(lives) == assets
    data["horizon"] = (
        _round_up(long if by_fraction else 0.65 * typical) if given.horizon is None else given.horizon
    )
    return by_fraction


def _settle_features(data: dict[str, Any], fleets: Mapping[str, list[Asset]], notes: list[str]) -> None:
    """Drop the features that are labels, and make a regime of one that is a setting."""
    names = data["features"]
    leaks = {
        index: what for fleet in fleets.values() for index, what in leaking_features(lives_of(fleet)).items()
    }
    notes += [f"left out {names[index]!r}: it is {what}" for index, what in leaks.items()]
    if len(leaks) == len(names):
        raise InputError(f"every sensor column gives the label away: {names[0]!r} is {leaks[0]}")
    data["features"] = [name for index, name in enumerate(names) if index not in leaks]
    if optional := [name for name in data.pop("optional", ()) if name in data["features"]]:
        data["optional"] = optional
    kept = [index for index, name in enumerate(names) if name in data["features"] and name not in optional]
    assets = [asset for fleet in fleets.values() for asset in fleet]
    early = [replace(asset, sensors=asset.sensors[:200, kept]) for asset in assets[:: len(assets) // 200 + 1]]
    if "regime" not in data and kept and (setting := regime_column(early)):
        data["features"].remove(name := names[kept[setting[0]]])
        data |= {"regime": [name], "bins": {name: setting[1]}}
        notes.append(f"{name!r} jumps between {len(setting[1]) + 1} levels, which are taken as regimes")


def _client(site: Site, data: Data, out: Path, notes: list[str]) -> dict[str, Any]:
    """The site's entry, with a test file if one lies beside the training data and can be scored."""
    paths, form = {"train": site.train}, site.spelling.settled_form()
    if (test := test_beside(site.train)) != site.train and test.exists():
        try:
            read_assets(test, data, role="test", beside=site.beside, form=form)
            paths["test"] = test
        except InputError as error:
            notes.append(f"left out a test file: {error}")
    entry: dict[str, Any] = {"name": site.name}
    entry |= {part: _relative(path, out) for part, path in (paths | site.beside).items()}
    if declared := form.model_dump(exclude_none=True):
        entry["form"] = declared
    return entry


def _client_text(client: dict[str, Any]) -> str:
    return "\n[[clients]]\n" + tomli_w.dumps({"clients": client}).removeprefix("[clients]\n")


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
