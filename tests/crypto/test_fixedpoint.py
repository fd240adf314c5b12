from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from securefed.crypto.fixedpoint import Layout, choose_grid
from securefed.crypto.ring import Tally
from securefed.errors import InputError

sizes = st.floats(2.0**-100, 2.0**140) | st.integers(-100, 140).map(lambda exponent: 2.0**exponent)
segments = st.lists(st.tuples(st.integers(0, 3), sizes, st.none() | sizes), min_size=1, max_size=4)


@settings(max_examples=150)
@given(segments, st.sampled_from([1, 2, 3, 4, 7, 64]), st.sampled_from([1.0, -1.0, -1e-9, 0.37]))
def test_values_up_to_the_bound_add_exactly(segments, clients, share):
    layout = Layout(tuple(choose_grid(*segment, clients) for segment in segments))
    vector = np.concatenate([np.full(length, share * bound) for length, bound, _ in segments])
    total, upload = Tally(layout.shape), layout.encode(vector).payload()
    for _ in range(clients):
        total.add(upload)
    expected = []
    for grid, (length, bound, precision) in zip(layout.grids, segments, strict=True):
        step = Fraction(2) ** grid.exponent
        assert precision is None or step <= precision
        expected += [float(clients * round(Fraction(share * bound) / step) * step)] * length
    assert layout.decode(Tally.read(layout.shape, total.payload())) == pytest.approx(
        expected, rel=1e-15, abs=0
    )


@pytest.mark.parametrize("bound", [1e-35, 1.0, 1e38])
def test_float32_is_rounded_like_float64(bound):
    layout = Layout((choose_grid(1000, bound, None, 3),))
    vector = (bound * np.linspace(-1, 1, 1000) ** 9).astype(np.float32)
    assert layout.encode(vector).payload() == layout.encode(vector.astype(float)).payload()


def test_one_word_is_used_to_the_full():
    assert choose_grid(1, 8.0, None, 4) == (1, -25, 1)
    assert choose_grid(1, 7.9, 1.0, 4) == (1, -26, 1)


def test_a_sum_of_wide_values_does_not_show_its_carries():
    layout = Layout((choose_grid(1, 2.0**60, 1.0, 2),))
    payloads = set()
    for values in ([5.0, 0.0], [-1.0, 6.0], [2.0**40 + 5, -(2.0**40)]):
        total = Tally(layout.shape)
        for value in values:
            total.add(layout.encode(np.array([value])).payload())
        payloads.add(bytes(total.payload()))
    assert payloads == {(5).to_bytes(8, "little")}


def test_noise_is_added_in_whole_steps_to_narrow_and_wide_values():
    layout = Layout((choose_grid(1, 2.0**60, 1.0, 1), choose_grid(1, 1.0, None, 1)))
    tally = layout.encode(np.array([1.0, 0.5]))
    layout.shift(tally, [np.array([-(2**45)]), np.array([-3])])
    assert layout.decode(tally).tolist() == [1 - 2.0**45, 0.5 - 3 * 2.0 ** layout.grids[1].exponent]


@pytest.mark.parametrize(("bound", "precision"), [(np.inf, None), (np.nan, None), (1.0, 0.0), (1e300, 1.0)])
def test_unusable_bounds_are_refused(bound, precision):
    with pytest.raises(InputError, match="must lie between"):
        choose_grid(1, bound, precision, 4)
