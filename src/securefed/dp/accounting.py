"""From releases to epsilon and back. Every estimate rounds against the claim."""

import contextlib
import decimal
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from securefed.dp.events import Gaussian
from securefed.errors import InputError
from securefed.quiet import ignoring_warnings

# Epsilon is raised and delta lowered by this share. It covers float64 and, many times over, the
# departure of discrete noise from continuous noise.
MARGIN = 1e-9
PRV_ERROR = 0.003  # as a share of epsilon
MAX_PRV_POINTS = 2**23
EPSILON_RANGE = (1e-3, 1e6)
# Renyi orders. The high ones are whole, because Opacus's series for the others stops too early there.
ORDERS = (*(1 + 2 ** (k / 8) for k in range(-80, 32)), *(1 + round(2 ** (k / 8)) for k in range(32, 129)))


def epsilon(events: Iterable[Gaussian], delta: float) -> float:
    """The epsilon at `delta` of all `events` together, if they were fixed before the first release."""
    _check_delta(delta)
    return _epsilon(merged(events), delta)


@functools.lru_cache(maxsize=256)
def calibrate(epsilon: float, delta: float, *, steps: int, sampling_rate: float = 1.0) -> float:
    """A noise multiplier with which `steps` releases cost at most `epsilon` at `delta`.

    `sampling_rate` is each unit's chance of being in a release. The search aims at 99.9% of epsilon.
    """
    if steps < 1 or not 0 < sampling_rate <= 1:
        raise InputError(f"cannot calibrate noise for {steps} steps at a sampling rate of {sampling_rate:g}")
    # The margin lets the releases be added up in any order without passing the whole budget.
    enough = _rounded_up(math.sqrt(steps) * whole_budget(epsilon, delta).noise_multiplier * (1 + MARGIN))
    if sampling_rate == 1:
        return enough

    # Start from the central limit, then take secant steps: log epsilon is nearly linear in log noise.
    noise = min(enough, math.log1p((enough * sampling_rate) ** -2) ** -0.5)
    too_little, slope, last = 0.0, -1.5, None
    for _ in range(40):
        noise = _rounded_up(noise)
        spent = _epsilon((Gaussian(noise, sampling_rate, steps),), delta)
        if spent > epsilon:
            too_little = noise
        else:
            enough = noise
            if spent >= 0.998 * epsilon:
                break
        miss = math.log(max(spent / (0.999 * epsilon), 1e-3))
        if last and noise != last[0]:
            slope = min((miss - last[1]) / math.log(noise / last[0]), -0.5)
        last = noise, miss
        noise *= math.exp(-miss / slope)
        if not too_little < noise < enough:
            noise = (too_little + enough) / 2
    return enough


def whole_budget(epsilon: float, delta: float) -> Gaussian:
    """The one full-batch release that costs `epsilon` at `delta`.

    Several full-batch releases fit the same budget if their `shift` is no larger than this one's.
    """
    _check_delta(delta)
    if not EPSILON_RANGE[0] <= epsilon <= EPSILON_RANGE[1]:
        raise InputError(f"epsilon must lie between 0.001 and 1,000,000, not {epsilon:g}")
    target = epsilon * (1 - 2 * MARGIN)
    return Gaussian(_least(lambda noise: _gaussian_delta(target, 1 / noise) <= delta * (1 - MARGIN)))


def shift(events: Iterable[Gaussian]) -> float:
    """The distance between neighbours' outputs, in deviations of the noise, if nothing were sampled.

    Full-batch `events` compose to one Gaussian release, whose noise multiplier is 1 over this number.
    """
    return math.hypot(
        *(math.sqrt(e.steps) / e.noise_multiplier if e.noise_multiplier else math.inf for e in events)
    )


def merged(events: Iterable[Gaussian]) -> tuple[Gaussian, ...]:
    """The same releases, with one event for each pair of noise multiplier and sampling rate."""
    steps: Counter[tuple[float, float]] = Counter()
    for event in events:
        if not isinstance(event, Gaussian) or not (
            0 <= event.noise_multiplier < math.inf and 0 < event.sampling_rate <= 1 and event.steps >= 0
        ):
            raise InputError(f"cannot account for {event}")
        steps[event.noise_multiplier, event.sampling_rate] += event.steps
    return tuple(Gaussian(*kind, count) for kind, count in sorted(steps.items()) if count)


def renyi(events: Iterable[Gaussian], order: float) -> float:
    """The Renyi divergence of all `events` together, at an `order` above 1."""
    return math.fsum(e.steps * _renyi_of_step(e.noise_multiplier, e.sampling_rate, order) for e in events)


def renyi_epsilon(divergence: float, order: float, delta: float) -> float:
    """The epsilon at `delta` that follows from a Renyi `divergence` at `order`.

    This is the conversion of Canonne, Kamath and Steinke (2020), as in Opacus and dp_accounting.
    """
    offset = math.log1p(-1 / order) - math.log(delta * (1 - MARGIN) * order) / (order - 1)
    return max(divergence + offset, 0.0) * (1 + MARGIN)


def _check_delta(delta: float) -> None:
    if not 0 < delta < 1:
        raise InputError(f"delta must lie between 0 and 1, not {delta:g}")


@functools.lru_cache(maxsize=256)
def _epsilon(events: tuple[Gaussian, ...], delta: float) -> float:
    if not events:
        return 0.0
    if any(event.noise_multiplier == 0 for event in events):
        return math.inf
    whole = shift(events)
    unsampled = _least(lambda e: _gaussian_delta(e, whole) <= delta * (1 - MARGIN)) * (1 + MARGIN)
    if all(event.sampling_rate == 1 for event in events):
        return unsampled
    # All three are upper bounds. The first two answer where the numerical one fails or grows too large.
    orders = [order for order in ORDERS[48::3] if order < 1100]
    bound = min(unsampled, *(renyi_epsilon(renyi(events, order), order, delta) for order in orders))
    scale = min(bound, _prv_epsilon(events, delta, 0.05 * bound))
    return min(scale, _prv_epsilon(events, delta, PRV_ERROR * scale))


def _gaussian_delta(epsilon: float, shift: float) -> float:
    """The exact delta of the Gaussian mechanism (Balle and Wang, 2018)."""
    from scipy.special import log_ndtr

    first = float(log_ndtr(shift / 2 - epsilon / shift))
    second = epsilon + float(log_ndtr(-shift / 2 - epsilon / shift))
    return -math.exp(first) * math.expm1(min(second - first, 0.0))


def _prv_epsilon(events: tuple[Gaussian, ...], delta: float, error: float) -> float:
    """The upper bound of Opacus's PRV accountant, or infinity where it has none."""
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = [
        (e.noise_multiplier, e.sampling_rate, e.steps) for e in events if e.sampling_rate < 1
    ]
    if full_batch := shift(event for event in events if event.sampling_rate == 1):
        accountant.history.append((1 / full_batch, 1.0, 1))
    # Opacus's grid spans about twice epsilon plus 3, each way, at a pitch that is proportional to the error.
    pitch = math.sqrt(sum(steps for _, _, steps in accountant.history) * math.log(12_000 / delta) / 2)
    error = max(error, 2 * (2 * min(error / PRV_ERROR, 1000) + 3) * pitch / MAX_PRV_POINTS)
    try:
        with ignoring_warnings("opacus"), np.errstate(all="ignore", over="raise"):
            found = float(accountant.get_epsilon(delta * (1 - MARGIN), eps_error=error))
    except ArithmeticError, RuntimeError, ValueError:
        return math.inf
    return found * (1 + MARGIN) if found > 0 else math.inf


@functools.lru_cache(maxsize=4096)
def _renyi_of_step(noise_multiplier: float, sampling_rate: float, order: float) -> float:
    if noise_multiplier == 0:
        return math.inf
    unsampled = order / 2 / noise_multiplier / noise_multiplier
    if sampling_rate == 1:
        return unsampled
    from opacus.accountants.analysis.rdp import compute_rdp

    with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError, ValueError):
        [sampled] = compute_rdp(q=sampling_rate, noise_multiplier=noise_multiplier, steps=1, orders=[order])
        # A NaN must not get out: it would compare as within any cap.
        if 0 < sampled < unsampled:
            return float(sampled)
    return unsampled


def _rounded_up(noise_multiplier: float) -> float:
    """Five digits, so that clients whose arithmetic differs in the last bits agree on the noise."""
    return float(decimal.Context(5, decimal.ROUND_CEILING).create_decimal(repr(noise_multiplier)))


def _least(holds: Callable[[float], bool]) -> float:
    """The least positive number, rounded up, for which a monotone condition holds."""
    low, high = 2.0**-100, 2.0**100
    if not holds(high):
        return math.inf
    for _ in range(52):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
