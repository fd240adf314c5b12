"""Differential privacy as the code really applies it: clipping, noise, and a lower bound on epsilon."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from securefed.audit import chance
from securefed.audit.bench import Bench
from securefed.audit.evidence import CannotCheck, Check, judged
from securefed.audit.views import Script
from securefed.audit.watch import NoiseSpy, Sum, Unsaved, watch
from securefed.dp.accounting import epsilon
from securefed.dp.events import Gaussian
from securefed.dp.noise import Noise
from securefed.learning.settings import Privacy
from securefed.learning.trainer import Trainer
from securefed.protocol.learner import Learner, Query, Vector
from securefed.rul.fleet import Asset

FLOAT_ERROR = 1e-3  # in clips
TIGHTER = 1e-3  # a second, far smaller clip, which gradients exceed even if the plan's is loose
MOST_CANARIES = 128
SHIFT = 16  # deviations of noise by which the canaries should move one sum
LEAST_TRIALS = 8


class Figure(NamedTuple):
    check: Check
    value: float


def canary(asset: Asset) -> Asset:
    """An asset said to be at its end all its life. No model fits it, so its gradient stays large."""
    return replace(asset, name="canary", rul=np.zeros(len(asset)), failed=True)


def measure_clipping(bench: Bench, privacy: Privacy) -> Figure:
    """Add one asset to a fleet, with all else equal, and see how far its clipped vector moves."""
    fleet, extra = bench.assets[: bench.most_assets(3) - 1] or bench.assets[:1], bench.assets[-1]
    spikes = np.where(bench.random.random(extra.sensors.shape) < 0.1, 1e3, 1)
    additions = [canary(extra), replace(canary(extra), sensors=extra.sensors * spikes)]
    last = len(bench.rerun) - 1
    rounds = {last // 2, last, *{seen.query.label: seen.round for seen in reversed(bench.rerun)}.values()}
    moves, spy = [], NoiseSpy(Noise())
    for clip in (privacy.clip, max(privacy.clip * TIGHTER, 1e-6)):
        plan = bench.variant(clip=clip, sampling_rate=1.0, noise_seed=0)
        without = bench.learner(plan, fleet, noise=spy)
        neighbours = [bench.learner(plan, [*fleet, addition], noise=spy) for addition in additions]
        for seen in bench.rerun:
            if seen.round in rounds:
                state = without.save()
                for neighbour in neighbours:
                    neighbour.restore(state)
                baseline = _in_clips(without, spy, clip) * (privacy.unit == "asset")
                moves += [
                    np.linalg.norm(_in_clips(neighbour, spy, clip) - baseline) for neighbour in neighbours
                ]
            without.absorb(seen.total)
    largest = float(np.nan_to_num(moves, nan=1e300, posinf=1e300).max())
    if largest < 0.9:
        raise CannotCheck("no canary came near the clip, so nothing shows whether it is applied")
    text = f"In {len(moves)} trials, one canary moved a sum by up to {largest:,.4g} times the clip."
    return Figure(judged("clipping", [text] * (largest > 1 + FLOAT_ERROR), text), largest)


def _in_clips(learner: Trainer, spy: NoiseSpy, clip: float) -> Vector:
    """All of a learner's next step that noise must cover, whether the protocol adds it or the learner."""
    query = learner.describe()
    assert query
    vector, noised = learner.contribute(), spy.take()
    parts = [vector / query.clip] if query.clip else []
    parts += [before / clip for before, _ in noised[:1]]
    if not parts:
        raise CannotCheck(f"the {query.label!r} sums show no clipped vector")
    return np.concatenate(parts)


def _split_noise(bench: Bench, privacy: Privacy, seen: Sum, turn: int) -> tuple[Vector, list[Vector]]:
    """The noise in a sum that stays hidden, and the shares that colluders know or dropouts never add."""
    rules, places = bench.plan.aggregation, list(seen.vectors)
    hidden = 1 if privacy.trust == "local" else len(places) - rules.dropouts - rules.colluders
    known = [seen.noise[place] for place in np.roll(places, -turn)[hidden:]]
    return seen.total - sum(seen.vectors.values()) - sum(known), known


def measure_noise(bench: Bench, privacy: Privacy) -> Figure:
    """Take the true vectors off each total of the rerun, with each client in turn among the honest."""
    samples: dict[str, list[Vector]] = defaultdict(list)
    echoes: list[Vector] = []  # products of values that should be independent
    for seen in bench.rerun:
        query, found = seen.query, {}
        if not (query.charge and query.charge.noise_multiplier):
            raise CannotCheck(f"the {query.label!r} sums declare no noise")
        if query.clip:
            hidden, known = _split_noise(bench, privacy, seen, seen.round // bench.plan.aggregation.cohorts)
            echoes += [hidden * share for share in known[:1]]
            found[f"in the {query.label!r} sums"] = hidden / query.clip
        if seen.own_noise:
            found["that learners add to their own steps"] = np.concatenate(seen.own_noise) / privacy.clip
        if not found:
            raise CannotCheck(f"the noise of the {query.label!r} sums cannot be seen")
        for where, noise in found.items():
            samples[where].append(noise / query.charge.noise_multiplier)
    # The same clients are among the honest again after as many rounds as there are clients.
    lag = len(bench.plan.clients)
    for own in samples.values():
        echoes += [a[: len(b)] * b[: len(a)] for a, b in zip(own[lag:], own, strict=False)]

    chances, sizes = {}, {}
    for where, own in samples.items():
        noise = np.concatenate(own)
        sizes[where] = size = math.sqrt(np.square(noise).mean())
        text = f"The noise {where} is {size:.3f} times as large as charged."
        chances[text] = float(special.chdtr(len(noise), len(noise) * size**2))
    if echoes:
        products = np.concatenate(echoes)
        repeated = "The noise repeats between rounds or between clients."
        chances[repeated] = chance.of_signs(products, np.ones(len(products)))
    count = sum(len(noise) for own in samples.values() for noise in own)
    evidence = "; ".join(f"{where} is {size:.3f} times as large as charged" for where, size in sizes.items())
    evidence = f"Without the shares of colluders and dropouts, the noise {evidence} ({count:,} values)."
    most = max(samples, key=lambda where: sum(map(len, samples[where])))
    return Figure(judged("noise", chance.alarms(chances), evidence), sizes[most])


class _Host(Unsaved):
    """A client that has the canaries in some rounds, and no asset at all in the others.

    Its model follows the rerun, since a model that learnt from the canaries would shrink their gradient.
    """

    def __init__(self, learner: Trainer, rerun: Sequence[Sum], present: set[int]) -> None:
        self._learner, self._rerun, self._present, self._round = learner, rerun, present, 0
        self.shifts: dict[int, Vector] = {}

    def describe(self) -> Query | None:
        return self._learner.describe() if self._round < len(self._rerun) else None

    def contribute(self) -> Vector:
        self.shifts[self._round] = shift = np.array(self._learner.contribute())
        return shift * (self._round in self._present)

    def absorb(self, total: Vector) -> None:
        self._learner.absorb(self._rerun[self._round].total)
        self._round += 1


def _kind(seen: Sum) -> tuple[Gaussian | None, float | None]:
    return seen.query.charge, seen.query.clip


def bound_epsilon(bench: Bench, privacy: Privacy) -> Figure:
    """Each round is a trial in which the coordinator and its colluders look for the canaries in the sum.

    k copies move a sum k times as far as one. So the trials bound what one asset shows in one round, and
    rounds compose, both as for the Gaussian mechanism that the plan claims to be.
    """
    rerun = bench.rerun
    charge, clip = Counter(map(_kind, rerun)).most_common(1)[0][0]
    if not (charge and clip):
        raise CannotCheck("the noise is added between local steps, where no observer sees it alone")
    if not charge.noise_multiplier:
        raise CannotCheck("the sums declare no noise")
    wanted = math.ceil(SHIFT * charge.noise_multiplier / charge.sampling_rate)
    copies = bench.most_assets(min(wanted, MOST_CANARIES)) if privacy.unit == "asset" else 1
    canaries = [replace(canary(bench.assets[0]), name=f"canary {number}") for number in range(copies)]
    played = [seen.round for seen in rerun if 0 in seen.vectors and _kind(seen) == (charge, clip)]
    trials = len(played)
    if trials < LEAST_TRIALS:
        raise CannotCheck(f"{trials} rounds are too few trials")
    present = set(bench.random.permutation(played)[: trials // 2].tolist())
    host = _Host(bench.learner(bench.plan, canaries), rerun, present)
    queries, names = [seen.query for seen in rerun], [member.name for member in bench.plan.clients]
    # The other clients' vectors are known to the observer, so they may as well be zero.
    zeros = [np.zeros(query.length) for query in queries]
    learners: dict[str, Learner] = {names[0]: host, **{name: Script(queries, zeros) for name in names[1:]}}

    scores: dict[bool, list[float]] = {False: [], True: []}
    noise = []
    for seen in watch(bench.plan.aggregation, learners):
        if 0 in seen.vectors and _kind(seen) == (charge, clip):
            shift = host.shifts.pop(seen.round)
            direction = shift if shift.any() else np.ones(len(shift))
            noise.append(_split_noise(bench, privacy, seen, 0)[0])
            observed = noise[-1] + seen.vectors[0]
            scores[seen.round in present].append(float(observed @ direction / np.linalg.norm(direction)))
    shift_of_one = (
        _least_shift(np.array(scores[True]), np.array(scores[False]), np.concatenate(noise)) / copies
    )
    bound = epsilon([Gaussian(1 / shift_of_one, steps=trials)], privacy.delta) if shift_of_one > 1e-9 else 0.0
    text = (
        f"Epsilon is at least {bound:.3g} with {1 - chance.ALARM:.3%} confidence, and the plan claims "
        f"{privacy.epsilon:g} ({copies} canaries, {trials} trials)."
    )
    return Figure(judged("canaries", [text] * (bound > privacy.epsilon), text), bound)


def _least_shift(present: Vector, absent: Vector, noise: Vector) -> float:
    """A lower confidence bound on the gap between the two means, in deviations of the noise.

    Half of the allowed error goes to the gap, by Welch's interval with the smaller group's degrees of
    freedom, which is conservative. The other half bounds the deviation from above.
    """
    error = math.sqrt(sum(scores.var(ddof=1) / len(scores) for scores in (present, absent)))
    margin = -special.stdtrit(min(len(present), len(absent)) - 1, chance.ALARM / 2) * error
    deviation = math.sqrt(np.square(noise).sum() / special.chdtri(len(noise), 1 - chance.ALARM / 2))
    return float((present.mean() - absent.mean() - margin) / max(deviation, 1e-6 * present.mean(), 1e-300))
