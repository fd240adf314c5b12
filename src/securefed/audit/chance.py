"""How likely a sound run is to look as bad by chance. Every figure is exact or an upper bound."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

# Five checks rest on chance: hiding, reuse, uploads, noise and canaries. Each may raise a false alarm
# this often, so the whole audit stays below 1e-4.
ALARM = 1e-5

Words = NDArray[np.uint32]


def surprise(words: Words) -> NDArray[np.float64]:
    """How near zero each word lies, as a signed number. It is exponential with mean 1 for uniform words.

    The protocol leaves room for the sum in every word, so a value without its mask is always small.
    """
    signed = words.view(np.int32)
    return -np.log(((signed ^ (signed >> 31)) + 1.0) / 2**31)


def of_surprise(total: ArrayLike, count: int) -> float:
    """The chance that the largest of these totals, each over `count` uniform words, is reached by any."""
    return float(special.gammaincc(count, np.asarray(total).max()) * np.size(total)) if count else 1.0


def of_small(words: Words) -> float:
    """The chance that uniform `words` lie so near zero."""
    return of_surprise(surprise(words).sum(), words.size)


def of_successes(successes: int, trials: int) -> float:
    """The chance of guessing so many fair coins."""
    return float(special.bdtrc(successes - 1, trials, 0.5)) if successes else 1.0


def of_signs(truth: NDArray[np.floating], guess: NDArray[np.floating]) -> float:
    """The chance that so many signs agree, if each of the guess's is a fair coin."""
    agree = ((truth > 0) == (guess >= 0))[truth != 0]
    return of_successes(int(agree.sum()), agree.size)


def of_histograms(counts: NDArray[np.int64]) -> float:
    """The chance that any cell of these histograms of uniform bytes is so far from its share."""
    totals = counts.sum(axis=1)
    low = special.bdtr(counts.min(axis=1), totals, 1 / 256)
    high = special.bdtrc(counts.max(axis=1) - 1, totals, 1 / 256)
    return float(np.minimum(low, high).min() * 2 * counts.size)


def alarms(chances: Mapping[str, float]) -> list[str]:
    """The tests, named by what they would show, that chance does not explain. They share one ALARM."""
    return sorted((text for text in chances if chances[text] * len(chances) < ALARM), key=chances.__getitem__)
