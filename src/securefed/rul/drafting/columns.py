"""The `[data]` table, as far as the columns of the sites' tables show it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from securefed.errors import InputError
from securefed.rul.data.columns import failure_marks
from securefed.rul.data.layout import arranged
from securefed.rul.data.names import key
from securefed.rul.drafting.arrangement import asset_column, declare_compact_dates, long_format
from securefed.rul.drafting.clocks import TIME, age_column, has_closing_rows, marks_only_changes, time_columns
from securefed.rul.drafting.failures import (
    MOST_VALUES,
    check_spans,
    failure_columns,
    given_failure,
    suspects,
    tells_the_outcome,
)
from securefed.rul.drafting.given import Given
from securefed.rul.drafting.inputs import add_inputs, event_codes
from securefed.rul.drafting.sites import Site
from securefed.rul.drafting.survey import Groups, Survey, is_named
from securefed.rul.plan import Data


def draft_columns(sites: Sequence[Site], given: Given, notes: list[str]) -> dict[str, Any]:
    """Read the `sites`, fill in their forms, and give each column its part."""
    asset = _arrange(sites, given, notes)
    names = [name for site in sites for table in (*site.sheets, *site.sides.values()) for name in table.names]
    failed = given_failure(given.failed, names) if given.failed else {}
    is_limit = failed.get("failed_when", "=")[0] in "<>"
    survey = Survey(
        [site.sheets for site in sites], asset, [failed["failed"]] if failed and not is_limit else ()
    )
    data: dict[str, Any] = {"asset": asset} | time_columns(survey, given, notes)
    data |= age_column(survey, data, given) | ({"age": given.age} if given.age else {})
    named_by = repr(asset) if asset in survey.tables[0] else "their files or sheets"
    notes.insert(0, f"assets are named by {named_by}, and timed by {data['time']!r}")
    if "age" in data and not given.age:
        notes.append(f"{data['age']!r} is taken as the age: if it is not, use --whole-histories")
    for site, assets in zip(sites, survey.asset_names, strict=True):
        site.match_columns(asset, data["time"], "time_unit" in data, assets, notes)
    in_time = Groups.of(survey.asset, survey.numbers.get(data["time"]))
    surveys = [(survey, in_time)]
    if attributes := [[site.sides["attributes"]] for site in sites if "attributes" in site.sides]:
        surveys.append((beside := Survey(attributes, asset), beside.assets))

    taken = [data[part] for part in ("time", "stop", "age") if part in data]
    found = [(own, suspect) for own, groups in surveys for suspect in suspects(own, groups, taken)]
    if failed or given.ends_in_failure:
        data |= failed | ({"ends_in_failure": True} if given.ends_in_failure else {})
    elif not all("failures" in site.beside for site in sites):
        data |= failure_columns(survey, found, data, notes)
    if "stop" in data:
        check_spans(survey, data, given)
    if "failed" in data and not is_limit:
        taken.append(data["failed"])
    leaks = [own.name for _, own in found if own.is_final or own.is_clear] + _outcomes(
        survey, in_time, data, taken
    )
    notes += [
        f"left out {name!r}: it tells which assets failed"
        for name in leaks
        if key(name) not in map(key, taken)
    ]
    data |= {name: value for name in ("downtime", "component") if (value := getattr(given, name))}
    if not given.component and any("failures" in site.beside for site in sites):
        notes.append(
            "every failure and every repair starts a new life: to count one part's alone, use --component"
        )

    data["features"] = []
    for name in given.regime:
        if not any(key(name) in map(key, own.names) for own, _ in surveys):
            survey.find(name)
    for own, _ in surveys:
        add_inputs(own, len(sites), data, [*taken, *leaks], given, notes, are_attributes=own is not survey)
        taken += own.names
    if not data["features"]:
        raise survey.tables[0].header_error("no column holds a sensor's numbers")
    if events := [site.sides["events"] for site in sites if "events" in site.sides]:
        data.setdefault("events", {}).update(event_codes(events, data))
    _settle_changes(sites, survey, in_time, data, given, notes)
    for site in sites:
        site.sheets, site.sides = [], {}
    return data


def _arrange(sites: Sequence[Site], given: Given, notes: list[str]) -> str:
    """Read each site's tables, with a row for each reading time. Gives the column that names the asset."""
    for site in sites:
        site.read({key(name) for name in (given.asset, given.time) if name}, notes)
    in_one_table = [site.sheets[0] for site in sites if not site.sheets[0].part]
    asset = given.asset or asset_column((in_one_table or sites[0].sheets)[0])
    for table in in_one_table:
        table.place(asset)
    for site in sites:
        site.sheets = [arranged(table, asset, None) for table in site.sheets]
        declare_compact_dates(site, asset, notes)
        site.declare(long=None)
        if long := long_format(site.sheets, asset, given):
            site.declare(long=long[1:])
            site.sheets = [arranged(table, asset, long[0]) for table in site.sheets]
            notes.append(
                f"the rows are in long format: {long[1]!r} names the sensor, and {long[2]!r} has its reading"
            )
    if given.long and not any(site.spelling.form.long for site in sites):
        for name in given.long:
            sites[0].sheets[0].place(name)
    units: dict[str, tuple[str, str]] = {}
    for site in sites:
        for table in site.sheets:
            for name, unit in table.units.items():
                first, source = units.setdefault(name, (unit, table.source))
                is_scaled = bool(given.time_scale) and (name == key(given.time or "") or is_named(name, TIME))
                if first and unit and first.casefold() != unit.casefold() and not is_scaled:
                    raise InputError(
                        f"{name!r} is in {first} in {source}, and in {unit} in {table.source}: convert one, "
                        "or for the time give --time-scale"
                    )
    return asset


def _outcomes(survey: Survey, in_time: Groups, data: dict[str, Any], taken: list[str]) -> list[str]:
    """The columns with one value an asset, which differs between those that failed and the others."""
    if (
        "failed" not in data
        or not all(data["failed"] in table for table in survey.tables)
        or data["failed"] not in taken
    ):
        return []
    plan = Data.parse(
        {name: data.get(name) for name in ("asset", "time", "failed", "failed_when")} | {"horizon": 1}
    )
    failed = in_time.reduce(
        np.logical_or, np.concatenate([failure_marks(table, plan) for table in survey.tables])
    )
    labelled = {
        name: found[0]
        for name in survey.names
        if (found := survey.labels(name, min(MOST_VALUES, len(failed) // 3)))
    }
    return [
        name
        for name, codes in labelled.items()
        if in_time.holds_constant(codes) and tells_the_outcome(in_time.reduce(np.maximum, codes), failed)
    ]


def _settle_changes(
    sites: Sequence[Site],
    survey: Survey,
    in_time: Groups,
    data: dict[str, Any],
    given: Given,
    notes: list[str],
) -> None:
    """Say whether rows mark only changes, and until when a running asset is then known to have run."""
    is_open = "stop" not in data and not any(site.spelling.form.long for site in sites)
    if not (given.changes_only or (is_open and marks_only_changes(survey, data, in_time))):
        return
    data["changes_only"] = True
    notes.append("rows mark only changes, so a reading holds until the next")
    if "time_unit" in data and "ends_in_failure" not in data and not has_closing_rows(survey, data, in_time):
        for number, site in enumerate(sites):
            latest = np.nanmax(survey.numbers[data["time"]][survey.site == number])
            site.declare(until=np.datetime64(int(latest), "us").item())
        notes.append(
            "assets that did not fail are taken to run until their site's last row: correct `until` if not"
        )
