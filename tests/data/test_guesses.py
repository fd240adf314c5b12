"""`init` decides from the values, and stops with an option where they leave doubt."""

import numpy as np
import pandas as pd
import pytest
from plants import plant, write_plant

import securefed
from securefed.cli.main import execute
from securefed.errors import InputError
from securefed.rul.data.federations import load_federation

START = pd.Timestamp("2024-01-01")


def site(seed):
    """`n`, `t` and `life` help to build other columns, and are not written.

    Assets 0 to 3 are those that fail.
    """
    random, lives = np.random.default_rng(seed), 40 + 3 * np.arange(9)
    rows = pd.DataFrame(
        [(n, t, life) for n, life in enumerate(lives) for t in range(1, life + 1)], columns=["n", "t", "life"]
    )
    return rows.assign(unit=f"s{seed}-" + rows["n"].astype(str), temp=random.normal(size=len(rows)).round(3))


def last(rows):
    return (rows["t"] == rows["life"]) & (rows["n"] < 4)


def cycle(rows):
    return rows["t"]


def date(days):
    return START + pd.to_timedelta(days, "D")


@pytest.fixture
def draft(tmp_path):
    def drafted(columns, change=lambda rows, seed: rows, **options):
        for seed in range(3):
            rows = change(site(seed).assign(**columns), seed)
            rows.drop(columns=["n", "t", "life"]).to_csv(tmp_path / f"{'abc'[seed]}.csv", index=False)
        (tmp_path / "plan.toml").unlink(missing_ok=True)
        return securefed.draft_plan(
            sorted(tmp_path.glob("*.csv")), tmp_path / "plan.toml", **options
        ).plan.data

    drafted.fleet = lambda name="a": load_federation(tmp_path / "plan.toml").fleets[name].train
    return drafted


@pytest.mark.parametrize(
    "decoy",
    [
        {"Discharge Time (s)": lambda rows: 3000 - 9 * rows["t"] + rows["temp"]},
        {"charge time": lambda rows: 3000 + 9 * rows["t"] + rows["temp"]},
        {"date": lambda rows: date(rows["n"])},
        {"index": lambda rows: rows.index},
    ],
)
@pytest.mark.parametrize("name", ["Cycle_Index", "k"])
def test_the_time_is_the_column_that_counts_up(draft, decoy, name):
    assert draft(decoy | {name: cycle}).time == name


@pytest.mark.parametrize(
    "order", [lambda rows, _: rows[::-1], lambda rows, _: rows.sample(frac=1, random_state=0)]
)
def test_rows_may_come_in_any_order(draft, order):
    assert draft({"cycle": cycle}, order).time == "cycle"


def test_a_duration_alone_is_no_time(draft):
    columns = {"Time (s)": lambda rows: 3000 - 9 * rows["t"] + rows["temp"]}
    with pytest.raises(InputError, match="--time, or --count-rows"):
        draft(columns)
    assert draft(columns, count_rows=True).features == ("temp", "Time (s)")
    assert draft.fleet()[0].life == 39


@pytest.mark.parametrize(
    "marks",
    [
        lambda rows: last(rows).astype(int),
        lambda rows: ~last(rows),
        lambda rows: last(rows).map({True: "x", False: ""}),
        lambda rows: last(rows).map({True: "defekt", False: "läuft"}),
        lambda rows: last(rows).map({True: 2, False: 1}),
        lambda rows: np.where(rows["n"] < 4, "Failed", "in service"),
        lambda rows: np.where(last(rows), "BROKEN", np.where(rows["t"] % 7, "normal", "idle")),
    ],
)
def test_a_failure_mark_is_found_under_any_name(draft, marks):
    assert draft({"cycle": cycle, "zustand": marks}).features == ("temp",)
    assert [asset.failed for asset in draft.fleet()] == [True] * 4 + [False] * 5


@pytest.mark.parametrize(
    ("name", "marks", "option"),
    [
        ("kaputt", lambda rows: (rows["n"] < 4).astype(int), "kaputt"),
        ("fate", lambda rows: np.where(rows["n"] < 4, "dead", "alive"), "fate=dead"),
        ("censored", lambda rows: (rows["n"] >= 4).astype(int), "censored=0"),
        ("cause", lambda rows: np.where(last(rows), np.where(rows["n"] % 2, "seal", "shaft"), ""), "cause!="),
        ("y", lambda rows: 1 + (rows["n"] < 4), "y=2"),
        ("t_end", lambda rows: rows["life"].where(rows["n"] < 4), "t_end!="),
        (
            "result",
            lambda rows: np.where(last(rows), np.where(rows["n"] % 2, "failed", "burnt"), "ok"),
            "result!=ok",
        ),
        ("scrapped", lambda rows: date(rows["life"]).where(rows["n"] < 4), "scrapped!="),
    ],
)
def test_a_column_that_may_hold_outcomes_stops_it(draft, name, marks, option):
    with pytest.raises(InputError, match=rf"'{name}' may mark .* --failed .* --ends-in-failure"):
        draft({"cycle": cycle, name: marks})
    draft({"cycle": cycle, name: marks}, failed=option)
    assert [asset.failed for asset in draft.fleet()] == [True] * 4 + [False] * 5


def test_attributes_and_switches_are_inputs_and_outcomes_are_not(draft):
    columns = {"cycle": cycle, "rating": lambda rows: 10 + rows["n"] % 2, "valve": lambda rows: rows["t"] % 2}
    assert draft(columns).features == ("rating", "temp", "valve")
    columns |= {"failed": last, "make": lambda rows: np.where(rows["n"] % 2, "A", "B")}
    data = draft(columns | {"cause": lambda rows: np.where(rows["n"] < 4, "wear", "open")})
    assert data.categories == {"make": ("A", "B")}


def test_records_that_end_together_did_not_all_fail(draft):
    with pytest.raises(InputError, match="end at their site's last time"):
        draft({"date": lambda rows: date(rows["t"] - rows["life"] * (rows["n"] > 3) - 99 * (rows["n"] <= 3))})


def test_another_unit_of_time_stops_it(draft):
    def in_minutes(rows, seed):
        return rows.assign(hours=rows["hours"] * (60 if seed == 1 else 1))

    with pytest.raises(InputError, match="--time-scale 'b="):
        draft({"hours": cycle}, in_minutes)
    assert draft({"hours": cycle}, in_minutes, time_scale={"b": 1 / 60}).horizon == 40
    assert draft.fleet("b")[0].life == pytest.approx(39)


def test_an_age_is_told_from_a_calendar(draft):
    assert draft({"cycle": cycle}).age is None
    assert draft({"cycle": cycle}, lambda rows, _: rows[rows["t"] > 35 * (rows["n"] % 2)]).age == "cycle"
    assert draft({"cycle": lambda rows: rows["t"] + 50 * rows["n"]}).age is None
    data = draft({"date": lambda rows: date(rows["t"]), "age": lambda rows: rows["t"] + 9 * rows["n"]})
    assert (data.age, data.time_unit) == ("age", "days")


def test_spans_and_changes_are_found(draft):
    data = draft({"von": lambda rows: rows["t"] ** 2, "bis": lambda rows: (rows["t"] + 1) ** 2, "f": last})
    assert (data.time, data.stop, data.features) == ("von", "bis", ("temp",))
    changes = {"date": lambda rows: date(rows["t"] ** 1.5), "up": lambda rows: rows["t"] // 2, "failed": last}
    assert draft(changes | {"temp": lambda rows: (rows["t"] + 1) // 2}).changes_only
    assert {asset.life for asset in draft.fleet() if not asset.failed} == {24 * 511}


def test_a_sensor_that_a_site_lacks_stays(draft):
    data = draft({"cycle": cycle, "oil": 1.5}, lambda rows, seed: rows.drop(columns=["oil"] * (seed == 0)))
    assert (data.features, data.optional) == (("oil", "temp"), ("oil",))


def test_sensors_at_their_own_times_may_be_long_format(draft):
    columns = {"time": cycle, "tag": lambda rows: np.where(rows["t"] % 2, "oil", "air")}
    with pytest.raises(InputError, match="--long 'tag,temp'"):
        draft(columns)
    assert draft(columns, long=["tag", "temp"]).features == ("air", "oil")


def test_the_command_finds_or_is_given_the_other_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("abc"):
        tables = plant(seed, machines=4)
        tables["failures"] = tables["failures"].rename(columns={"machine": "Anlage", "date": "Ausfall"})
        write_plant(name, tables)
    assert execute(["init", "a", "b", "c", "--out", "found.toml"]) == 0
    options = (
        "--failures failures.csv --repairs maintenance.csv --events errors.csv --attributes machines.csv"
    )
    assert execute(["init", *(f"{name}/telemetry.csv" for name in "abc"), *options.split()]) == 0
    found, told = (load_federation(name) for name in ("found.toml", "plan.toml"))
    assert (found.plan.data, found.plan.clients) == (told.plan.data, told.plan.clients)
    assert (found.plan.data.events, found.plan.data.features) == (
        {"code": ("E1", "E2")},
        ("heat", "hum", "power"),
    )
    assert sum(asset.failures for asset in found.fleets["c"].train) == len(tables["failures"])


def test_a_mark_on_the_assets_that_look_sound_may_be_censoring(draft):
    def worn(rows):
        return rows["temp"] + 20 * rows["t"] / rows["life"] * (rows["n"] >= 4)

    with pytest.raises(InputError, match="'zensiert' may mark"):
        draft({"cycle": cycle, "zensiert": last, "temp": worn})


def test_a_countdown_is_not_taken_for_the_time(draft):
    with pytest.raises(InputError, match="'hours' may be the time"):
        draft({"hours": lambda rows: rows["life"] - rows["t"]})


def test_repairs_among_the_readings_stop_it_and_then_censor_lives(draft):
    columns = {
        "cycle": cycle,
        "event": lambda rows: np.select([last(rows), rows["t"] == 9], ["failure", "replaced"], ""),
    }
    with pytest.raises(InputError, match="--repaired 'event=replaced'"):
        draft(columns)
    draft(columns, repaired="event=replaced")
    assert [(life.life, life.failed) for life in draft.fleet()[0].lives] == [(8, False), (31, True)]


def test_a_date_and_a_time_of_day_are_joined(draft):
    columns = {
        "Date": lambda rows: date(rows["t"] // 4),
        "Time": lambda rows: (6 * (rows["t"] % 4)).astype(str) + ":30",
    }
    assert draft(columns).features == ("temp",)
    assert draft.fleet()[0].age[:3].tolist() == [0, 6, 12]


@pytest.mark.parametrize("column", ["turbine_id", "Anlage"])
def test_a_machine_with_a_file_for_each_run_stays_one_privacy_unit(tmp_path, column):
    (folder := tmp_path / "runs").mkdir()
    for number, rows in site(0).groupby("n"):
        run = {column: f"M{number % 3}", "date": date(100 * number + rows["t"]), "temp": rows["temp"]}
        pd.DataFrame(run | {"failed": rows["t"] == rows["life"]}).to_csv(
            folder / f"{number}.csv", index=False
        )
    if column == "Anlage":
        with pytest.raises(InputError, match="--asset 'Anlage'"):
            securefed.draft_plan([folder], tmp_path / "plan.toml")
    securefed.draft_plan([folder], tmp_path / "plan.toml", asset=column if column == "Anlage" else None)
    assert [asset.failures for asset in load_federation(tmp_path / "plan.toml").fleets["runs"].train] == [
        3
    ] * 3


def test_one_log_may_hold_failures_and_repairs_and_be_a_sheet(tmp_path):
    tables, path, out = plant(0), tmp_path / "plant.xlsx", tmp_path / "plan.toml"
    log = pd.concat(
        [tables["failures"].assign(part="breakdown"), tables["repairs"].assign(part="preventive")]
    )
    with pd.ExcelWriter(path) as book:
        tables["train"][:900].to_excel(book, sheet_name="Telemetry", index=False)
        log.to_excel(book, sheet_name="Failures", index=False)
    with pytest.raises(InputError, match="'part' may say which rows are failures"):
        securefed.draft_plan([path], out)
    log.to_csv(tmp_path / "log.csv", index=False)
    securefed.draft_plan([path], out, failed="part=breakdown", repairs=tmp_path / "log.csv")
    first = load_federation(out).fleets["plant"].train[0]
    own = log[log["machine"] == first.name].sort_values("date")
    assert [life.failed for life in first.lives][: len(own)] == list(own["part"] == "breakdown")


def test_what_came_from_the_data_is_marked_and_no_form_or_path_is_signed(tmp_path):
    tables = plant(0)
    tables["train"] = tables["train"][tables["train"]["date"] > "2024-03-20"]
    plan = securefed.draft_plan(
        [write_plant(tmp_path / "a", tables)], tmp_path / "plan.toml", missing=["kaputt"]
    ).plan
    assert {"data.categories", "data.events", "data.late_starts"} <= set(plan.drafted)
    for local in ("kaputt", "failures.csv", "maintenance.csv", "machines.csv", "errors.csv"):
        assert local in plan.to_toml()
        assert local.encode() not in plan.public_bytes()
