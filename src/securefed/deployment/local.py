"""A site's own data and learner, checked against the plan before the site joins."""

import hashlib
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from torch import nn

from securefed.deployment.site import Site, within
from securefed.deployment.start import network_of
from securefed.errors import InputError
from securefed.learning.trainee import Tensors, Trainee
from securefed.rul.data.assets import read_assets
from securefed.rul.data.federations import load_federation
from securefed.rul.fleet import Fleet
from securefed.rul.models import model_of
from securefed.rul.plan import Plan


def read_fleet(plan: Plan, site: Site, home: Path) -> Fleet:
    source = site.data
    if source.dataset:
        folder = within(home, source.folder) if source.folder else None
        federation = load_federation(source.dataset, data=folder, devices=source.devices)
        for key, value in federation.plan.data:
            if key not in ("horizon", "credit") and getattr(plan.data, key) != value:
                raise InputError(f"the plan's data.{key} must be {value!r} for {source.dataset}")
        if (name := source.client or site.name) not in federation.fleets:
            raise InputError(
                f"data.client: {source.dataset} has {', '.join(federation.fleets)}, not {name!r}"
            )
        return federation.fleets[name]
    if not source.train:
        raise InputError('the site file names no data: put train = "<path>" under [data]')
    train, notes = read_assets(within(home, source.train), plan.data, role="train")
    if not source.test:
        return Fleet(train, [], notes)
    test, test_notes = read_assets(within(home, source.test), plan.data, role="test")
    return Fleet(train, test, (*notes, *(f"test data: {note}" for note in test_notes)))


def hash_of(fleet: Fleet) -> str:
    state = hashlib.sha256()
    for asset in fleet.train:
        state.update(repr((asset.name, len(asset), bool(asset.failed))).encode())
        sensors = asset.sensors
        if asset.gaps is not None:  # stored hashes have each gap filled from the row before, in any regime
            sensors = pd.DataFrame(sensors).mask(asset.gaps).ffill().to_numpy()
        for column in (asset.age, sensors, asset.regime, asset.rul):
            state.update(column.tobytes())
    return state.hexdigest()


def build_learner(plan: Plan, site: Site, fleet: Fleet, start: Tensors) -> Trainee:
    if not start and site.device == "cpu":
        return model_of(plan).learner(plan, site.name, fleet.train)
    network = network_of(plan)
    try:
        torch.zeros(1, device=site.device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"device: torch cannot use {site.device!r} on this machine") from None

    def build(plan: Plan, width: int) -> nn.Module:
        module = network.build(plan, width)
        own = module.state_dict()
        for name, tensor in own.items():
            # Under FedPer the head is not in the file, and is learnt anew.
            if start and not (name.startswith("head.") and name not in start):
                if name not in start or start[name].shape != tensor.shape:
                    raise InputError(f"the model to start from does not fit the plan's: see its layer {name}")
                tensor.copy_(torch.from_numpy(start[name]))
        return module.to(site.device)

    return replace(network, build=build).learner(plan, site.name, fleet.train)
