"""What `secure_sum` makes of tensors and of odd values."""

import numpy as np
import pytest
import torch

import securefed

ONES = [[1.0, 1.0]] * 3


@pytest.mark.parametrize(
    "vector",
    [
        torch.tensor([0.5, 2.0], requires_grad=True),
        torch.nn.Parameter(torch.tensor([0.5, 2.0], dtype=torch.bfloat16)),
        list(torch.tensor([0.5, 2.0], requires_grad=True)),
        torch.tensor([0.5, 2.0]).to_sparse(),
        np.array([0.5, 2.0], np.longdouble),
    ],
    ids=["grad", "bfloat16", "list of tensors", "sparse", "long double"],
)
def test_a_tensor_is_summed_as_its_values(vector):
    assert list(securefed.secure_sum([vector] * 3).total) == [1.5, 6.0]


@pytest.mark.parametrize(
    ("vectors", "options", "cause"),
    [
        (None, {}, "vectors should be a list"),
        ({0: 1, 1: 1, 2: 1}, {}, "vectors should be a list"),
        ([torch.ones(2, device="meta")] * 3, {}, "vector 0 is not"),
        ([torch.ones(2, dtype=torch.complex64)] * 3, {}, "vector 0 is not"),
        ([np.ma.array([1.0, 2.0], mask=[0, 1])] * 3, {}, "masked"),
        (ONES, {"bound": "8"}, "bound"),
        (ONES, {"bound": None}, "bound"),
        (ONES, {"bound": 10**400}, "bound"),
        (ONES, {"precision": [1]}, "precision"),
        (ONES, {"drop": 1}, "drop should be a list"),
        (ONES * 2, {"drop": [[0]], "dropouts": 1}, "drop must list"),
    ],
)
def test_an_odd_value_is_refused_by_name(vectors, options, cause):
    with pytest.raises(securefed.InputError, match=cause):
        securefed.secure_sum(vectors, **options)
