"""How early an alarm on the predicted remaining life warns of a failure, and how often it is false."""

import numpy as np
import pandas as pd

from securefed.rul.outcomes import Lives
from securefed.rul.plan import Plan
from securefed.rul.targets import Column, label_cap

FALSE_ALARMS = 0.1  # the share of assets with a false alarm that `warning_time` allows
MOST_POINTS = 200  # of a curve


class Alarms:
    """An alarm rises at a row whose predicted `rul` is below a threshold.

    It is false if the asset then lasts for another label cap, and a warning if the asset fails sooner. Every
    row of a scored asset counts, since the truth of one row gives that of the others.

    Args:
        plan: gives the label cap.
        rows: a table of predictions, with each asset's rows in the order of time.
        lives: its assets.
    """

    def __init__(self, plan: Plan, rows: pd.DataFrame, lives: Lives) -> None:
        self._cap = label_cap(plan)
        rul, left = rows["rul"].to_numpy(float), lives.end[lives.asset] - rows["age"].to_numpy(float)
        early = left >= self._cap
        # The thresholds above which each asset that could give a false alarm gives one
        self._false = np.sort(pd.Series(rul[early]).groupby(lives.asset[early]).min().to_numpy())
        late = lives.failed[lives.asset] & ~early
        by_asset = pd.DataFrame({"rul": rul[late], "left": left[late].clip(0)}).groupby(lives.asset[late])
        lowest, time = by_asset["rul"].cummin().to_numpy(), np.zeros(0)
        if late.any():
            # A test record may stop before the failure. At each moment, the records that reach it stand for
            # all, and those that come nearest to a failure also stand for the time after their last row.
            stops = pd.Series(left).groupby(lives.asset).last().to_numpy().clip(0)
            nearest = stops[lives.failed].min()
            stops = np.where(stops > nearest, stops, 0)
            following = by_asset["left"].shift(-1).fillna(pd.Series(stops[lives.asset[late]])).to_numpy()
            moments = np.append(np.sort(stops[lives.failed]).clip(0, self._cap), self._cap)
            shared = np.append(0, np.cumsum(np.diff(moments) / np.arange(1, len(moments))))
            time = np.interp(left[late], moments, shared) - np.interp(following, moments, shared)
        order = lowest.argsort()
        self._lowest, self._time = lowest[order], np.append(0, time[order].cumsum())
        self._is_known = len(self._false) > 0 and lives.failed.any()

    def curve(self) -> pd.DataFrame:
        """By rising `threshold`: the share of assets with `false_alarms`, and the mean `warning_time`.

        It is empty unless some asset failed, and some asset was watched for a whole label cap.
        """
        values = np.concatenate([self._false, self._lowest, [0, self._cap]])
        thresholds = np.unique(np.quantile(np.unique(values), np.linspace(0, 1, MOST_POINTS), method="lower"))
        thresholds = (
            np.union1d(thresholds, self._false[self._allowed :][:1]) if self._is_known else values[:0]
        )
        return pd.DataFrame(
            {
                "threshold": thresholds,
                "false_alarms": self._false.searchsorted(thresholds) / max(len(self._false), 1),
                "warning_time": self._warning_time(thresholds),
            }
        )

    def metrics(self) -> dict[str, float]:
        """`warning_time` at the highest threshold that keeps to `FALSE_ALARMS`, if there is a curve."""
        return (
            {"warning_time": float(self._warning_time(self._false[self._allowed]))} if self._is_known else {}
        )

    @property
    def _allowed(self) -> int:
        return int(FALSE_ALARMS * len(self._false))

    def _warning_time(self, thresholds: Column) -> Column:
        return self._time[self._lowest.searchsorted(thresholds)]


def warning_curve(plan: Plan, rows: pd.DataFrame) -> pd.DataFrame:
    """`Alarms.curve` for `rows`, a table of predictions under this `plan`."""
    return Alarms(plan, rows, Lives.of(rows)).curve()
