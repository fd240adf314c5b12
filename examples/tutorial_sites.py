"""Lays out the tutorial's public data as sites: python examples/tutorial_sites.py DOWNLOADS

DOWNLOADS holds the folders that docs/tutorial.md lists. The sites are written into the current folder. Rows
are only shared out or cut short, and keep their columns. The machines' telemetry is simulated.
"""

import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd

SITES = ("north", "south", "west")
SENSORS = {"volt": (170, 15), "rotate": (450, 50), "pressure": (100, 10), "vibration": (40, 5)}  # mean, noise
MOVES = {"comp1": "volt", "comp2": "rotate", "comp3": "pressure", "comp4": "vibration"}  # before it fails
WARNING_HOURS = 120


def cells(downloads):
    with tarfile.open(downloads / "batteries-severson" / "cells.tar.xz") as archive:
        archive.extractall(filter="data")
    Path("MIT data").rename("cells")
    Path("cells-today").mkdir()
    for path in Path("cells", "2018-04-12").iterdir():
        pd.read_csv(path, dtype=str, nrows=700).to_csv(Path("cells-today", path.name), index=False)


def drives(downloads):
    rows = pd.read_csv(downloads / "drives-backblaze" / "ST4000DM000.csv.gz", dtype=str)
    Path("drives").mkdir()
    for site, own in rows.groupby(pd.factorize(rows["serial_number"])[0] % len(SITES)):
        own.to_csv(f"drives/{SITES[site]}.csv.gz", index=False)


def simulated_telemetry(machines, failures):
    """Hourly noise through 2020. In the days before a component fails, one sensor drifts away."""
    random, hours = np.random.default_rng(0), pd.date_range("2020-01-01 06:00", "2021-01-01 06:00", freq="h")
    for machine in machines:
        noise = {name: random.normal(size=len(hours)) for name in SENSORS}
        for time, _, component in failures[failures["machineID"] == machine].itertuples(index=False):
            ahead = np.asarray((pd.Timestamp(time) - hours).total_seconds()) / 3600 / WARNING_HOURS
            noise[MOVES[component]] += 2 * np.exp(-np.abs(ahead)) * (ahead >= 0)
        readings = {name: (mean + size * noise[name]).round(2) for name, (mean, size) in SENSORS.items()}
        yield pd.DataFrame({"datetime": hours, "machineID": machine} | readings)


def machines(downloads):
    tables = {path.name: pd.read_csv(path) for path in (downloads / "machines-azure").glob("PdM_*.csv")}
    telemetry = simulated_telemetry(tables["PdM_machines.csv"]["machineID"], tables["PdM_failures.csv"])
    tables["PdM_telemetry.csv"] = pd.concat(telemetry)
    for name, rows in tables.items():
        for site, own in rows.groupby(rows["machineID"] % len(SITES)):
            Path("machines", SITES[site]).mkdir(parents=True, exist_ok=True)
            own.to_csv(Path("machines", SITES[site], name), index=False)


if __name__ == "__main__":
    for lay_out in (cells, drives, machines):
        lay_out(Path(sys.argv[1]))
