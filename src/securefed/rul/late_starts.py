"""Records cut from whole lives, which teach a model to judge an asset that it first sees in mid-life."""

import numpy as np

from securefed.rul.fleet import Asset
from securefed.rul.held_out import lots_of
from securefed.rul.plan import Plan

CUTS, LARGE_FLEET = 2, 2000  # Of each asset, but one is enough in a fleet of this published size.
LENGTH = 0.6  # of a cut, in horizons


def late_starts(plan: Plan, lives: list[Asset]) -> list[Asset]:
    """Stretches of one asset's `lives` without the rows before them, if the plan expects late starts.

    They depend on that asset and the plan alone, and are part of its privacy unit.
    """
    if not plan.data.starts_late:
        return []
    length = LENGTH * plan.data.horizon
    # A cut may begin before a record does, so that every moment of it is as likely to be in one.
    spans = np.cumsum([life.age[-1] - life.age[0] + length for life in lives])
    size = (plan.privacy.assets if plan.privacy else plan.assets) or 0
    cuts, count = [], CUTS if size < LARGE_FLEET else 1
    for place in (np.arange(count) + lots_of(plan, lives[:1])) / count * spans[-1]:
        index = min(int(spans.searchsorted(place)), len(lives) - 1)
        life = lives[index]
        start = life.age[-1] - (spans[index] - place)
        first, end = life.age.searchsorted([start, start + length])
        if 0 < first < end:
            cuts.append(life.part(slice(first, end)))
    return cuts
