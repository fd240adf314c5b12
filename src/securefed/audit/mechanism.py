"""Differential privacy as the code really applies it: clipping, noise, and a lower bound on epsilon."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from scipy import special

from securefed.audit import chance
from securefed.audit.evidence import CannotCheck, Check, judged
from securefed.audit.simulator import Simulator
from securefed.audit.views import TARGET, FixedLearner
from securefed.audit.watch import RecordedNoise, RoundRecord, watch
from securefed.dp.accounting import epsilon
from securefed.dp.events import Gaussian
from securefed.learning.configuration import Configuration
from securefed.learning.settings import Privacy
from securefed.learning.trainer import Trainer
from securefed.protocol.learner import Vector

FLOAT_ERROR = 1e-3  # in clips
TIGHTER = 1e-3  # a second, far smaller clip, which gradients exceed even if the plan's is loose
MOST_CANARIES = 128
SHIFT = 16  # deviations of noise by which the canaries should move one sum
LEAST_TRIALS = 8


class CheckedValue(NamedTuple):
    """A check, and the figure that it rests on."""

    check: Check
    value: float


def measure_clipping(simulator: Simulator, privacy: Privacy) -> CheckedValue:
    """Add one asset to a fleet, with all else equal, and see how far its clipped vector moves."""
    fleet, extra = simulator.assets[: max(1, simulator.most_assets(3) - 1)], simulator.assets[-1]
    additions = [simulator.canary(extra), simulator.outlier(extra)]
    last = len(simulator.rerun) - 1
    rounds = {last // 2, last, *{seen.query.label: seen.round for seen in reversed(simulator.rerun)}.values()}
    moves, noise = [], RecordedNoise()
    for clip in (privacy.clip, max(privacy.clip * TIGHTER, 1e-6)):
        variant = simulator.variant(clip=clip, sampling_rate=1.0, noise_seed=0)
        without, *neighbours = (
            simulator.canary_task(variant, assets, noise=noise).learner
            for assets in (fleet, *([*fleet, addition] for addition in additions))
        )
        for seen in simulator.rerun:
            if seen.round in rounds:
                state = without.save()
                for neighbour in neighbours:
                    neighbour.restore(state)
                baseline = _in_clips(without, noise, clip)
                if privacy.unit == "client":  # Without the client there is no vector at all.
                    baseline = np.zeros_like(baseline)
                moves += [np.linalg.norm(_in_clips(own, noise, clip) - baseline) for own in neighbours]
            without.absorb(seen.total)
    largest = float(np.nan_to_num(moves, nan=1e300, posinf=1e300).max())
    if largest < 0.9:
        raise CannotCheck("no canary came near the clip, so nothing shows whether it is applied")
    text = f"In {len(moves)} trials, one canary moved a sum by up to {largest:,.4g} times the clip."
    return CheckedValue(Check("clipping", "failed" if largest > 1 + FLOAT_ERROR else "passed", text), largest)


def _in_clips(learner: Trainer, noise: RecordedNoise, clip: float) -> Vector:
    """All of a learner's next step that noise must cover, whether the protocol adds it or the learner."""
    query = learner.describe()
    assert query
    vector, noised = learner.contribute(), noise.take()
    parts = [vector / query.clip] if query.clip else []
    parts += [before / clip for before, _ in noised[:1]]
    if not parts:
        raise CannotCheck(f"the {query.label!r} sums show no clipped vector")
    return np.concatenate(parts)


def _split_noise(plan: Configuration, seen: RoundRecord, turn: int) -> tuple[Vector, list[Vector]]:
    """The noise in a sum that stays hidden, and the shares that colluders know or dropouts never add."""
    rules, senders = plan.aggregation, list(seen.vectors)
    is_local = plan.privacy and plan.privacy.trust == "local"
    hidden = 1 if is_local else len(senders) - rules.dropouts - rules.colluders
    known = [seen.noise[index] for index in np.roll(senders, -turn)[hidden:]]
    return seen.total - sum(seen.vectors.values()) - sum(known), known


def measure_noise(simulator: Simulator, privacy: Privacy) -> CheckedValue:
    """Take the true vectors off each total of the rerun, with each client in turn among the honest."""
    plan = simulator.configuration
    samples: dict[str, list[Vector]] = defaultdict(list)
    echoes: list[Vector] = []  # products of values that should be independent
    for seen in simulator.rerun:
        query, found = seen.query, {}
        if not (query.charge and query.charge.noise_multiplier):
            raise CannotCheck(f"the {query.label!r} sums declare no noise")
        if query.clip:
            hidden, known = _split_noise(plan, seen, seen.round // plan.aggregation.cohorts)
            echoes += [hidden * share for share in known[:1]]
            found[f"in the {query.label!r} sums"] = hidden / query.clip
        if seen.own_noise:
            found["that learners add to their own steps"] = np.concatenate(seen.own_noise) / privacy.clip
        if not found:
            raise CannotCheck(f"the noise of the {query.label!r} sums cannot be seen")
        for where, noise in found.items():
            samples[where].append(noise / query.charge.noise_multiplier)
    # The same clients are among the honest again after as many rounds as there are clients.
    lag = len(simulator.names)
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
    return CheckedValue(judged("noise", chance.alarms(chances), evidence), sizes[most])


def _kind(seen: RoundRecord) -> tuple[Gaussian | None, float | None]:
    return seen.query.charge, seen.query.clip


def bound_epsilon(simulator: Simulator, privacy: Privacy) -> CheckedValue:
    """Each round is a trial in which the coordinator and its colluders look for the canaries in the sum.

    k copies move a sum k times as far as one. So the trials bound what one asset shows in one round, and
    rounds compose, both as for the Gaussian mechanism that the plan claims to be.
    """
    rerun = simulator.rerun
    charge, clip = Counter(map(_kind, rerun)).most_common(1)[0][0]
    if not (charge and clip):
        raise CannotCheck("the noise is added between local steps, where no observer sees it alone")
    if not charge.noise_multiplier:
        raise CannotCheck("the sums declare no noise")
    wanted = math.ceil(SHIFT * charge.noise_multiplier / charge.sampling_rate)
    copies = simulator.most_assets(min(wanted, MOST_CANARIES)) if privacy.unit == "asset" else 1
    canaries = [simulator.canary(simulator.assets[0], number) for number in range(copies)]
    played = [seen.round for seen in rerun if TARGET in seen.vectors and _kind(seen) == (charge, clip)]
    trials = len(played)
    if trials < LEAST_TRIALS:
        raise CannotCheck(f"{trials} rounds are too few trials")
    present = set(simulator.random.permutation(played)[: trials // 2].tolist())
    # The canaries' model follows the rerun, since one that learnt from them would shrink their gradient.
    host, shifts = simulator.canary_task(simulator.configuration, canaries).learner, {}
    for seen in rerun:
        if TARGET in seen.vectors:
            shifts[seen.round] = np.array(host.contribute())
        host.absorb(seen.total)
    # The other clients' vectors are known to the observer, so they may as well be zero.
    queries, zeros = [seen.query for seen in rerun], [np.zeros(seen.query.length) for seen in rerun]
    learners = {name: FixedLearner(queries, zeros) for name in simulator.names}
    sent = [shifts[round] if round in present else zero for round, zero in enumerate(zeros)]
    learners[simulator.names[TARGET]] = FixedLearner(queries, sent)

    scores: dict[bool, list[float]] = {False: [], True: []}
    noise = []
    for seen in watch(simulator.configuration.aggregation, learners):
        if seen.round in played:
            shift = shifts[seen.round]
            direction = shift if shift.any() else np.ones(len(shift))
            noise.append(_split_noise(simulator.configuration, seen, 0)[0])
            observed = noise[-1] + seen.vectors[TARGET]
            scores[seen.round in present].append(float(observed @ direction / np.linalg.norm(direction)))
    shift_of_one = (
        _least_shift(np.array(scores[True]), np.array(scores[False]), np.concatenate(noise)) / copies
    )
    bound = epsilon([Gaussian(1 / shift_of_one, steps=trials)], privacy.delta) if shift_of_one > 1e-9 else 0.0
    text = (
        f"Epsilon is at least {bound:.3g} with {1 - chance.ALARM:.3%} confidence, and the plan claims "
        f"{privacy.epsilon:g} ({copies} canaries, {trials} trials)."
    )
    return CheckedValue(Check("canaries", "failed" if bound > privacy.epsilon else "passed", text), bound)


def _least_shift(present: Vector, absent: Vector, noise: Vector) -> float:
    """A lower confidence bound on the gap between the two means, in deviations of the noise.

    Half of the allowed error goes to the gap, by Welch's interval with the smaller group's degrees of
    freedom, which is conservative. The other half bounds the deviation from above.
    """
    error = math.sqrt(sum(scores.var(ddof=1) / len(scores) for scores in (present, absent)))
    margin = -special.stdtrit(min(len(present), len(absent)) - 1, chance.ALARM / 2) * error
    deviation = math.sqrt(np.square(noise).sum() / special.chdtri(len(noise), 1 - chance.ALARM / 2))
    return float((present.mean() - absent.mean() - margin) / max(deviation, 1e-6 * present.mean(), 1e-300))
