"""Reconstructing an asset's readings from gradients, in the worst case of one reading a gradient.

The observer learns on assets of its own how the inputs follow from a gradient, which works on any network.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, cast

import numpy as np

from securefed.audit import chance
from securefed.audit.evidence import CannotCheck
from securefed.audit.fleets import FleetSimulator
from securefed.audit.leakage import Measurement, Score, correlation, differences, under_each_scheme
from securefed.audit.simulator import Simulator
from securefed.audit.views import TARGET
from securefed.learning.trainer import Tensors
from securefed.protocol.learner import Query, Segment, Vector
from securefed.rul.features.own_past import residuals
from securefed.rul.features.pipelines import pipeline_of
from securefed.rul.fleet import Asset
from securefed.rul.plan import Plan
from securefed.rul.training import is_own

if TYPE_CHECKING:
    from securefed.rul.models.network import Network

ROWS = 60  # of an asset
ASSETS = 12  # The observer is tested on a third of them, and practises on the rest.
ENTRIES_A_LAYER, MOST_ENTRIES = 4096, 2**14  # of a gradient, among which the observer chooses
ENTRIES_AN_INPUT = 8  # that it chooses
PENALTY = 0.01  # of ridge regression, in mean variances


def reconstruct_readings(simulator: Simulator) -> Measurement:
    """Estimate the model's inputs at each row of an asset from that row's gradient."""
    if not isinstance(simulator, FleetSimulator):
        raise CannotCheck("the audit does not know which values of an embedded run's items are readings")
    plan, privacy = simulator.plan, simulator.plan.privacy
    if not plan.training.is_network:
        raise CannotCheck(f"the {plan.training.model} model has no gradients")
    learnt, network = simulator.opening[2].export(), cast("Network", simulator.model)
    assets = [max(asset.lives, key=len) for asset in simulator.assets[:ASSETS]]
    victim, tested = assets[0], max(1, len(assets) // 3)

    def rows_of(asset: Asset) -> tuple[Vector, Vector]:
        rows = asset.spread(ROWS)
        inputs = pipeline_of(plan).compute(plan, learnt, asset)[rows].astype(np.float64)
        return inputs, residuals(asset, plan.data.horizon)[rows]

    inputs, readings = map(np.concatenate, zip(*map(rows_of, assets[:tested]), strict=True))
    known_inputs, known_readings = map(np.concatenate, zip(*map(rows_of, assets[tested:]), strict=True))
    gradients = _gradients(network, plan, learnt, np.vstack([inputs, known_inputs]))
    telling = np.abs(_standard(gradients[len(inputs) :]).T @ _standard(known_inputs))
    chosen = np.unique(np.argsort(-telling, axis=0)[:ENTRIES_AN_INPUT])
    sent, known = np.split(gradients[:, chosen], [len(inputs)])
    inputs_behind, readings_behind = _ridge(known, known_inputs), _ridge(known_inputs, known_readings)

    vectors = known[simulator.random.integers(len(known), size=(simulator.testbed.clients, len(inputs)))]
    vectors[TARGET] = sent
    query = Query("gradient", (Segment(len(chosen), float(np.abs(vectors).max())),))
    if privacy:
        query = Query(query.label, query.segments, None, privacy.clip, privacy.trust == "distributed")
    queries, positions = simulator.with_whole_budget([query]), np.arange(len(chosen))
    seen = simulator.testbed.observe(queries, positions, vectors)
    scores = {view: _score(inputs, inputs_behind(own)) for view, own in seen.items()}

    sensor = int(np.argmax(readings_behind(known_inputs).var(axis=0) / (known_readings.var(axis=0) + 1)))

    ages = victim.age[victim.spread(ROWS)]

    def trace(estimate: Vector) -> list[float]:
        guessed = np.clip(inputs_behind(estimate), known_inputs.min(axis=0), known_inputs.max(axis=0))
        return readings_behind(guessed)[: len(ages), sensor].tolist()

    estimates = under_each_scheme(simulator, queries, positions, vectors, seen)
    estimates["sums"] = seen["allied_sums"] - (simulator.testbed.terms("allied_sums") - 1) * known.mean(
        axis=0
    )
    picture = {
        "sensor": plan.data.features[sensor],
        "age": ages.tolist(),
        "truth": readings[: len(ages), sensor].tolist(),
        "seen": {name: trace(estimate) for name, estimate in estimates.items()},
    }
    method = (
        "A worst case, which the plan itself does not send: each gradient comes from a single reading. "
        "The score is on the model's inputs, which the observer has learnt to read from a gradient."
    )
    return Measurement("rank correlation", 0.0, scores, method, picture)


def _score(truth: Vector, guess: Vector) -> Score:
    """The guesses of one row depend on each other, so each pair of rows counts as a single coin."""
    agreement = (differences([_standard(truth)]) * differences([_standard(guess)])).sum(axis=1)
    value = correlation(list(truth.T), list(guess.T)).value
    return Score(value, chance.of_signs(agreement, np.ones(len(agreement))))


def _gradients(network: Network, plan: Plan, learnt: Tensors, inputs: Vector) -> Vector:
    """For each row, the first entries of each layer's gradient, for an error of one and after any clip."""
    import torch

    from securefed.dp.generator import OwnGenerator
    from securefed.dp.modules import trainable

    module, gradients = network.trained(plan, learnt), []
    weights = list(trainable(module).values())
    for row in inputs.astype(np.float32):
        with OwnGenerator(0) if is_own(plan.training.model) else nullcontext():
            output = module(network.inputs(plan, row[None])[None]).sum()
        parts = [part.ravel() for part in torch.autograd.grad(output, weights, materialize_grads=True)]
        gradient = torch.cat([part[:ENTRIES_A_LAYER] for part in parts])[:MOST_ENTRIES].double().numpy()
        if plan.privacy:
            gradient *= plan.privacy.clip / max(float(torch.cat(parts).norm()), plan.privacy.clip)
        gradients.append(gradient)
    return np.nan_to_num(gradients)


def _standard(values: Vector) -> Vector:
    return (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-9)


def _ridge(given: Vector, wanted: Vector) -> Callable[[Vector], Vector]:
    """The ridge regression of the rows of `wanted` on those of `given`."""
    mean = given.mean(axis=0)
    products = (given - mean).T @ (given - mean)
    penalty = (PENALTY * products.diagonal().mean() + 1e-30) * np.eye(len(mean))
    weights = np.linalg.solve(products + penalty, (given - mean).T @ wanted)
    return lambda rows: (rows - mean) @ weights + wanted.mean(axis=0)
