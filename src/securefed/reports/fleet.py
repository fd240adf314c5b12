"""The fleet page.

Its script draws only the rows in view, so that a large fleet opens as fast as a small one.
"""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.reports.html import render
from securefed.rul.intervals import with_intervals
from securefed.rul.outlook import Outlook, failure_count
from securefed.rul.targets import label_cap

MOST_LISTED = 100_000  # assets; all of them count in the totals
MOST_POINTS, FEWEST_POINTS, POINTS_IN_ALL = 80, 6, 600_000  # of an asset's history, and of the page
MOST_DRIVERS = 3
LEAST_COST = (
    0.02  # of a driver, as a share of the prediction, or of its distance from the cap if that is less
)
WITHOUT_SCRIPT = 100  # assets in the plain table
RANKED, NO_NUMBER, FAILED, REPAIRED = range(4)  # an asset's state, as the script knows it


def fleet_report(outlook: Outlook) -> str:
    """The page of an `outlook`."""
    plan, assets, cap = outlook.plan, outlook.assets, label_cap(outlook.plan)
    ends = np.cumsum([len(asset) for asset in assets])
    now = _numbers(outlook, ends - 1)
    state = np.where(now["rul"].isna(), NO_NUMBER, RANKED)
    state[[asset.ended_later for asset in assets]] = REPAIRED
    state[[asset.failed for asset in assets]] = FAILED
    risks = now["risk"].to_numpy() if "risk" in now else np.full(len(now), np.nan)
    # Within a whole horizon many risks are near 1, and the life tells those assets apart.
    by_risk = outlook.within is not None and outlook.within < cap
    order = np.lexsort((now["rul"], -risks.round(3) * by_risk, state))[:MOST_LISTED]
    lags, (latest, lowest, highest, unlike) = outlook.lags(), outlook.readings()
    drivers = np.argsort(-outlook.costs, axis=1, kind="stable")[:, :MOST_DRIVERS]
    costs = np.take_along_axis(outlook.costs, drivers, axis=1)
    rul = now["rul"].to_numpy()
    is_driver = costs > np.maximum(LEAST_COST * np.minimum(rul, cap - rul), 1e-4 * cap)[:, None]

    def reading(asset: int, sensor: int | np.integer) -> list[float | None]:
        is_sensor = sensor < latest.shape[1]
        return [_short(own[asset, sensor], 5) for own in (latest, lowest, highest)] if is_sensor else []

    problem, problems = pd.factorize(now["problem"])
    times = (
        now["time"].dt.strftime("%Y-%m-%d %H:%M")
        if plan.data.time_unit
        else now["time"].map("{:,.10g}".format)
    )
    listed: dict[str, Any] = {
        "name": [assets[index].name for index in order],
        "time": times.to_numpy()[order].tolist(),
        "state": state[order].tolist(),
        "problem": problem[order].tolist(),
        "lag": list(map(_short, lags[order])),
        "risk": list(map(_short, risks[order])),
        **{
            name: [_short(value, 4) for value in now[name].to_numpy()[order]]
            for name in ("age", "rul", "low", "high")
        },
        "drivers": [
            [
                [int(own), _short(cost), *reading(index, own)]
                for own, cost, counts in zip(drivers[index], costs[index], is_driver[index], strict=True)
                if counts
            ]
            for index in order
        ],
        "unlike": [
            [[int(own), *reading(index, own)] for own in np.flatnonzero(unlike[index])[:5]] for index in order
        ],
        "history": _histories(outlook, ends, order),
    }
    is_ranked = state == RANKED
    script = files("securefed.reports").joinpath("templates/fleet.js").read_text(encoding="utf-8")
    unit = plan.data.time_unit or ("rows" if plan.data.count_rows else f"\u201c{plan.data.time}\u201d")
    return render(
        "fleet.html",
        plan=plan,
        outlook=outlook,
        cap=cap,
        unit=unit if plan.data.time_unit or plan.data.count_rows else f"units of {unit}",
        by_risk=by_risk,
        states=np.bincount(state, minlength=4).tolist(),
        expected=None if outlook.within is None else failure_count(risks[is_ranked], outlook.level),
        stale=int((is_ranked & (lags > 0)).sum()),
        stale_risk=float(np.nansum(risks[is_ranked & (lags > 0)])),
        unlike=int((is_ranked & unlike.any(axis=1)).sum()),
        has_ranges=any(profile.ranges for profile in outlook.profiles),
        plain=min(WITHOUT_SCRIPT, int(is_ranked.sum())),
        fleet={"assets": listed, "inputs": outlook.inputs, "problems": list(problems), "cap": cap},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _numbers(outlook: Outlook, rows: NDArray[np.intp]) -> pd.DataFrame:
    table = outlook.rows.iloc[rows].reset_index(drop=True)
    return with_intervals(outlook.plan, table, outlook.level, outlook.within)


def _histories(outlook: Outlook, ends: NDArray[np.intp], order: NDArray[np.intp]) -> list[list[int]]:
    """For points of each listed asset's last life: its age, life, low and high, in thousandths or -1.

    The age is a share of the last one, and the others are shares of the cap.
    """
    most = int(np.clip(POINTS_IN_ALL // len(order), FEWEST_POINTS, MOST_POINTS))
    assets = (outlook.assets[index] for index in order)
    lengths = np.array([len(asset) - (asset.earlier[-1][0] if asset.earlier else 0) for asset in assets])
    counts = np.minimum(lengths, most)
    stops = counts.cumsum()
    before_last = (stops.repeat(counts) - 1 - np.arange(stops[-1])) * (lengths - 1).repeat(counts)
    rows = (ends[order] - 1).repeat(counts) - before_last // np.maximum(counts - 1, 1).repeat(counts)
    table = _numbers(outlook, rows)
    age = table["age"].to_numpy()
    shares = table[["rul", "low", "high"]].to_numpy(float) / label_cap(outlook.plan)
    points = np.column_stack([age / np.maximum(age[stops - 1], 1e-300).repeat(counts), shares])
    flat = np.nan_to_num(np.rint(1000 * points), nan=-1).astype(int).ravel().tolist()
    return [
        flat[4 * (stop - count) : 4 * stop]
        for stop, count in zip(stops.tolist(), counts.tolist(), strict=True)
    ]


def _short(value: float, digits: int = 3) -> float | int | None:
    """A number as the page needs it, in few characters."""
    if not np.isfinite(value):
        return None
    short = float(f"{value:.{digits}g}")
    return int(short) if short.is_integer() and abs(short) < 1e15 else short
