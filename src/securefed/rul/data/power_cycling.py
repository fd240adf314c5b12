"""A simulated power-cycling test of one wire-bonded SiC MOSFET.

Each pulse of current heats the junction, and the swing of temperature grows a crack under every bond
wire (Coffin-Manson, with an Arrhenius term for the cooling water). Cracks raise the resistance and so
the heat. A wire whose crack is through lifts off and leaves its current to the others, until too few remain.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

CYCLES_A_ROW = 200  # the same for every device, so that the spacing says nothing of its life
MAX_ROWS = 2500
WIRES = 6
GRID = np.linspace(0, 1, 241)  # from a new device to a failed one

REFERENCE_MOHM = 66.5
REFERENCE_WATTS = 25**2 * REFERENCE_MOHM / 1000
REFERENCE_CYCLES = 30_000
COFFIN_MANSON = 3.0
ON_TIME_EXPONENT = 0.45
BOND_WEAKNESS = 0.1  # log life lost for each mOhm, beyond the heat: a small bond both resists and cracks
LIFE_SCATTER = 0.3  # in log life, and visible in no reading
WATER_ACCELERATION = 0.03  # of crack growth, for each kelvin
MOHM_A_KELVIN = 0.22

FEATURES = (
    "end_voltage",
    "end_resistance",
    "residual_resistance",
    "cleaned_residual_resistance",
    "min_temperature",
    "max_temperature",
    "min_block_temperature_1",
    "max_block_temperature_1",
    "min_block_temperature_2",
    "max_block_temperature_2",
    "min_water_inlet_temperature",
    "max_water_inlet_temperature",
    "min_water_outlet_temperature",
    "max_water_outlet_temperature",
    "mean_block_temperature",
    "block_resistance",
    "residual_block_resistance",
    "cleaned_residual_block_resistance",
)


@dataclass(frozen=True)
class Load:
    """The pulses of a test: their current in `amperes`, and their length in `seconds_on`."""

    amperes: float
    seconds_on: float = 10


def simulate(load: Load, random: np.random.Generator) -> Floats:
    """One device's `FEATURES`, with a row every `CYCLES_A_ROW` cycles until it fails."""
    lot_spread = np.interp(load.amperes, [22, 25], [3.2, 5.2])  # as in the two measured lots
    new = REFERENCE_MOHM + lot_spread * 2.2 * np.tanh(random.normal() / 2)
    rise, cycles = _wear(load, new, random)
    water = 25 + _wander(random, MAX_ROWS, 0.8, 60) + _wander(random, MAX_ROWS, 0.25, 4)
    worn = CYCLES_A_ROW * np.cumsum(np.exp(WATER_ACCELERATION * (water - 25)))
    rows = max(int(np.searchsorted(worn, cycles[-1])), 10)
    resistance = new + np.interp(worn[:rows] - worn[0], cycles, rise)
    return _readings(load, resistance, water[:rows], random)


def _wear(load: Load, new: float, random: np.random.Generator) -> tuple[Floats, Floats]:
    """The rise in resistance along `GRID`, and the cycles that it takes to get there."""
    # The strongest wires go at once when the others have left them the whole current.
    lift_offs = np.r_[
        random.uniform(0.15, 1.6), 1 - 0.1 * random.uniform(0, 1, WIRES - 3) * random.uniform(1.2, 2)
    ]
    lifted = (GRID[:, None] >= lift_offs).sum(axis=1)
    cracks = np.r_[0, np.cumsum(random.gamma(0.12, size=len(GRID) - 1))]
    cracks = (0.5 * cracks / cracks[-1] + 0.5 * GRID) ** random.lognormal(0.1, 0.3)
    wires_mohm = random.lognormal(np.log(1.6), 0.35)
    rise = random.lognormal(np.log(4.4), 0.33) * cracks + wires_mohm * lifted / (WIRES - lifted)

    watts = load.amperes**2 * (new + rise) / 1000
    speed = (watts / REFERENCE_WATTS) ** COFFIN_MANSON * (load.seconds_on / 10) ** ON_TIME_EXPONENT
    speed *= (WIRES / (WIRES - lifted)) ** 0.7
    strength = np.exp(-BOND_WEAKNESS * (new - REFERENCE_MOHM) + LIFE_SCATTER * random.normal())
    return rise, REFERENCE_CYCLES * strength * np.r_[0, np.cumsum(np.diff(GRID) / speed[:-1])]


def _readings(load: Load, resistance: Floats, water: Floats, random: np.random.Generator) -> Floats:
    rows = len(resistance)

    def measured(truth: Floats, noise: float, offset: float = 0.0) -> Floats:
        return truth + random.normal(random.normal(0, offset), noise, rows)

    resistance = resistance + MOHM_A_KELVIN * (water - 25) + _wander(random, rows, 0.3, 40)
    watts = load.amperes**2 * resistance / 1000
    duty = load.seconds_on / (load.seconds_on + 10)
    case = water + random.normal(0.985, 0.035) * watts * (2 * duty) ** 0.4 + _wander(random, rows, 0.2, 80)
    swing = random.normal(0.078, 0.002) * watts
    block = water + 0.3 * load.amperes**2 * duty * REFERENCE_MOHM / 1000 + 0.01 * watts

    volts = measured(load.amperes * resistance / 1000, 0.002)
    end_resistance = 1000 * volts / load.amperes
    case_range = [measured(case + side * swing, 0.08) for side in (-0.5, 0.5)]
    probes = [measured(middle, 0.05, 0.3) for middle in (block, block + 0.5, water, water + 1.2)]
    ranges = [measured(probe + side * 0.15, 0.03) for probe in probes for side in (-1, 1)]
    mean_block = np.mean(ranges[:4], axis=0)
    block_resistance = end_resistance[0] + MOHM_A_KELVIN * (mean_block - mean_block[0])
    by_case = end_resistance - end_resistance[0] - MOHM_A_KELVIN * (case_range[1] - case_range[1][0])
    by_block = end_resistance - block_resistance
    return np.column_stack(
        [
            *(volts, end_resistance, by_case, _cleaned(by_case)),
            *(*case_range, *ranges, mean_block),
            *(block_resistance, by_block, _cleaned(by_block)),
        ]
    )


def _wander(random: np.random.Generator, rows: int, size: float, memory: int) -> Floats:
    """Stationary noise of standard deviation `size`, which forgets its past over `memory` rows."""
    knots = random.normal(0, size * 1.5**0.5, rows // memory + 3)
    return np.interp(random.uniform() + np.arange(rows) / memory, np.arange(len(knots)), knots)


def _cleaned(values: Floats) -> Floats:
    """The median of each row and the two before it."""
    padded = np.r_[values[0], values[0], values]
    a, b, c = padded[:-2], padded[1:-1], padded[2:]
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
