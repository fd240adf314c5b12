"""How far, how fast and which way an asset has drifted from its own past."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from securefed.rul.features.own_past import Floats, departures, in_noise_units, joined_columns
from securefed.rul.fleet import Asset

SHORT_MEMORY, LONG_MEMORY = 0.04, 0.12  # in horizons
KNEE = 2.0  # in units of noise: a sensor's drift counts in full up to here, and as its logarithm beyond
USUAL_DRIFT = 0.5
FAINT_DRIFT = 0.2  # below this a direction is mostly noise, and fades out

# Clipping shares an asset's gradient out by the size of each feature, so these gains decide what a
# privacy budget is spent on. None has a unit.
GAINS = {"drift": 2.0, "growth": 2.0, "spread": 8.0, "switching": 1.5}
AGE_GAINS = {"rul": 10.0, "fraction": 2.0}  # by target
SHARE_GAIN = 2.25

LONGEST_GAP = 30.0  # in memories; by then nothing is left to forget
BLOCK = 200.0  # in memories, so that exp(BLOCK) times a reading stays finite


def moving_average(values: Floats, gaps: Floats) -> Floats:
    """The mean of the rows so far, whose weights decay as exp(-time). `gaps` is the time before each row."""
    gaps = np.minimum(gaps, LONGEST_GAP)
    clock = gaps.cumsum(0)[..., None]
    fastest = clock[:, 0] if gaps.ndim == 1 else gaps.max(axis=1).cumsum()  # of lives that lie side by side
    starts = np.flatnonzero(np.diff(fastest // BLOCK, prepend=-1)).tolist()
    means, weight = np.zeros_like(values), np.zeros(1)
    for start, end in zip(starts, [*starts[1:], len(clock)], strict=True):
        before = max(start - 1, 0)
        weights = np.exp(clock[start:end] - clock[before])
        totals = weight + weights.cumsum(0)
        means[start:end] = (weight * means[before] + (weights * values[start:end]).cumsum(0)) / totals
        weight = totals[-1] / weights[-1]
    return means


def trend(asset: Asset, horizon: float, target: str = "rul") -> NDArray[np.float32]:
    """Five summaries that treat all sensors alike, and then each sensor's signed share of the drift."""
    departed, noise = departures(asset)
    age = np.minimum(asset.age, 1e12 * horizon) / horizon
    gaps, rows = np.diff(age, axis=0, prepend=age[:1]), np.ones_like(age).cumsum(0)

    def squashed(values: Floats) -> NDArray[np.float32]:
        return np.arcsinh(in_noise_units(values, KNEE * noise), dtype=np.float32)

    def size(sensors: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.sqrt(np.square(sensors).mean(-1))

    drifts = squashed(moving_average(departed, gaps / LONG_MEMORY))
    drift = size(drifts)
    summaries: dict[str, NDArray[np.floating]] = {
        "drift": drift - USUAL_DRIFT,
        "growth": size(squashed(moving_average(departed, gaps / SHORT_MEMORY))) - drift,
        "spread": size(squashed(np.sqrt(np.square(departed).cumsum(0) / rows[..., None]))) - drift,
        "switching": (np.diff(asset.regime, axis=0, prepend=asset.regime[:1]) != 0).cumsum(0) / rows - 0.5,
    }
    length = np.hypot(drift, FAINT_DRIFT) * drifts.shape[-1] ** 0.5
    columns: list[NDArray[np.floating]] = [
        *(gain * summaries[name] for name, gain in GAINS.items()),
        AGE_GAINS[target] * (age - 1) / (age + 1),
        SHARE_GAIN * drifts / length[..., None],
    ]
    return joined_columns(columns, age)


def trend_names(sensors: Sequence[str]) -> list[str]:
    return [*GAINS, "age", *(f"{sensor} share" for sensor in sensors)]
