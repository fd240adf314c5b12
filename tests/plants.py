"""Simulated plants whose machines fail, are serviced and run on, in the tables that a plant keeps."""

from pathlib import Path

import numpy as np
import pandas as pd

START = pd.Timestamp("2024-01-01")
LIFE = {"light": 40, "heavy": 70}  # in days, by model
FILES = {
    "train": "telemetry.csv",
    "failures": "failures.csv",
    "repairs": "maintenance.csv",
    "attributes": "machines.csv",
    "events": "errors.csv",
}


def plant(seed, machines=10, days=200):
    """`heat` rises towards a failure, `hum` is noise, and the error E1 comes in a life's last days."""
    random, rows = np.random.default_rng(seed), {name: [] for name in FILES}
    for number in range(machines):
        name, model, day = f"M{seed}-{number}", list(LIFE)[number % 2], -1
        rows["attributes"].append((name, model, 10 + number % 3))
        while day < days:
            life, service = int(LIFE[model] * random.uniform(0.7, 1.3)), 1 + int(random.exponential(200))
            for age in range(1, min(life, service, days - day) + 1):
                heat = 60 + 10 * np.exp((age - life) / 12) + random.normal()
                rows["train"].append((day + age, name, round(heat, 2), round(random.normal(5, 1), 2)))
                if random.random() < (0.5 if life - age < 5 else 0.02):
                    rows["events"].append((day + age, name, "E1" if life - age < 5 else "E2"))
            day += min(life, service)
            if day <= days:
                rows["failures" if life <= service else "repairs"].append((day, name, "pump"))
    columns = {"train": ["heat", "hum"], "failures": ["part"], "repairs": ["part"], "events": ["code"]}
    tables = {"attributes": pd.DataFrame(rows["attributes"], columns=["machine", "model", "power"])}
    for name, others in columns.items():
        table = pd.DataFrame(rows[name], columns=["date", "machine", *others])
        tables[name] = table.assign(date=START + pd.to_timedelta(table["date"], "D"))
    return tables


def write_plant(folder, tables):
    Path(folder).mkdir(parents=True)
    for name, table in tables.items():
        table.to_csv(Path(folder, FILES[name]), index=False)
    return Path(folder)
