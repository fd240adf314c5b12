"""Ways to cut up a federation for an experiment. They only make sense in simulation."""

import hashlib
from dataclasses import replace
from itertools import compress
from numbers import Integral

import numpy as np

from securefed.errors import InputError
from securefed.protocol.manifest import MAX_CLIENTS
from securefed.rul.dtw import dtw_split
from securefed.rul.fleet import Asset, Federation, Fleet
from securefed.rul.held_out import unlabelled
from securefed.rul.plan import Plan

CUTS_AN_ASSET = 5


def _balanced(plan: Plan, fleet: Fleet, clients: int, random: np.random.Generator) -> list[Fleet]:
    def deal(assets: list[Asset]) -> list[list[Asset]]:
        hands = np.array_split(random.permutation(len(assets)), clients)
        return [[assets[index] for index in np.sort(hand)] for hand in hands]

    return [Fleet(train, test) for train, test in zip(deal(fleet.train), deal(fleet.test), strict=True)]


SPLITS = {"balanced": _balanced, "dtw": dtw_split}


def split_clients(federation: Federation, clients: int, split: str) -> Federation:
    """Share the assets out among `clients` simulated clients, each within one of the original fleets."""
    plan, fleets = federation.plan, federation.fleets
    sizes = np.array([len(fleet.train) for fleet in fleets.values()])
    if split not in SPLITS:
        raise InputError(f"there is no split named {split!r}: choose from {', '.join(SPLITS)}")
    most = min(sizes.sum(), MAX_CLIENTS)
    if not isinstance(clients, Integral) or not len(fleets) <= clients <= most:
        raise InputError(f"clients must be from {len(fleets)} to {most} for this federation, not {clients}")
    counts = np.ones(len(fleets), dtype=int)
    for _ in range(clients - len(fleets)):
        counts[np.argmax(sizes / (counts + 1))] += 1
    random = np.random.default_rng(plan.training.seed)
    members, parts = [], {}
    for member, count in zip(plan.clients, counts, strict=True):
        whole = fleets[member.name]
        for number, part in enumerate(SPLITS[split](plan, whole, count, random), 1):
            name = f"{member.name}-{number}"
            members.append({"name": name, "group": member.group or member.name})
            parts[name] = replace(part, notes=whole.notes if number == 1 else (), tables=whole.tables)
    tables = plan.model_dump(exclude_unset=True) | {"clients": members, "split": split}
    return replace(federation, plan=Plan.parse(tables), fleets=parts)


def censor_at(federation: Federation, age: float) -> Federation:
    """Stop watching every training asset at this age, so that those which lived longer are still running."""
    if not 0 < age < np.inf:
        raise InputError(f"censor must be an age above 0, not {age}")

    def cut_life(life: Asset) -> Asset:
        if life.life <= age:
            return life
        seen = life.until(max(1, int(life.age.searchsorted(age, "right"))))
        return replace(seen, rul=seen.age[-1] - seen.age, failed=False)

    def cut(asset: Asset) -> Asset:
        return Asset.of_lives(list(map(cut_life, asset.lives)))

    fleets = {name: replace(own, train=list(map(cut, own.train))) for name, own in federation.fleets.items()}
    plan = Plan.parse(federation.plan.model_dump(exclude_unset=True) | {"censor": age})
    return replace(federation, plan=plan, fleets=fleets)


def hold_out(federation: Federation, share: float) -> tuple[Federation, dict[str, list[Asset]]]:
    """Set a share of each client's training assets aside, to score settings without the test assets.

    A hash of its name draws each asset's lot. Where epsilon protects assets, no lot may depend on which
    others exist, so the draw stands. Otherwise a client keeps one asset, and gives up one if it has two.
    """
    if not 0 < share < 1:
        raise InputError(f"holdout must lie between 0 and 1, not {share}")
    plan, fleets, held = federation.plan, {}, {}
    for client, fleet in federation.fleets.items():
        keys = (repr((plan.training.seed, client, asset.name)).encode() for asset in fleet.train)
        randoms = [np.random.default_rng(int.from_bytes(hashlib.sha256(key).digest())) for key in keys]
        lots = np.array([random.random() for random in randoms])
        aside = lots < share
        if len(lots) and not (plan.privacy and plan.privacy.unit == "asset"):
            aside[lots.argmin()] = True
            aside[lots.argmax()] = False
        held[client] = [
            Asset.of_lives([_with_sampled_rows(plan, life, randoms[i]) for life in fleet.train[i].lives])
            for i in np.flatnonzero(aside)
        ]
        kept, notes = list(compress(fleet.train, ~aside)), fleet.notes
        if not held[client]:
            notes += ("holdout set none of its assets aside, so the held-out scores leave it out",)
        elif not kept:
            notes += ("holdout set all its assets aside, so it adds only its noise to the training",)
            kept = [unlabelled(fleet.train[0])]
        fleets[client] = replace(fleet, train=kept, notes=notes)
    aside_in_all = sum(map(len, held.values()))
    if aside_in_all in (0, sum(len(fleet.train) for fleet in federation.fleets.values())):
        purpose = "train on" if aside_in_all else "score"
        raise InputError(f"holdout {share:g} leaves no asset at all to {purpose}: try another share or seed")
    return replace(federation, fleets=fleets), held


def _with_sampled_rows(plan: Plan, asset: Asset, random: np.random.Generator) -> Asset:
    """Take a failed asset's errors where a test record might end, which for a causal model equals a cut.

    These rows are chosen by their outcome, so the metrics that count running assets take all rows.
    """
    if plan.training.target == "fraction" or not asset.failed:
        return asset
    rows = np.arange(len(asset))
    likely = rows[(rows >= 0.1 * len(asset)) & (asset.rul <= 1.5 * plan.data.horizon)]
    ends = random.choice(likely if len(likely) else rows, CUTS_AN_ASSET)
    return replace(asset, sampled=np.isin(rows, ends))


def pooled_name(client: str, asset: Asset) -> str:
    """The name that a `client`'s `asset` has in `pooled`."""
    return repr((client, asset.name))


def pooled(fleets: dict[str, Fleet]) -> list[Asset]:
    """All training assets, under names that stay apart."""
    return [replace(a, name=pooled_name(client, a)) for client, fleet in fleets.items() for a in fleet.train]
