"""The `[data]` table, as far as the columns of the sites' tables show it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from securefed.errors import InputError
from securefed.rul.data.layout import arranged
from securefed.rul.data.names import key
from securefed.rul.drafting import failures
from securefed.rul.drafting.ages import age_column
from securefed.rul.drafting.asset_names import asset_column, check_one_row_assets
from securefed.rul.drafting.clocks import TIME, has_closing_rows, marks_only_changes, time_columns
from securefed.rul.drafting.dates import declare_clock, declare_compact_dates
from securefed.rul.drafting.given import Given
from securefed.rul.drafting.inputs import add_inputs, event_codes
from securefed.rul.drafting.long_format import long_format
from securefed.rul.drafting.sites import Site
from securefed.rul.drafting.survey import Groups, Survey, is_named
from securefed.rul.drafting.suspects import suspects

type Surveys = list[
    tuple[Survey, Groups]
]  # of the readings and of any attributes, with the rows in time order


def draft_columns(sites: Sequence[Site], given: Given, notes: list[str]) -> dict[str, Any]:
    """Read the `sites`, fill in their forms, and give each column its part."""
    asset = _arrange(sites, given, notes)
    names = [name for site in sites for table in (*site.sheets, *site.sides.values()) for name in table.names]
    marks = failures.given_marks(given, names)
    unread = [
        marks[part]
        for part in ("failed", "repaired")
        if part in marks and marks.get(f"{part}_when", "=")[0] in "=!"
    ]
    survey = Survey([site.sheets for site in sites], asset, unread)
    check_one_row_assets(survey)
    data: dict[str, Any] = {"asset": asset} | time_columns(survey, given, notes)
    data |= age_column(survey, data, given) | ({"age": given.age} if given.age else {}) | marks
    data |= {
        name: value
        for name in ("ends_in_failure", "downtime", "component")
        if (value := getattr(given, name))
    }
    named_by = repr(asset) if asset in survey.tables[0] else "their files or sheets"
    notes.insert(0, f"assets are named by {named_by}, and timed by {data['time']!r}")
    if "age" in data and not given.age:
        notes.append(f"{data['age']!r} is taken as the age: if it is not, use --whole-histories")
    times = survey.numbers.get(data["time"])
    for number, site in enumerate(sites):
        site.match_columns(asset, data["time"], "time_unit" in data, survey.asset_names[number], notes)
        if times is not None and data["time"] in survey.dates:
            readings = np.nan_to_num(times[survey.site == number]).astype("datetime64[us]")
            site.declare_whole_days(data["time"], readings, notes)
    in_time = Groups.of(survey.asset, times)
    surveys = [(survey, in_time)]
    if attributes := [[site.sides["attributes"]] for site in sites if "attributes" in site.sides]:
        surveys.append((beside := Survey(attributes, asset), beside.assets))

    taken = [*(data[part] for part in ("time", "stop", "age") if part in data), *unread]
    taken += _settle_ends(sites, surveys, data, taken, given, notes)
    data["features"] = []
    for name in given.regime:
        if not any(key(name) in map(key, own.names) for own, _ in surveys):
            survey.find(name)
    for own, _ in surveys:
        add_inputs(own, len(sites), data, taken, given, notes, are_attributes=own is not survey)
        taken += own.names
    if not data["features"]:
        raise survey.tables[0].header_error("no column holds a sensor's numbers")
    if events := [site.sides["events"] for site in sites if "events" in site.sides]:
        data.setdefault("events", {}).update(event_codes(events, data))
    _settle_changes(sites, survey, in_time, data, given, notes)
    for site in sites:
        site.sheets, site.sides = [], {}
    return data


def _settle_ends(
    sites: Sequence[Site],
    surveys: Surveys,
    data: dict[str, Any],
    taken: list[str],
    given: Given,
    notes: list[str],
) -> list[str]:
    """Say in `data` what ends a life.

    Gives the further columns that do so or give it away, and are no inputs.
    """
    survey = surveys[0][0]
    found = [(own, suspect) for own, groups in surveys for suspect in suspects(own, groups, taken)]
    marks = []
    if not (given.failed or given.ends_in_failure or all("failures" in site.beside for site in sites)):
        data |= failures.failure_column(found, notes)
        if "failed" not in data:
            failures.check_all_failed(survey, data, sites)
            data["ends_in_failure"] = True
            notes.append("every asset is taken to fail on its last row: if some still run, use --failed")
        else:
            marks = [data["failed"]]
            if "stop" in data:
                failures.check_spans(survey, data["failed"])
            if not given.repaired:
                failures.check_repair_marks(survey, [own.name for where, own in found if where is survey])
    failures.check_logs(sites, data, list(map(len, survey.asset_names)), notes)
    leaks = [own.name for _, own in found if own.is_final or own.is_clear] + failures.outcome_columns(
        survey, data
    )
    notes += [
        f"left out {name!r}: it tells which assets failed"
        for name in leaks
        if key(name) not in map(key, taken + marks)
    ]
    return marks + leaks


def _arrange(sites: Sequence[Site], given: Given, notes: list[str]) -> str:
    """Read each site's tables, with a row for each reading time. Gives the column that names the asset."""
    for site in sites:
        site.read({key(name) for name in (given.asset, given.time) if name}, notes)
    in_one_table = [site.sheets[0] for site in sites if not site.sheets[0].part]
    asset = given.asset or asset_column(in_one_table or sites[0].sheets)
    for table in in_one_table:
        table.place(asset)
    for site in sites:
        site.declare(long=None)
        date = declare_clock(site, notes)
        site.sheets = [arranged(table, asset, date) for table in site.sheets]
        declare_compact_dates(site, asset, notes)
        if long := long_format(site.sheets, asset, given):
            site.declare(long=(long.sensor, long.reading))
            site.sheets = [arranged(table, asset, long.time) for table in site.sheets]
            notes.append(
                f"the rows are in long format: {long.sensor!r} names the sensor, "
                f"and {long.reading!r} has its reading"
            )
    if given.long and not any(site.spelling.form.long for site in sites):
        for name in given.long:
            sites[0].sheets[0].place(name)
    _check_units(sites, given)
    return asset


def _check_units(sites: Sequence[Site], given: Given) -> None:
    """Refuse rows of units that differ."""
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
