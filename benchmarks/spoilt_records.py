"""What spoilt records do to predictions, and what `predict` catches: python benchmarks/spoilt_records.py

It uses the C-MAPSS test engines that have at most 30 cycles left.
"""

from dataclasses import replace

import numpy as np

import securefed
from securefed.rul.checks.faults import Examiner
from securefed.rul.checks.profile import Profile
from securefed.rul.data.federations import load_federation

TELLING = 10  # the static pressure after the high-pressure compressor


def frozen(engine, rows, columns=slice(None)):
    sensors, rows = engine.sensors.copy(), min(rows, len(engine) - 1)
    sensors[-rows:, columns] = sensors[-rows - 1, columns]
    return replace(engine, sensors=sensors)


def unread(engine, column):
    return replace(engine, sensors=np.where(np.arange(21) == column, np.nan, engine.sensors))


def starting_at(engine, row):
    row = min(max(row, 0), len(engine) - 5)
    columns = {name: getattr(engine, name)[row:] for name in ("stamps", "sensors", "regime", "rul")}
    return replace(engine, age=engine.age[row:] - engine.age[row], **columns)


CASES = {
    **{f"all frozen for {rows}": lambda own, rows=rows: frozen(own, rows) for rows in (5, 10, 20, 40)},
    "one frozen for 40": lambda own: frozen(own, 40, TELLING),
    "one never read": lambda own: unread(own, TELLING),
    **{f"first {rows} missing": lambda own, rows=rows: starting_at(own, rows) for rows in (32, 65, 100)},
    **{
        f"last {rows} only": lambda own, rows=rows: starting_at(own, len(own) - rows) for rows in (50, 30, 10)
    },
}

federation = load_federation("turbofan")
models = securefed.run(federation).predictors
dying = {name: [own for own in fleet.test if own.rul[-1] <= 30] for name, fleet in federation.fleets.items()}


def unchecked(name, engines):
    return models[name].table(engines).groupby("asset")["rul"].last().to_numpy()


for case, spoil in CASES.items():
    added, caught = [], []
    for name, model in models.items():
        spoilt = [spoil(engine) for engine in dying[name]]
        examiner = Examiner(model.plan, model.learnt, model.profiles[0], whole_histories=False)
        caught += [bool(examiner.examine(engine).faults[-1]) for engine in spoilt]
        if name in ("FD001", "FD003"):
            added += list(unchecked(name, spoilt) - unchecked(name, dying[name]))
    print(f"{case}: {np.mean(added):+.1f} cycles, {sum(caught)} of {len(caught)} left empty")

for name, fleet in federation.fleets.items():
    wear = Profile.of(fleet.train, federation.plan.data.model_copy(update={"time_unit": "days"})).wear
    found = [
        np.mean([wear.starts_worn(starting_at(own, len(own) - n)) for own in dying[name]]) for n in (10, 30)
    ]
    print(f"{name} by wear: {found[0]:.0%} from the last 10 cycles, {found[1]:.0%} from the last 30")
