"""The last step of a run, simulated or deployed: each site scores the model, and learns whether joining paid.

It comes after the model is saved, sends nothing, and turns any failure of its own into a warning.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import pandas as pd

from securefed.errors import cause_of
from securefed.experiments.alone import plan_alone, predict_alone, with_few_steps
from securefed.experiments.progress import progress_bar
from securefed.experiments.result import Result
from securefed.rul.adequacy import name_clients
from securefed.rul.calibrated import SelfScoring
from securefed.rul.evidence import FEWEST_FAILURES, SiteEvidence, count_failures, site_evidence
from securefed.rul.fleet import Asset, Fleet
from securefed.rul.metrics import OwnMetrics, summarise
from securefed.rul.outcomes import Outcomes
from securefed.rul.splits import pooled_name
from securefed.rul.task import FleetTask


def with_unseen(
    result: Result,
    tasks: Mapping[str, FleetTask],
    fleets: Mapping[str, Fleet],
    metrics: OwnMetrics | None = None,
) -> Result:
    """The `result` with scores for the clients that have no test assets, from their finished `tasks`."""
    lacking = {name: fleet for name, fleet in fleets.items() if not fleet.test}
    if not lacking or result.validation:
        return result
    try:
        if result.plan.training.strategy == "central":
            rows = _unpooled(next(iter(tasks.values())).unseen(), lacking)
        else:
            rows = pd.concat([tasks[name].unseen() for name in lacking], ignore_index=True)
        if rows.empty:
            return result
        return replace(result, held_out=rows, validation=summarise(result.plan, rows, metrics))
    except Exception as error:
        return result.warned(
            f"the model is not affected, but scoring it on held-out assets failed: {cause_of(error)}"
        )


def with_evidence(
    result: Result,
    fleets: Mapping[str, Fleet],
    held_out: Mapping[str, list[Asset]] | None = None,
    *,
    train_alone: bool = True,
    device: str = "cpu",
    progress: bool = False,
) -> Result:
    """The `result` with its `evidence`, and with a warning where the model is worse than age alone.

    Args:
        result: a run with its predictions.
        fleets: by client, the assets of that run.
        held_out: by client, the assets that `holdout` took out of those fleets.
        train_alone: whether each site trains the model on its own assets, to compare it with.
        device: the torch device for that training.
        progress: shows a progress bar for it.
    """
    plan, evidence, failed = result.plan, {}, defaultdict[str, list[str]](list)
    is_alone = plan.training.strategy == "local" or (len(plan.clients) == 1 and not plan.privacy)
    train_alone, own_plan = train_alone and not is_alone, cache(partial(plan_alone, plan))
    scored = result.scored_rows()

    def judge(name: str, fleet: Fleet) -> SiteEvidence:
        shared, alone, predictor = scored.get(name), None, result.predictors[name]
        unseen = not fleet.test and not held_out
        compare = partial(site_evidence, plan, fleet.train, unseen=unseen)
        if shared is None or count_failures(Outcomes.of(plan, shared)) < FEWEST_FAILURES:
            return compare(shared, None)
        assets = fleet.test or (held_out[name] if held_out else _assets_in(shared, fleet.train))
        by_other_weights = unseen and plan.training.federated and not plan.privacy
        in_folds = by_other_weights and isinstance(predictor.model, SelfScoring)
        if by_other_weights and not in_folds and len(assets) < len(fleet.train):
            # A trial training has predicted these, and a member may have poisoned only the model that is
            # kept. That one knows the assets, so it has no excuse for being worse than age alone on them.
            kept = predictor.table(assets)
            shared = kept if compare(kept, None)["worse_than_age"] else shared
        if train_alone:
            try:
                settings = with_few_steps(own_plan(), len(fleet.train)) if plan.privacy else own_plan()
                task = FleetTask(settings, name, fleet.train, predictor.model, device=device)
                shared, alone = _on_the_same_rows(shared, predict_alone(task, assets, in_folds=in_folds))
            except Exception as error:
                failed[f"training alone failed ({cause_of(error)})"].append(name)
        return compare(shared, alone)

    with progress_bar("each client alone", progress and train_alone) as report:
        for done, (name, fleet) in enumerate(fleets.items(), 1):
            try:
                evidence[name] = judge(name, fleet) | {"scored_on": "test" if fleet.test else "held-out"}
            except Exception as error:
                failed[f"the comparison failed ({cause_of(error)})"].append(name)
            report(done / len(fleets))
    warnings = [
        f"the model is not affected, but {cause} at {name_clients(own)}" for cause, own in failed.items()
    ]
    if worse := [name for name, own in evidence.items() if own["worse_than_age"]]:
        poisoned = "; or a member may have poisoned it" if plan.training.federated else ""
        warnings.append(
            f"the model is WORSE THAN AGE ALONE at {name_clients(worse)}, so do not act on it there. "
            f"It may have had too few assets or rounds, or too much noise{poisoned}"
        )
    return replace(result, evidence=evidence).warned(*warnings)


def _assets_in(rows: pd.DataFrame, assets: Sequence[Asset]) -> list[Asset]:
    names = set(rows["asset"].unique())
    return [asset for asset in assets if asset.name in names]


def _on_the_same_rows(shared: pd.DataFrame, alone: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    if not shared["asset"].array.equals(alone["asset"].array):
        shared = shared[shared["asset"].isin(alone["asset"].unique())].sort_values("asset", kind="stable")
        alone = alone[alone["asset"].isin(shared["asset"].unique())].sort_values("asset", kind="stable")
    return shared, alone


def _unpooled(rows: pd.DataFrame, fleets: Mapping[str, Fleet]) -> pd.DataFrame:
    """Those predictions for pooled assets that belong to these `fleets`, under their own names."""
    clients, names = {}, {}
    for client, fleet in fleets.items():
        for asset in fleet.train:
            clients[pooled_name(client, asset)], names[pooled_name(client, asset)] = client, asset.name
    rows = rows[rows["asset"].isin(names)].reset_index(drop=True)
    return rows.assign(client=rows["asset"].map(clients), asset=rows["asset"].map(names))
