import gc
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from securefed.crypto.randomness import BLOCK_BYTES
from securefed.crypto.seal import DEGREE
from securefed.errors import InputError
from securefed.transport.secure_sum import secure_sum


def on_the_grid(clients, length, seed=0):
    """Vectors that need no rounding, whose first and last entries are at the bound."""
    vectors = np.random.default_rng(seed).integers(-8 * 2**16, 8 * 2**16, (clients, length)) / 2**16
    vectors[:, :1], vectors[:, -1:] = 8, -8
    return vectors


@given(st.data())
def test_masks_give_the_exact_sum_for_any_clients_length_and_dropouts(data):
    clients = data.draw(st.integers(3, 9))
    dropouts = data.draw(st.integers(0, (clients - 2) // 2))
    drop = data.draw(st.sets(st.integers(0, clients - 1), max_size=dropouts))
    length = data.draw(st.sampled_from([0, 1, 2, *(BLOCK_BYTES // 4 + step for step in (-1, 0, 1))]))
    precision = data.draw(st.sampled_from([None, 2.0**-40]))
    vectors = on_the_grid(clients, length)
    result = secure_sum(vectors, dropouts=dropouts, drop=drop, precision=precision)
    assert np.array_equal(result.total, np.delete(vectors, list(drop), axis=0).sum(axis=0))
    assert len(result.uploads) == clients - len(drop)


@pytest.mark.parametrize("length", [0, 1, DEGREE - 1, DEGREE, DEGREE + 1])
@pytest.mark.parametrize(("clients", "precision"), [(3, None), (5, 2.0**-40)])
def test_ckks_gives_the_exact_sum(clients, length, precision):
    vectors = on_the_grid(clients, length)
    assert np.array_equal(secure_sum(vectors, scheme="ckks", precision=precision).total, vectors.sum(axis=0))


def test_all_schemes_round_alike_and_keep_the_shape():
    vectors = np.random.default_rng(0).normal(size=(4, 30, 2)).astype(np.float32)
    plain, mask, ckks = (secure_sum(vectors, scheme=scheme).total for scheme in ("plain", "mask", "ckks"))
    assert plain.tobytes() == mask.tobytes() == ckks.tobytes()
    assert plain == pytest.approx(vectors.sum(axis=0, dtype=float), abs=1e-7)


@pytest.mark.parametrize(
    ("options", "stages"),
    [({}, 6), ({"scheme": "ckks"}, 6), ({"dropouts": 1}, 8), ({"dropouts": 1, "drop": [2]}, 8)],
)
def test_it_runs_every_stage_from_hello_to_finish(options, stages):
    assert secure_sum([[1]] * 4, **options).traffic.exchanges == stages


def test_its_memory_is_free_without_the_garbage_collector():
    vectors = np.zeros((4, 250_000))
    gc.disable()
    tracemalloc.start()
    try:
        secure_sum(vectors, dropouts=1)
        assert tracemalloc.get_traced_memory()[0] < 500_000
    finally:
        tracemalloc.stop()
        gc.enable()


def test_two_clients_need_zero_colluders():
    assert secure_sum([[1, 2], [3, 4]], colluders=0).total.tolist() == [4, 6]


@pytest.mark.parametrize(("options", "size"), [({"dropouts": 1}, 4.1), ({"scheme": "ckks"}, 6.1)])
def test_bytes_a_value(options, size):
    assert len(secure_sum(np.zeros((4, 10_000)), **options).uploads[0]) < size * 10_000


@pytest.mark.parametrize(
    ("vectors", "options", "cause"),
    [
        ([[1], [9], [1]], {}, "vector 1: a value of 9 is outside the bound of 8"),
        ([[1], [1], [np.nan]], {}, "vector 2: a value of nan"),
        ([[-np.inf], [1], [1]], {"scheme": "ckks"}, "vector 0: a value of -inf"),
        ([[1], [1, 2], [1]], {}, "vector 1 has shape"),
        ([["a"], [1], [1]], {}, "vector 0 is not"),
        ([[1], [1]], {}, "too few"),
        ([], {}, "too few"),
        ([[1]] * 4, {"drop": [0]}, "at most dropouts = 0"),
        ([[1]] * 4, {"drop": [4], "dropouts": 1}, "from 0 to 3"),
        ([[1]] * 4, {"scheme": "ckks", "dropouts": 1}, "use mask"),
        ([[1]] * 4, {"scheme": "rot13"}, "scheme"),
        ([[1]] * 4, {"bound": -1}, "negative"),
    ],
)
def test_bad_input_is_named(vectors, options, cause):
    with pytest.raises(InputError, match=cause):
        secure_sum(vectors, **options)


def test_it_loads_no_torch():
    script = (
        "import securefed, sys; securefed.secure_sum([[1]] * 3, scheme='ckks'); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
