"""Each feature at a usual size and at ten times that: python benchmarks/scaling.py [memory] [api] [cli]

The fleets are simulated, and no default was chosen on them. Times are CPU seconds, and runs have 30 rounds.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import chdir
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd

import securefed

USUAL = {"clients": 4, "assets": 200, "rows": 150, "features": 12, "hidden": 32}
SIZES = {"usual": USUAL} | {f"10x {name}": USUAL | {name: 10 * size} for name, size in USUAL.items()}
RUNS = {
    "run": {},
    "epsilon 3": {"epsilon": 3},
    "ckks": {"aggregation": "ckks"},
    "dropouts": {"epsilon": 3, "dropouts": 1},
    "gbdt": {"model": "gbdt"},
}


def write_fleets(clients, assets, rows, features):
    random = np.random.default_rng(0)
    drift = random.normal(size=features)

    def asset(number):
        life = int(rows * random.uniform(0.6, 1.4))
        wear = np.exp((np.arange(life) - life) / (rows / 4))
        readings = 100 + 6 * wear[:, None] * drift + random.normal(size=(life, features))
        return pd.DataFrame(readings.round(3)).add_prefix("s").assign(unit=number, cycle=np.arange(life))

    paths = [f"plant-{number}.csv" for number in range(clients)]
    for number, path in enumerate(paths):
        pd.concat(map(asset, range(number, assets, clients))).to_csv(path, index=False)
    return paths


def jobs(paths, hidden):
    """Each feature as a Python call and as a command line."""

    def flags(options):
        return [f"--{name}={value}" for name, value in options.items()]

    yield "init", lambda: securefed.draft_plan(paths), ["init", *paths]
    for name, own in RUNS.items():
        options = {"rounds": 30, "out": name, **own}
        if "model" not in own:
            options["hidden"] = hidden
        if "epsilon" in own:
            options["assets"] = 2000
        yield (
            name,
            lambda options=options: securefed.run("plan.toml", **options),
            ["run", "plan.toml", *flags(options)],
        )
    yield "predict", lambda: securefed.load("run").predict(paths[0]), ["predict", "run", paths[0]]
    yield "audit", lambda: securefed.audit("epsilon 3"), ["audit", "epsilon 3"]
    options = {
        "epsilon": 3,
        "assets": 2000,
        "rounds": 30,
        "hidden": hidden,
        "seeds": 1,
        "jobs": 1,
        "out": "sweep",
    }
    yield "sweep", lambda: securefed.sweep("plan.toml", **options), ["sweep", "plan.toml", *flags(options)]


def call(function):
    started = time.process_time()
    function()
    return time.process_time() - started


def command(arguments):
    """Its CPU seconds and its peak memory in MB."""
    program = Path(sys.executable).with_name("securefed")
    process = subprocess.Popen([program, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def time_features(interface):
    print(f"\n{interface:14}" + "".join(f"{name:>10}" for name, *_ in jobs([""], 0)))
    if interface == "api":
        time_row(interface, "with imports", **USUAL)
    for label, size in SIZES.items():
        time_row(interface, label, **size)


def time_row(interface, label, hidden, **fleet):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        work = jobs(write_fleets(**fleet), hidden)
        times = [call(function) if interface == "api" else command(line)[0] for _, function, line in work]
    print(f"{label:14}" + "".join(f"{seconds:10.2f}" for seconds in times), flush=True)


def memory():
    print(f"\n--help takes {command(['--help'])[0]:.2f} CPU s")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        securefed.draft_plan(write_fleets(4, 40, 150, 12), epsilon=8)
        for rounds in (300, 3000):
            seconds, peak = command(["run", "plan.toml", f"--rounds={rounds}", "--hidden=1000"])
            print(f"{rounds:5} private rounds: {seconds:5.1f} CPU s, peak {peak:.0f} MB")


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    for section in sys.argv[1:] or ("memory", "api", "cli"):  # a child inherits its peak memory
        memory() if section == "memory" else time_features(section)
