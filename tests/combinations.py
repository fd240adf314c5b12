"""Every combination of federation, model, strategy, aggregation and privacy, on a few assets."""

import math
import warnings
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from small_fleets import as_frame, make_federation

import securefed
from securefed.rul.data.federations import load_federation
from securefed.rul.fleet import Fleet
from securefed.rul.models import MODULES
from securefed.rul.training import foreign_settings

FEDERATIONS = ("own", "mosfet-sim", "mosfet-nasa", "turbofan")
WAYS = [*product(("fedavg", "fedper"), ("mask", "ckks", "plain")), ("local", None), ("central", None)]
COMBINATIONS = [
    (federation, {"model": model, "strategy": strategy, "aggregation": aggregation, "epsilon": epsilon})
    for federation, model, (strategy, aggregation), epsilon in product(
        FEDERATIONS, MODULES, WAYS, (math.inf, 3)
    )
]


@cache
def cut_down(name):
    if name == "own":
        small = make_federation()
        frames = {client: as_frame(fleet.train) for client, fleet in small.fleets.items()}
        loaded = load_federation(small.plan, frames=frames)
        fleets = {
            client: replace(own, test=small.fleets[client].test) for client, own in loaded.fleets.items()
        }
        return replace(loaded, fleets=fleets, assets=small.assets)
    whole = load_federation(name)
    fleets = {client: Fleet(fleet.train[:6], fleet.test[:2]) for client, fleet in whole.fleets.items()}
    return replace(whole, fleets=fleets)


def table_of(asset, data):
    """The asset as a user's file would hold it."""
    table = pd.DataFrame(asset.sensors, columns=data.features)
    for column in data.regime:
        table[column] = np.array([data.bins[column][0] - 1, *data.bins[column]])[asset.regime]
    return table.assign(**{data.asset: asset.name, data.time: asset.stamps})


def try_out(name, options, folder):
    """Train, predict and audit. Gives "works", or the reason of a refusal that came before training."""
    federation = cut_down(name)
    hidden = None if "hidden" in foreign_settings(options["model"]) else 4
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the fleet is too small
            result = securefed.run(federation, rounds=2, hidden=hidden, out=folder, **options)
    except securefed.InputError as refusal:
        assert not folder.exists()
        return str(refusal)

    client, fleet = next(iter(federation.fleets.items()))
    predicted = securefed.load(folder, client).predict(
        table_of(fleet.test[0], result.plan.data), every_row=True
    )
    assert predicted["rul"].between(0, result.plan.data.horizon).all()
    np.testing.assert_allclose(predicted["rul"], result.predictions["rul"][: len(predicted)], rtol=1e-4)
    if options["aggregation"]:
        audit = securefed.audit(folder, data=federation)
        assert bool(audit.findings) == (options["aggregation"] == "plain"), audit.findings
    return "works"
