import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from securefed.crypto import masking, tags
from securefed.crypto.fixedpoint import Grid, Layout
from securefed.crypto.ring import Shape, Tally, wrapped

KEY = bytes(range(32))


def tag_of(tally, key=KEY):
    return tags.tag(key, tally.narrow, list(tally.carried()))


@given(st.integers(0, 2**32), st.sampled_from([0, 1, 255, 256, 257, 40_000, 400_000]), st.integers(2, 4))
def test_tags_add_up_exactly_for_values_of_any_size_and_sign(seed, length, limbs):
    layout, random = Layout((Grid(length, 0, 1), Grid(length % 700, 0, limbs))), np.random.default_rng(seed)
    reach = np.repeat([2.0**30 - 1, 2.0 ** (32 * limbs - 3)], [length, length % 700])
    signs = random.choice([-1, 1], len(reach))
    first, second = layout.encode(reach * signs), layout.encode(reach * random.uniform(-1, 1, len(reach)))
    expected = tag_of(first) + tag_of(second)
    first.add(second.payload())
    assert tag_of(first) == expected


@pytest.mark.parametrize("word", [0, 255, 256, 299, 300, 304])
def test_no_bit_of_a_word_escapes_the_tag(word):
    shape, size = Shape(300, 2, 3), tags.size(3)
    for bit in range(32):
        payload = np.zeros(shape.words, np.uint32)
        payload[word] = 1 << bit
        tally = Tally.read(shape, payload.tobytes())
        found = {wrapped(tag_of(tally, bytes([key]) * 32), size) for key in range(8)}
        assert len(found - {bytes(size)}) == 8


@given(st.sets(st.integers(0, 9)))
def test_pads_come_off_with_two_streams_for_each_stretch_of_neighbours(positions):
    tally = Tally(Shape(5, 2, 2), 24)
    for position in positions:
        masking.apply(tally, masking.pads(KEY, [position]))
    assert any(tally.payload()) == bool(positions)
    masking.apply(tally, masking.undone(summed := masking.pads(KEY, positions)))
    assert not any(tally.payload())
    assert len(summed) == 2 * sum(position - 1 not in positions for position in positions)
