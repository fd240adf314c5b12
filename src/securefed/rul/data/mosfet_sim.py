"""Simulated SiC MOSFETs, in the four test rounds of Söderkvist Vermelin et al. (2024), tables 1 to 3."""

import numpy as np

from securefed.errors import InputError
from securefed.rul.data.power_cycling import CYCLES_A_ROW, FEATURES, Load, simulate
from securefed.rul.fleet import Asset, Federation, Fleet
from securefed.rul.plan import Plan

SEED = 2024  # fixed and public: a run's seed changes its training, never the devices
DATA = {
    "asset": "device",
    "time": "cycle",
    "horizon": 100_000,
    "features": FEATURES,
    "ends_in_failure": True,
    "simulated": True,
}
# The paper's number for the round, its load, and its training (with validation) and test devices.
ROUNDS = {1: (Load(25), 3, 1), 2: (Load(23), 8, 2), 3: (Load(24), 8, 2), 5: (Load(25, seconds_on=15), 8, 2)}
PAPER_DEVICES = 34
MAX_DEVICES = 40_000


def load(devices: int = PAPER_DEVICES) -> Federation:
    """`devices` in all, shared out as in the paper. A larger fleet contains every smaller one's devices."""
    if not PAPER_DEVICES <= devices <= MAX_DEVICES:
        raise InputError(f"devices: mosfet-sim has {PAPER_DEVICES} to {MAX_DEVICES:,} (got {devices})")
    shares = np.cumsum([0, *(count for _, *counts in ROUNDS.values() for count in counts)])
    sizes = np.diff((shares * devices + PAPER_DEVICES // 2) // PAPER_DEVICES).reshape(-1, 2)
    fleets = {
        f"round-{number}": Fleet(
            train=[_device(number, "train", index) for index in range(train)],
            test=[_device(number, "test", index) for index in range(test)],
        )
        for number, (train, test) in zip(ROUNDS, sizes, strict=True)
    }
    clients = [{"name": name} for name in fleets]
    tables = {"name": "mosfet-sim", "data": DATA, "clients": clients, "training": {"target": "fraction"}}
    return Federation(Plan.parse(tables), fleets, int(sizes[:, 0].sum()))


def _device(number: int, role: str, index: int) -> Asset:
    sensors = simulate(ROUNDS[number][0], np.random.default_rng([SEED, number, role == "test", index]))
    cycles = CYCLES_A_ROW * np.arange(len(sensors))
    age = cycles.astype(np.float64)
    return Asset(f"{role}-{index + 1}", cycles, age, sensors, np.zeros(len(age), np.int64), age[-1] - age)
