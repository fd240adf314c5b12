"""Three public fleets as DataFrames by site, for the benchmarks. SECUREFED_DATA names their folder.

batteries-severson/cells.tar.xz
    Severson et al. (Nature Energy, 2019), summarised by cycle by Wang et al.: the folder `data/MIT data` of
    github.com/wang-fujin/PINN4SOH.
filters/Train_Data_CSV.csv and Test_Data_CSV.csv
    A test bench that clogs filters with dust, from github.com/ravin-d-27/RUL_Analytics.
drives-backblaze/ST4000DM000.csv.gz
    Backblaze's drive statistics for that model, from the table `hds` of the R package dynamichazard.
"""

import os
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from securefed.rul.plan import Plan


class PublicFleet(NamedTuple):
    """`rows` has the columns site, asset, time and failed, and then the sensors."""

    name: str
    horizon: float
    rows: pd.DataFrame

    @property
    def sensors(self):
        return list(self.rows.columns[4:])

    def plan(self, **data):
        columns = {"asset": "asset", "time": "time", "failed": "failed", "features": self.sensors}
        clients = [{"name": site} for site in self.rows["site"].unique()]
        tables = {"data": columns | {"horizon": self.horizon} | data, "clients": clients}
        return Plan.parse({"name": self.name, **tables})

    def frames(self, rows=None):
        """The `frames` of `securefed.run`, from all rows or from these."""
        rows = self.rows if rows is None else rows
        return {site: own.drop(columns="site") for site, own in rows.groupby("site")}

    def lots(self, count, seed=0):
        """For each row, its asset's lot among `count` equal ones. Each site is shared out evenly."""
        assets = self.rows.drop_duplicates("asset").sample(frac=1, random_state=seed)
        assets = assets.sort_values("site", kind="stable")["asset"]
        return self.rows["asset"].map(pd.Series(np.arange(len(assets)) % count, assets))


def _path(*parts):
    return Path(os.environ["SECUREFED_DATA"], *parts)


def severson():
    """A batch of cells is a site. A cell whose record ends above 0.95 Ah is still running."""
    cells = []
    with tarfile.open(_path("batteries-severson", "cells.tar.xz")) as archive:
        for member in archive:
            if member.name.endswith(".csv"):
                cell, path = pd.read_csv(archive.extractfile(member)), Path(member.name)
                known = {"site": path.parent.name, "asset": path.stem, "time": np.arange(len(cell))}
                known["failed"] = int(cell["capacity"].iloc[-1] <= 0.95)
                cells.append(pd.DataFrame(known).join(cell))
    return PublicFleet("severson", 500, pd.concat(cells).sort_values(["asset", "time"], ignore_index=True))


def filters():
    """35 runs, dealt to three sites. The file has the headers of the dust feed and the RUL swapped."""
    runs = pd.read_csv(_path("filters", "Train_Data_CSV.csv"))
    known = {"site": "bench-" + (runs["Data_No"] % 3).astype(str), "asset": runs["Data_No"].astype(str)}
    sensors = {"pressure": runs["Differential_pressure"], "flow": runs["Flow_rate"], "dust": runs["RUL"]}
    return PublicFleet("filters", 60, pd.DataFrame(known | {"time": runs["Time"], "failed": 1} | sensors))


def drives():
    """Dealt to four sites. A row marks a change, and a last row marks the end of a drive's record."""
    spans = pd.read_csv(_path("drives-backblaze", "ST4000DM000.csv.gz")).drop(columns="smart_196")
    spans = spans.rename(columns={"serial_number": "asset"}).sort_values(["asset", "tstart"])
    ends = spans.drop_duplicates("asset", keep="last")
    rows = pd.concat(
        [spans.assign(time=spans["tstart"], failed=0), ends.assign(time=ends["tstop"], failed=ends["fails"])]
    )
    rows = rows.drop_duplicates(["asset", "time"], keep="last").sort_values(["asset", "time"])
    rows = rows[rows.duplicated("asset", keep=False)]
    rows["site"] = "centre-" + (rows.groupby("asset").ngroup() % 4).astype(str)
    columns = ["site", "asset", "time", "failed", *spans.filter(like="smart")]
    return PublicFleet("drives", 8760, rows[columns].reset_index(drop=True))
