"""Time and memory from files to a fleet page, at two sizes: python benchmarks/records.py [LAYOUT ...]

All rows are simulated. Each step runs in a new process, and its imports are not counted.
"""

import argparse
import resource
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from many_rows import in_new_process

SITES = "abc"
START = np.datetime64("2024-01-01T00:00")


def machines(random, folder, size):
    """Hourly readings of machines that fail about once a month, with four tables beside them."""
    count, hours = 4 * size, 8000
    machine, hour = np.repeat(np.arange(count), hours), np.tile(np.arange(hours), count)
    life = random.integers(500, 900, count)[machine]
    readings = {
        f"s{i}": (i * np.exp((hour % life - life) / 100) + random.normal(size=len(hour))).round(2)
        for i in range(4)
    }
    rows = pd.DataFrame({"time": START + hour.astype("timedelta64[h]"), "machine": machine})
    rows.assign(**readings).to_csv(folder / "telemetry.csv", index=False)
    rows[hour % life == life - 1].to_csv(folder / "failures.csv", index=False)
    rows.sample(5 * count, random_state=0).to_csv(folder / "repairs.csv", index=False)
    rows.sample(40 * count, random_state=1).assign(code=list("ABCD") * 10 * count).to_csv(
        folder / "errors.csv", index=False
    )
    pd.DataFrame({"machine": range(count), "model": list("xy") * (count // 2)}).to_csv(
        folder / "machines.csv", index=False
    )
    return folder


def spans(random, folder, size):
    """Many drives with eight start-stop rows each, of which few fail."""
    count = 1000 * size
    stops = random.integers(1, 2000, (count, 8)).cumsum(axis=1)
    fails = np.zeros((count, 8), int)
    fails[:, -1] = random.random(count) < 0.05
    errors = (random.poisson(0.1 + 2 * fails[:, -1:], (count, 8))).cumsum(axis=1)
    columns = {
        "start": np.hstack([0 * stops[:, :1], stops[:, :-1]]),
        "stop": stops,
        "fails": fails,
        "errors": errors,
    }
    rows = pd.DataFrame(
        {"serial": np.repeat(np.arange(count), 8)} | {name: own.ravel() for name, own in columns.items()}
    )
    rows.assign(heat=random.integers(20, 50, len(rows))).to_csv(folder / "drives.csv.gz", index=False)
    return folder / "drives.csv.gz"


def long(random, folder, size):
    """A row for each of eight sensors and each cycle."""
    lives = random.integers(150, 350, 20 * size)
    cycle = np.concatenate([np.arange(life) for life in lives])
    wear = np.exp((cycle - np.repeat(lives, lives)) / 50)
    readings = {f"s{i}": (i * wear + random.normal(size=len(wear))).round(3) for i in range(8)}
    rows = pd.DataFrame({"unit": np.repeat(np.arange(len(lives)), lives), "cycle": cycle} | readings)
    rows.melt(["unit", "cycle"], var_name="sensor").to_csv(folder / "long.csv", index=False)
    return folder / "long.csv"


LAYOUTS = {"machines": machines, "spans": spans, "long": long}


def write(layout, folder, size):
    random = np.random.default_rng(0)
    for site in SITES:
        (folder / site).mkdir()
    return [LAYOUTS[layout](random, folder / site, size) for site in SITES]


def measure(step, folder, paths):
    import securefed
    import securefed.reports.fleet
    import securefed.reports.run
    import securefed.rul.drafting.draft

    warnings.simplefilter("ignore")
    securefed.run("mosfet-sim", rounds=1, evidence=False)

    def used():
        return np.array([time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024])

    start = used()
    if step == "init":
        securefed.draft_plan(paths, folder / "plan.toml")
    elif step == "run":
        securefed.run(folder / "plan.toml", out=folder / "run", evidence=False)
    else:
        securefed.load(folder / "run").predict(paths[0], report=folder / "fleet.html")
    return used() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=list(LAYOUTS))
    for layout in parser.parse_args().layouts:
        for size in (1, 10):
            with tempfile.TemporaryDirectory() as scratch:
                paths = in_new_process(write, layout, Path(scratch), size)
                costs = {
                    step: in_new_process(measure, step, Path(scratch), paths)
                    for step in ("init", "run", "predict")
                }
            print(
                layout,
                f"x{size}:",
                ", ".join(f"{step} {cpu:.1f} s {memory:.0f} MB" for step, (cpu, memory) in costs.items()),
                flush=True,
            )


if __name__ == "__main__":
    main()
