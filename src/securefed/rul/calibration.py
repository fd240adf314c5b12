"""A few secure sums that shift a model's distribution until it fits the lives that were seen.

If a forecast is right, the risk that it gives to the true remaining life is uniform. Two bounded scores of
that risk then have mean zero, one for the location and one for the scale. A censored life gets their expected
value, as in a censored likelihood. Newton steps under a prior bring the sums of the scores to zero.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from securefed.learning.budget import Budget
from securefed.learning.clipping import clip_factors
from securefed.learning.findings import Findings
from securefed.learning.trainer import Tensors
from securefed.protocol.learner import Query, Segment, Vector
from securefed.rul.adequacy import MOST_NOISE, relative_noise
from securefed.rul.estimates import SHIFTS, beyond_cap, knot_places, shifted, shifts_at, uncalibrated
from securefed.rul.forecast import Forecast
from securefed.rul.landmarks import MOMENTS, Landmarks
from securefed.rul.plan import Plan
from securefed.rul.targets import Column

LABEL = "calibration"
SHARE = 0.1  # of the privacy budget
STEPS, PRIVATE_STEPS = 10, 5
KNOTS, PRIVATE_KNOTS = 7, 4
FEW_FAILURES = 18  # in deviations of a step's noise: with fewer, one shift serves all knots

# A moment's vector has two scores and two counts of failures, which give the scores' slopes.
COUNT_WEIGHT = 0.5
MOMENT_NORM = math.sqrt(2 + 2 * COUNT_WEIGHT**2)
FALSE_ALARMS = 0.5  # the time at risk, in label caps, that an asset may outlive before it stops counting
PRIVATE_LOAD, MOST_LOAD = 1 + FALSE_ALARMS, 1e6  # a unit's norm, in moments that last one label cap
EXACT_BOUND, EXACT_PRECISION = 2.0**50, 2.0**-24

# Each of these has a row for the location, in scales, and one for the log scale.
SLOPES = np.array([[1 / 3], [1 / 2]])  # of a failure's score
VARIANCES = np.array([[1 / 3], [1 / 5]])  # of a failure's score
COMMON_PRIOR = np.array([[1.0], [0.5]])  # the deviation of a shift that all knots share
LOCAL_PRIOR = np.array([[0.7], [0.4]])  # and of one that only near knots share
LARGEST_STEP = np.array([[3.0], [1.0]])
LARGEST_SHIFT = np.array([[20.0], [3.0]])
PRIOR_REACH = 0.3  # of a local shift, as a share of the knots' range
CURVATURE = 0.3  # the error of a step, as a share of its length


def calibration_share(plan: Plan) -> float:
    """The share of a private plan's budget that calibrates. It is 0 where noise would drown the result."""
    return SHARE if plan.privacy and plan.training.intervals and relative_noise(plan) <= MOST_NOISE else 0.0


def is_calibrated(plan: Plan) -> bool:
    """Whether a run of this plan ends with the sums of a `Calibration`."""
    return calibration_share(plan) > 0 if plan.privacy else plan.training.intervals


class Calibration(Findings):
    """Finds the shifts that `estimates_of` applies. It finds none if no client has a labelled landmark.

    Args:
        plan: a plan that `is_calibrated`. Under differential privacy it spends its `calibration_share`.
        observe: gives this client's landmarks, and the model's outputs at them for each life, as
            [moments] or [moments, 2]. It is called when the first vector is needed.
    """

    def __init__(self, plan: Plan, observe: Callable[[], tuple[Landmarks, list[Column]]]) -> None:
        self._plan, self._observe = plan, observe
        # A step waits for every cohort, so that it rests on all the clients.
        self._turns = plan.turns
        self._sums = self._turns * (PRIVATE_STEPS if plan.privacy else STEPS)
        self._knots, self._noise = KNOTS, 0.0
        self._query = Query(LABEL, (Segment(4 * KNOTS, EXACT_BOUND, EXACT_PRECISION),))
        if budget := plan.budget:
            self._spend(budget)
        super().__init__({"totals": np.empty((0, 4, self._knots)), "shifts": np.zeros((1, 2, self._knots))})

    def _spend(self, budget: Budget) -> None:
        charge, clip = budget.share_charge(SHARE, self._sums), MOMENT_NORM * PRIVATE_LOAD
        self._noise = clip * charge.noise_multiplier * budget.noise_factor * math.sqrt(self._turns)
        self._knots = PRIVATE_KNOTS if budget.units >= FEW_FAILURES * self._noise else 1
        self._query = budget.query(LABEL, 4 * self._knots, charge, clip)

    @property
    def _is_pooled(self) -> bool:
        """Whether the first step found few failures. Later steps then put all moments on the first knot."""
        first = self._found["totals"][: self._turns]
        failures = first[:, 3].sum() / COUNT_WEIGHT
        return len(first) == self._turns and self._noise > 0 and failures < FEW_FAILURES * self._noise

    def describe(self) -> Query | None:
        return self._query if len(self._found["totals"]) < self._sums else None

    def progress(self) -> float:
        return len(self._found["totals"]) / self._sums

    @cached_property
    def _observed(self) -> tuple[Landmarks, Forecast]:
        landmarks, outputs = self._observe()
        stacked = np.concatenate(outputs or [np.empty(0)]).astype(np.float64)
        return landmarks, uncalibrated(self._plan, stacked, landmarks.age.ravel())

    @np.errstate(all="ignore")  # A moment with a value that is not finite gets no weight.
    def contribute(self) -> Vector:
        (landmarks, first), plan, shifts = self._observed, self._plan, self._found["shifts"][-1]
        forecast, places = shifted(plan, first, shifts), knot_places(plan, first)
        limit = forecast.cap if plan.training.target == "rul" else math.inf
        survived = landmarks.survived.ravel()
        risk, is_beyond = forecast.risk(limit), survived >= limit
        reached = forecast.risk(np.minimum(survived, limit))
        cut_off = (1 + np.tanh(forecast.standardised(0.0) / 2)) / 2
        vectors = _scores(reached, risk, cut_off, landmarks.failed.ravel() & ~is_beyond)
        # A wider distribution feels a shift of the location less, unless it is stretched about the cap.
        is_stretched = beyond_cap(plan, forecast.location, forecast.offset) > 0
        vectors[2] *= np.where(is_stretched, 1, np.exp(-shifts_at(places, shifts)[1])) / _steepest(shifts)
        is_sound = np.isfinite(vectors).all(axis=0)
        risk, loads = (
            np.where(is_sound, own, 0).reshape(-1, MOMENTS) for own in (risk, np.where(is_beyond, risk, 1))
        )
        weights = self._weights(landmarks, risk, loads).ravel()
        basis = np.array(shifts_at(places[is_sound] * (not self._is_pooled), np.eye(self._knots)))
        return np.ravel((vectors * weights)[:, is_sound] @ basis.T)

    def _weights(self, landmarks: Landmarks, risk: Column, loads: Column) -> Column:
        """Each moment's weight. Its vector's norm is at most its entry in `loads` times `MOMENT_NORM`."""
        privacy = self._plan.privacy
        weights = np.clip(np.nan_to_num(landmarks.duration), 0, MOST_LOAD)
        if privacy is None:
            return weights
        if privacy.unit == "asset" and self._plan.training.target == "rul":
            weights = _until_false_alarms(weights, risk)
        # For the target rul one life is within the bound by now. This holds any unit to it, with
        # all its lives.
        unit = landmarks.asset if privacy.unit == "asset" else np.zeros_like(landmarks.asset)
        load = np.bincount(unit, (weights * loads).sum(axis=1))[unit, None]
        return weights * clip_factors(load, PRIVATE_LOAD)

    def absorb(self, total: Vector) -> None:
        found = self._found
        found["totals"] = np.concatenate([found["totals"], total.reshape(1, 4, -1)])
        if len(found["totals"]) % self._turns == 0:
            found["shifts"] = np.concatenate([found["shifts"], [self._estimate(found["shifts"])[0]]])

    def _estimate(self, tried: Column) -> tuple[Column, Column]:
        """The likeliest shifts and their variances, from the totals under each of the `tried` shifts."""
        steps = self._found["totals"].reshape(len(tried), self._turns, 4, -1).sum(axis=1)
        noise = np.full((len(tried), 1, 1), self._noise**2)  # its variance
        if self._is_pooled:
            steps[0, :, 0], noise[0] = steps[0].sum(axis=1), noise[0] * self._knots
            steps, tried = steps[..., :1], tried[..., :1]
        scores, failures = steps[:, :2], steps[:, 2:] / COUNT_WEIGHT
        gains = np.array([[[_steepest(shifts)], [1]] for shifts in tried])
        slopes = SLOPES * gains * failures
        # Earlier steps average the noise away, as far as they were taken near the latest one.
        bends = CURVATURE * (np.maximum(slopes.mean(axis=0), 0) * np.abs(tried - tried[-1])).sum(axis=1)
        weights = 1 / (noise + bends[:, None] ** 2 + EXACT_PRECISION**2)
        weights /= weights.sum(axis=0)
        slope = np.maximum((weights * slopes).sum(axis=0), 0)
        observed = (weights * (scores + slope * tried)).sum(axis=0)
        variance = VARIANCES * np.maximum((weights * failures).sum(axis=0), 0) + EXACT_PRECISION
        variance += (noise * weights**2).sum(axis=0)
        kinds = zip(_priors(tried.shape[-1]), slope, observed, variance, strict=True)
        shifts, variances = np.array([_posterior(*kind) for kind in kinds]).swapaxes(0, 1)
        shifts = tried[-1] + np.clip(shifts - tried[-1], -LARGEST_STEP, LARGEST_STEP)
        return np.clip(shifts, -LARGEST_SHIFT, LARGEST_SHIFT) * np.ones(self._knots), variances

    def export(self) -> Tensors:
        if self.describe() or not (self._plan.privacy or self._found["totals"].any()):
            return {}
        shifts, variances = self._estimate(self._found["shifts"][:-1])
        # What stays unknown of the shifts widens the distribution. A logistic's variance is pi^2 / 3.
        shifts[1] += variances[1] + np.log1p(variances[0] * np.exp(-2 * shifts[1]) * 3 / np.pi**2) / 2
        return {SHIFTS: shifts}


def _scores(reached: Column, risk: Column, cut_off: Column, failed: NDArray[np.bool_]) -> Column:
    """Each moment's vector as a column, whose norm is at most `MOMENT_NORM`.

    Args:
        reached: the risk of failing within the time that the asset survived.
        risk: the risk of failing within the longest time that counts.
        cut_off: the share of the logistic distribution that lies at negative lives.
        failed: whether the asset failed then, or is censored.
    """
    later = np.where(failed, 2 * reached - 1, reached)
    # The scale goes by the rank among the failures alone, or it could not be told from a rare risk's size.
    rank = np.clip(reached / np.maximum(risk, np.finfo(float).tiny), 0, 1)
    still_to_fail = np.clip((risk - reached) / np.maximum(1 - reached, np.finfo(float).tiny), 0, 1)
    wider = np.where(
        failed,
        risk * (6 * rank * (rank - 1) + 1) + (1 - risk) * (1 - 2 * rank),
        still_to_fail * (risk * rank * (2 * rank - 1) - (1 - risk) * rank),
    )
    # Where much is cut off, the location hardly matters and a wider distribution is a later one.
    wider += np.minimum(2 * cut_off, 1) * (later - wider)
    counts = (1 - cut_off) * np.where(failed, 1, reached * (2 - reached)), failed
    return np.array([(1 - cut_off) * later, wider, *(COUNT_WEIGHT * count for count in counts)])


def _until_false_alarms(duration: Column, risk: Column) -> Column:
    """The `duration` of each moment, up to one label cap after the asset has run up `FALSE_ALARMS`.

    Only the last label cap of a life holds failures, and an earlier moment adds no more than its `risk`. So
    this bounds an asset's vector. The cut follows from earlier moments alone, so it biases no score.
    """
    alarms = duration * risk
    left = FALSE_ALARMS - (alarms.cumsum(axis=1) - alarms)
    allowed = np.clip(left / np.maximum(alarms, EXACT_PRECISION**2), 0, 1)
    end = 1 + (duration * allowed).sum(axis=1, keepdims=True)
    return np.clip(end - (duration.cumsum(axis=1) - duration), 0, duration)


def _steepest(shifts: Column) -> float:
    """The most by which narrowing has raised a moment's slope."""
    return float(np.exp(max(0, -shifts[1].min())))


def _priors(knots: int) -> Column:
    """The covariance between the knots, of the location's shifts and of the log scale's."""
    places = np.linspace(0, 1, knots)
    nearness = np.exp(-np.abs(places - places[:, None]) / PRIOR_REACH)
    return COMMON_PRIOR[..., None] ** 2 + LOCAL_PRIOR[..., None] ** 2 * nearness


def _posterior(prior: Column, slope: Column, observed: Column, variance: Column) -> tuple[Column, Column]:
    """The mean and the variance of shifts for which `slope` times each was `observed` with a `variance`."""
    seen = slope[:, None] * prior
    gain = np.linalg.solve(seen * slope + np.diag(variance), seen).T
    return gain @ observed, np.maximum(np.diag(prior - gain @ seen), 0)
