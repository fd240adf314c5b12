"""Packed, long, headerless and summed-up tables give the clean table's assets, by `init`'s form."""

import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from fleet_tables import DATA, assert_same, table

import securefed
from securefed.errors import InputError
from securefed.rul.data import table as limits
from securefed.rul.data.assets import read_assets
from securefed.rul.data.federations import load_federation
from securefed.rul.site_tables import Form

CLEAN = table((16, 29, 22, 19))
CSV = CLEAN.to_csv(index=False)
HEADER, _, BODY = CSV.partition("\n")
LONG = CLEAN.melt(["unit", "cycle", "mode"], var_name="signal", value_name="reading")
SUMS = CLEAN.sum(numeric_only=True)
EXPECTED = read_assets(CLEAN, DATA, role="train")[0]


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def workbook(**sheets):
    with pd.ExcelWriter(content := io.BytesIO()) as book:
        for name, rows in sheets.items():
            rows.to_excel(book, sheet_name=name.replace("_", " "), index=False, header=name != "bare")
    return content.getvalue()


BY_ASSET = {name: rows.drop(columns="unit") for name, rows in CLEAN.groupby("unit")}
SAVED = {
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "one.zip": zipped({"export/fleet.csv": CSV, "__MACOSX/._fleet.csv": "x", "README.md": "x"}),
    "many.zip": zipped({f"in/{name}.csv": rows.to_csv(index=False) for name, rows in BY_ASSET.items()}),
    "units.csv": f"{HEADER}\n,[-],,1/min,°C\n{BODY}",
    "dashes for units.csv": f"{HEADER}\n,-,,-,-\n{BODY}",
    "total.csv": f"{CSV}Total,{SUMS['cycle']},,{SUMS['speed']},\nAverage,,,2400,1\n",
    "subtotals.csv": CSV.replace("Pümpe 1,", "Pümpe 0 Total,,,1,1\nPümpe 1,", 1),
    "long.csv": LONG.to_csv(index=False),
    "long, by time.csv": LONG.sort_values(["cycle", "unit"]).to_csv(index=False, sep=";", decimal=","),
    "continued.xlsx": workbook(cover=pd.DataFrame({"About": ["x"]}), one=CLEAN[:30], two=CLEAN[30:]),
    "continued without a header.xlsx": workbook(one=CLEAN[:30], bare=CLEAN[30:]),
    "a sheet an asset.xlsx": workbook(**BY_ASSET),
    "mostly empty.xlsx": workbook(
        log=CLEAN.assign(remark=[None] * (len(CLEAN) - 2) + ["oil", None]).assign(more=None)
    ),
}


def drafted(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    securefed.draft_plan([folder / name], folder / "plan.toml", **options)
    (fleet,) = load_federation(folder / "plan.toml").fleets.values()
    return fleet.train


@pytest.mark.parametrize("name", SAVED)
def test_a_layout_needs_no_option(tmp_path, name):
    options = {"ends_in_failure": True} if "empty" in name else {}
    assert_same(drafted(tmp_path, name, SAVED[name], **options), EXPECTED)


@pytest.mark.parametrize("options", [{"regime": ["column_3"]}, {"header": list(CLEAN)}])
@pytest.mark.parametrize("title", ["", "Export of plant A\n\n"])
def test_a_file_without_a_header(tmp_path, options, title):
    assert_same(drafted(tmp_path, "bare.txt", title + BODY, **options), EXPECTED)


def test_raw_cmapss_needs_no_option(tmp_path, real_data):
    plan = securefed.draft_plan([real_data / "cmapss" / "train_FD002.txt"], tmp_path / "plan.toml").plan
    assert (plan.data.asset, plan.data.time, len(plan.data.regime)) == ("unit", "cycle", 1)


def test_sums_under_another_name_are_refused(tmp_path):
    with pytest.raises(InputError, match="'Yhteensä' holds the sums"):
        drafted(tmp_path, "a.csv", f"{CSV}Yhteensä,{SUMS['cycle']},,{SUMS['speed']},\n")


def test_a_failure_on_one_sensors_row_counts_and_a_fault_names_its_own_row():
    form, data = (
        Form(long=("signal", "reading")),
        DATA.model_copy(update={"ends_in_failure": None, "failed": "f"}),
    )
    rows = LONG.assign(f=(LONG.index == len(LONG) - 1).astype(int), reading=LONG["reading"].astype(str))
    assert [asset.failed for asset in read_assets(rows, data, role="train", form=form)[0]] == [False] * 3 + [
        True
    ]
    rows.loc[100, "reading"] = "12 V"
    with pytest.raises(InputError, match="row 101, column 'temp"):
        read_assets(rows, data, role="train", form=form)
    with pytest.raises(InputError, match="comes twice"):
        read_assets(pd.concat([LONG, LONG[:1]]), DATA, role="train", form=form)


def test_declared_codes_are_gaps(tmp_path):
    spoilt, holes = CLEAN.astype({"speed": object}), CLEAN.copy()
    spoilt.loc[[3, 20, 40], "speed"], holes.loc[[3, 20, 40], "speed"] = [-100.0, "err", 9.9e37], np.nan
    assets = drafted(tmp_path, "a.csv", spoilt.to_csv(index=False), missing=[-100, "ERR", 9.9e37])
    assert_same(assets, read_assets(holes, DATA, role="train")[0])


@pytest.mark.parametrize("name", ["packed.csv.gz", "one.zip"])
def test_an_archive_is_measured_before_it_is_unpacked_and_may_be_damaged(tmp_path, monkeypatch, name):
    with pytest.raises(InputError, match="cannot be unpacked"):
        drafted(tmp_path, name, SAVED[name][:-30])
    monkeypatch.setattr(limits, "MAX_BYTES", len(CSV) - 1)
    assert len(SAVED[name]) < limits.MAX_BYTES
    with pytest.raises(InputError, match="bytes, and the limit is"):
        drafted(tmp_path, name, SAVED[name])


def dated(pattern):
    days = pd.Timestamp("2024-01-31") + pd.to_timedelta(CLEAN["cycle"], "D")
    return CLEAN.assign(cycle=days.dt.strftime(pattern))


@pytest.mark.parametrize("pattern", ["%Y%m%d", "%Y%m%d.0", "%d%m%Y", "%y%m%d", "%Y%m%d%H%M%S"])
def test_dates_without_separators(tmp_path, pattern):
    options = {"time_unit": "days"} | ({"dates": pattern} if "%y" in pattern else {})
    assert_same(drafted(tmp_path, "a.csv", dated(pattern).to_csv(index=False), **options), EXPECTED, ["age"])


def test_a_plan_that_takes_such_dates_for_numbers_is_refused():
    with pytest.raises(InputError, match="look like dates"):
        read_assets(dated("%Y%m%d"), DATA, role="train")
    assert read_assets(dated("%Y%m%d"), DATA, role="train", form=Form(dates="none"))


def test_one_file_settles_the_dates_of_another(tmp_path):
    for number, (name, rows) in enumerate(dated("%d/%m/%Y").groupby("unit")):
        rows[: None if number == 2 else 9].to_csv(tmp_path / f"{name}.csv", index=False)
    assets, _ = read_assets(tmp_path, DATA.model_copy(update={"time_unit": "days"}), role="train")
    assert [asset.life for asset in assets] == [8, 8, 21, 8]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_predict_reads_a_short_file_as_training_did(tmp_path):
    dated("%d/%m/%Y").to_csv(tmp_path / "a.csv", index=False)
    data = DATA.model_dump(exclude_unset=True) | {"time_unit": "days"}
    plan = securefed.Plan.parse({"data": data, "clients": [{"name": "a", "train": str(tmp_path / "a.csv")}]})
    securefed.run(plan, strategy="local", rounds=2, out=tmp_path / "run")
    model = securefed.load(tmp_path / "run")
    for rows in (dated("%d/%m/%Y")[:5], dated("%Y-%m-%d")[:5]):
        assert model.predict(rows)["time"].tolist() == [pd.Timestamp("2024-02-05")]
    assert model.predict(dated("%m/%d/%Y")[:14])["time"].tolist() == [pd.Timestamp("2024-02-14")]
