"""Files as people save them give the clean table's assets, or a message that says where the fault is."""

import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from fleet_tables import DATA, assert_same, table

from securefed.errors import InputError
from securefed.rul.data import table as limits
from securefed.rul.data import workbooks
from securefed.rul.data.assets import read_assets

CLEAN = table()
CSV = CLEAN.to_csv(index=False)
SEMICOLONS = CLEAN.to_csv(index=False, sep=";", decimal=",")
HEADER, *ROWS = CSV.splitlines(keepends=True)
SAVED = {
    "clean": CSV,
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "bars": CLEAN.to_csv(index=False, sep="|"),
    "spaces": CLEAN.to_csv(index=False, sep=" ").replace(" 2", " \t 2").replace("\n", "  \n "),
    "semicolons": CLEAN.to_csv(index=False, sep=";"),
    "decimal commas": SEMICOLONS,
    "quoted decimal commas": CLEAN.to_csv(index=False, decimal=","),
    "points between thousands": re.sub(r";2(\d{3},)", r";2.\1", SEMICOLONS),
    "commas between thousands": re.sub(r",2(\d{3}\.\d)", r',"2,\1"', CSV),
    "minus signs": CSV.replace("-", "\u2212"),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "windows": SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
    "carriage returns": CSV.replace("\n", "\r"),
    "no last line end": CSV.rstrip(),
    "letter case": HEADER.upper() + "".join(ROWS).replace("idle", "Idle", 2),
    "stray spaces": CSV.replace(",", " , "),
    "empty rows": "\n" + HEADER + "\n  \n,,,,\n".join(ROWS) + ",,\n\n",
    "title": 'Fleet export, plant A\nunit,all\n"two\nlines"\n\n' + CSV,
    "sep line": "sep=;\n" + SEMICOLONS,
    "trailing delimiters": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "joined files": HEADER + "".join(ROWS[:9]) + HEADER + "".join(ROWS[9:]),
    "unsorted": CLEAN.sample(frac=1, random_state=0).to_csv(index=False),
    "other column order": CLEAN.iloc[:, ::-1].to_csv(index=False),
    "pandas index": CLEAN.to_csv(),
    "remarks": CLEAN.assign(remarks="checked,\ntwice").to_csv(index=False),
}


def read(source, data=DATA):
    return read_assets(source, data, role="train")[0]


def saved(folder, content):
    path = folder / "fleet.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_the_clean_table_is_read_as_it_stands():
    second = read(CLEAN)[1]
    assert second.name == "Pümpe 1"
    assert second.stamps.tolist() == list(range(1, 10))
    assert second.age.tolist() == list(range(9))
    assert second.rul.tolist() == list(range(8, -1, -1))
    np.testing.assert_array_equal(second.sensors, CLEAN.iloc[6:15, 3:])


@pytest.mark.parametrize("form", SAVED)
def test_text_as_people_save_it(tmp_path, form):
    assert_same(read(saved(tmp_path, SAVED[form])), read(CLEAN))


def test_parquet_excel_and_indexed_frames(tmp_path):
    shuffled = CLEAN.sample(frac=1, random_state=0).astype({"mode": "category", "cycle": "Int32"})
    shuffled.to_parquet(tmp_path / "fleet.parquet")
    with pd.ExcelWriter(tmp_path / "fleet.xlsx") as book:
        pd.DataFrame({"About": ["plant A"]}).to_excel(book, sheet_name="cover")
        CLEAN.to_excel(book, sheet_name="log", startrow=3, startcol=1, index=False)
    for source in (tmp_path / "fleet.parquet", tmp_path / "fleet.xlsx", CLEAN.set_index(["unit", "cycle"])):
        assert_same(read(source), read(CLEAN))


def test_a_folder_has_a_file_for_each_asset(tmp_path):
    (first, a), (second, b), (third, c) = (
        (name, rows.drop(columns="unit")) for name, rows in CLEAN.groupby("unit")
    )
    a.to_csv(tmp_path / f"{first}.csv", index=False, sep=";", decimal=",")
    b.iloc[:, ::-1].to_parquet(tmp_path / f"{second}.parquet")
    c.to_excel(tmp_path / f"{third}.XLSX", index=False, engine="openpyxl")
    for clutter in (".DS_Store", "~$open.xlsx", "README.txt"):
        (tmp_path / clutter).write_text("x")
    assert_same(read(tmp_path), read(CLEAN))
    (tmp_path / "old.xls").write_text("x")
    with pytest.raises(InputError, match=r"old\.xls is not a table"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\nunit,cycle,mode,x\na,1,m,1\n\n \na,2,m,hot\n", "row 7, column 'x': 'hot' is not a number"),
        (
            "unit,cycle,mode,x\na,2,m,1\na,1,m,2\na,2,m,3\n",
            r"row 4, column 'cycle': .* twice \(also .*row 2\)",
        ),
        ("unit,mode,x\na,m,1\n", "row 1: there is no column 'cycle'"),
        ("unit,cycle,mode,x,X\na,1,m,1,2\n", "columns 4 and 5 are both named"),
        ("unit,cycle,mode,x\na,1,m,1\na,2,m\n", "row 3: 3 cells where the header has 4"),
        ("unit,cycle,mode,x\na,1,m,1,5\na,2,m,2,5\n", "row 2: 5 cells where the header has 4"),
        (
            "unit;cycle;mode;x\na;1;m;1.234\na;2;m;998\n",
            "row 2, column 'x': '1.234' may hold decimals or thousands",
        ),
        (
            "unit\tcycle\tmode\tx\na\t1\tm\t1,234\n",
            "row 2, column 'x': '1,234' may hold decimals or thousands",
        ),
        (
            "unit;cycle;mode;x\na;1;m;1,5\na;2;m;2.5\na;3;m;3,5\n",
            "row 3, column 'x': '2.5' has the decimal mark",
        ),
        ("unit,cycle,mode,x\na,1,m,9.9e37\n", "row 2, column 'x': '9.9e37' is too large"),
        ("unit,cycle,mode,x\na,1,m,12 V\na,2,m,13 V\n", "row 2, column 'x': '12 V' is not a number"),
        ("unit,cycle,mode,x\na,1,m,\na,2,m,\n", "column 'x': no row has a reading"),
        ("unit,cycle,mode,x\na,1,m,1\n,2,m,1\n", "row 3, column 'unit': an empty cell names no asset"),
        ("unit,cycle,mode,x\na,1,m,1\na,,m,1\n", "row 3, column 'cycle': an empty cell is not a time"),
        ("unit,cycle,mode,x\na,1,m,1\nA,2,m,1\n", "may be one asset or two"),
        ('unit,cycle,mode,x,note\na,1,m,1,ok\na,2,m,1,"oh\na,3,m,1,ok\n', "row 3: a quote is never closed"),
        ("1 2 3\n4 5 6\n", "has no header row"),
        ("", "has no header row"),
        ("unit,cycle,mode,x\n", "has no rows of data"),
        (b"\xd0\xcf\x11\xe0\0\0", "is not text"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"fleet\.csv.*{message}") as refusal:
        read(saved(tmp_path, content))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("name", ["fleet.xlsx", "fleet.parquet"])
def test_a_damaged_file_is_refused(tmp_path, name):
    (tmp_path / name).write_text(CSV)
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read(tmp_path / name)


def test_excel_faults_name_the_sheet_or_the_row(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Log"], [], ["unit", "cycle", "mode", "x"], ["a", 1, "m", 1.5], ["a", 2, "m", "#DIV/0!"]):
        book.active.append(row)
    book.save(tmp_path / "fleet.xlsx")
    with pytest.raises(InputError, match="row 5, column 'x': '#DIV/0!'"):
        read(tmp_path / "fleet.xlsx")
    book.active["D5"] = 2.5
    book.copy_worksheet(book.active)
    book.save(tmp_path / "fleet.xlsx")
    with pytest.raises(InputError, match=r"'Sheet Copy', row 4, .* twice \(also .* sheet 'Sheet', row 4"):
        read(tmp_path / "fleet.xlsx")


@pytest.mark.parametrize("what", ["bytes", "rows", "columns", "cells"])
def test_limits(tmp_path, monkeypatch, what):
    monkeypatch.setattr(limits, f"MAX_{what.upper()}", 4)
    CLEAN.to_parquet(tmp_path / "fleet.parquet")
    for path in (saved(tmp_path, CSV), tmp_path / "fleet.parquet"):
        with pytest.raises(InputError, match=f"{what}, and the limit is 4"):
            read(path)


def test_a_workbook_is_measured_before_it_is_unpacked(tmp_path, monkeypatch):
    CLEAN.to_excel(tmp_path / "fleet.xlsx")
    monkeypatch.setattr(workbooks, "MAX_EXCEL_BYTES", (tmp_path / "fleet.xlsx").stat().st_size)
    with pytest.raises(InputError, match="unpacks to over"):
        read(tmp_path / "fleet.xlsx")
