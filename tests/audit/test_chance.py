import numpy as np
import pytest

from securefed.audit import chance, leakage, mechanism
from securefed.audit.payloads import Series


def words(random, *shape):
    return random.integers(2**32, size=shape, dtype=np.uint32)


def of_series(random):
    series = Series()
    for own in words(random, 3, 5):
        series.add(own)
    return series.chance()


CHANCES = {
    "one word": lambda random: chance.of_small(words(random, 1)),
    "many words": lambda random: chance.of_small(words(random, 100)),
    "series": of_series,
    "bytes": lambda random: chance.of_histograms(random.multinomial(2000, [1 / 256] * 256, size=1)),
    "steps": lambda random: chance.of_signs(np.ones(50), leakage.differences([random.normal(5, size=100)])),
}


@pytest.mark.parametrize("name", CHANCES)
def test_chances_are_not_too_small_when_nothing_is_wrong(name):
    random = np.random.default_rng(0)
    chances = np.array([CHANCES[name](random) for _ in range(2000)])
    assert (chances < 0.01).mean() < 0.017
    assert 0.02 < (chances < 0.1).mean() < 0.12


def test_the_lower_bound_keeps_its_confidence(monkeypatch):
    monkeypatch.setattr(chance, "ALARM", 0.05)
    random = np.random.default_rng(0)

    def bound():
        sampled = 0.5 * random.binomial(64, 0.25, size=20)  # canaries under Poisson sampling, with mean 8
        return mechanism._least_shift(
            sampled + random.normal(size=20), *np.split(random.normal(size=2000), [20])
        )

    bounds = np.array([bound() for _ in range(2000)])
    assert (bounds > 8).mean() < 0.05
    assert bounds.mean() > 6
