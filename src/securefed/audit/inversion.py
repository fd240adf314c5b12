"""Reconstructing an asset's readings from gradients, in the worst case of one reading a gradient."""

from typing import TYPE_CHECKING, cast

import numpy as np

from securefed.audit.bench import Bench
from securefed.audit.evidence import CannotCheck
from securefed.audit.leakage import Measured, correlation, under_each_scheme
from securefed.audit.views import TARGET
from securefed.protocol.learner import Query, Segment, Vector
from securefed.rul.features.own_past import residuals
from securefed.rul.features.pipelines import pipeline_of
from securefed.rul.fleet import Asset

if TYPE_CHECKING:
    from torch import nn

    from securefed.rul.models.network import Network

ROWS = 60  # of the asset
UNITS = 16  # of the first layer, whose gradients the observer reads
PRACTICE_ASSETS = 12


def reconstruct_readings(bench: Bench) -> Measured:
    plan, learner = bench.plan, bench.opening[2]
    if not plan.training.is_network:
        raise CannotCheck(f"the {plan.training.model} model has no gradients")
    learnt, pipeline, privacy = learner.export(), pipeline_of(plan), plan.privacy
    network = cast("Network", bench.experiment.model)
    module = network.trained(plan, learnt)
    victim, *others = bench.assets[: 1 + PRACTICE_ASSETS]

    def rows_of(asset: Asset) -> tuple[Vector, Vector]:
        rows = asset.spread(ROWS)
        inputs = pipeline.compute(plan, learnt, asset)[rows].astype(np.float64)
        return inputs, residuals(asset, plan.data.horizon)[rows]

    inputs, readings = rows_of(victim)
    known_inputs, known_readings = map(np.concatenate, zip(*map(rows_of, others), strict=True))
    clip = privacy.clip if privacy else None
    rest = _gradients(module, network, bench.random.permutation(known_inputs)[:ROWS], clip)
    vectors = rest[bench.random.integers(len(rest), size=(bench.testbed.clients, len(inputs)))]
    vectors[TARGET] = _gradients(module, network, inputs, clip)

    segment = Segment(vectors.shape[-1], float(np.abs(vectors).max()))
    distributed = bool(privacy and privacy.trust == "distributed")
    queries = bench.with_whole_budget([Query("gradient", (segment,), None, clip, distributed)])
    places = np.arange(segment.length)
    seen = bench.testbed.observe(queries, places, vectors)
    width = inputs.shape[1]
    scores = {
        view: correlation(list(inputs.T), list(_inputs_behind(own, width).T)) for view, own in seen.items()
    }

    # The observer learns on assets of its own how the model's inputs follow from a sensor's readings.
    design = np.column_stack([known_inputs, np.ones(len(known_inputs))])
    weights = np.linalg.solve(design.T @ design + np.eye(width + 1), design.T @ known_readings)
    sensor = int(np.argmax((design @ weights).var(axis=0) / (known_readings.var(axis=0) + 1)))

    def trace(estimate: Vector) -> list[float]:
        guessed = np.clip(_inputs_behind(estimate, width), known_inputs.min(axis=0), known_inputs.max(axis=0))
        return (guessed @ weights[:-1, sensor] + weights[-1, sensor]).tolist()

    estimates = under_each_scheme(bench, queries, places, vectors, seen) | {"sums": seen["allied_sums"]}
    picture = {
        "sensor": plan.data.features[sensor],
        "age": victim.age[victim.spread(ROWS)].tolist(),
        "truth": readings[:, sensor].tolist(),
        "seen": {name: trace(estimate) for name, estimate in estimates.items()},
    }
    method = (
        "A worst case, which the plan itself does not send: each gradient comes from a single reading. "
        "The score is on the model's inputs, which the first layer's gradient gives away."
    )
    return Measured("rank correlation", 0.0, scores, method, picture)


def _gradients(module: "nn.Module", network: "Network", inputs: Vector, clip: float | None) -> Vector:
    """For each row, the gradients of the first layer's weights and bias, unit after unit."""
    import torch

    named = dict(module.named_parameters())
    weight = next(
        (
            name
            for name, value in named.items()
            if value.shape[1:2] == inputs.shape[1:]
            and name.replace("weight", "bias") in named.keys() - {name}
        ),
        None,
    )
    if weight is None:
        raise CannotCheck("the model has no first layer with weights and a bias")
    gradients = []
    for row in torch.tensor(inputs).float():
        # The label hardly matters, as long as the model's answer is wrong.
        loss = network.losses(module(row[None, None]), torch.zeros(1, 1, 2)).sum()
        found = dict(
            zip(named, torch.autograd.grad(loss, list(named.values()), materialize_grads=True), strict=True)
        )
        norm = float(torch.cat([part.ravel() for part in found.values()]).norm())
        # Only the last tap of a causal convolution sees the row.
        weights = found[weight].reshape(len(found[weight]), len(row), -1)[..., -1]
        layer = torch.column_stack([weights, found[weight.replace("weight", "bias")]])[:UNITS]
        gradients.append(layer.double().numpy().ravel() * (clip / max(norm, clip) if clip else 1))
    return np.nan_to_num(gradients)


def _inputs_behind(gradients: Vector, width: int) -> Vector:
    """The gradient of a unit's weights is that of its bias times the input."""
    layers = gradients.reshape(len(gradients), -1, width + 1)
    weights, bias = layers[..., :-1], layers[..., -1:]
    return (weights * bias).sum(axis=1) / np.maximum(np.square(bias).sum(axis=1), np.finfo(float).tiny)
