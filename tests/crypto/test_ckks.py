import numpy as np
import pytest
from tenseal import sealapi

from securefed.crypto import ckks, seal
from securefed.crypto.masking import Mask
from securefed.crypto.ring import Shape, Tally
from securefed.errors import InputError

SEED, SHAPE = bytes(32), Shape(3 * seal.DEGREE)
PARTS = [Mask(bytes([number]) * 32, subtract=number == 2) for number in (1, 2, 3)]


def product(parts, seed=SEED):
    return ckks.products([ckks.key_of(parts)], seed, SHAPE.narrow)[0]


def test_parameters_pass_seals_check_with_a_wide_margin():
    assert seal.context().parameters_set()
    bits = seal.MODULUS.bit_length()
    assert 2 * bits < sealapi.CoeffModulus.MaxBitCount(seal.DEGREE, sealapi.SEC_LEVEL_TYPE.TC128)
    assert bits < sealapi.CoeffModulus.MaxBitCount(seal.DEGREE // 2, sealapi.SEC_LEVEL_TYPE.TC128)
    ckks.check(1000)
    with pytest.raises(InputError, match="exactly"):
        ckks.check(2000)


def test_each_chunk_has_an_error_of_the_stated_size_and_a_polynomial_of_its_own():
    errors = ckks.encode(Tally(SHAPE), SEED)
    assert errors.reshape(3, -1).std(axis=1) == pytest.approx([ckks.ERROR_DEVIATION] * 3, rel=0.05)
    assert abs(errors.mean()) < 0.15
    hidden = ckks.unpack(ckks.encrypt(errors, product(PARTS)))
    chunks = np.vstack([errors, hidden, ckks.encode(Tally(SHAPE), b"\1" * 32)]).reshape(9, -1)
    assert np.abs(np.corrcoef(chunks) - np.eye(9)).max() < 0.1


def test_only_the_whole_sum_opens():
    tally, total = Tally(SHAPE), ckks.EncryptedTally(SHAPE)
    tally.narrow.view(np.int32)[:] = np.resize([2**31 // 3, -(2**31 // 3), 0], SHAPE.narrow)

    def share_right(seed, clients):
        opened = ckks.decode(SHAPE, ckks.decrypt(total.payload(), product(PARTS, seed)))
        return np.mean(opened.narrow == clients * tally.narrow)

    for count, part in enumerate(PARTS, 1):
        total.add(ckks.encrypt(ckks.encode(tally, part.seed), product([part])))
        assert share_right(SEED, count) == (count == 3)
    assert share_right(b"\1" * 32, 3) == 0
