"""NumPy arrays and torch state dicts by name, and the NumPy arrays in which a run holds either."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.learning.trainer import Tensors


def is_tensor(value: Any) -> bool:
    """Whether `value` is a torch tensor. torch is not imported to find out."""
    return hasattr(value, "detach") and hasattr(value, "is_complex")


def check_names(arrays: Any, source: str) -> None:
    """Refuse `arrays` that are no mapping from names. `source` says where they come from."""
    if not isinstance(arrays, Mapping) or not arrays or not all(isinstance(name, str) for name in arrays):
        raise InputError(f'{source} must be arrays by name, such as {{"weights": array}} or a state dict')


def dtype_of(value: Any) -> str:
    """The name of the dtype of an array or a tensor, as NumPy and torch both spell it."""
    return str(value.dtype).removeprefix("torch.") if is_tensor(value) else np.asarray(value).dtype.name


def as_numpy(name: str, value: Any) -> NDArray[Any]:
    """The real numbers in the array or tensor `value` of this `name`, without a copy where none is needed."""
    try:
        if is_tensor(value):
            tensor = value.detach().cpu()
            value = (tensor.float() if dtype_of(tensor) == "bfloat16" else tensor).numpy()  # NumPy lacks it
        array = np.asarray(value)
    except TypeError, ValueError, RuntimeError:
        array = None
    if array is None or array.dtype.kind not in "biuf" or array.dtype.itemsize > 8 or np.ma.is_masked(value):
        raise InputError(f"{name!r} is not a dense array of real numbers")
    return array


def place_of(value: Any) -> tuple[str, int]:
    """Where an array or a tensor begins in memory, which tied weights have in common."""
    return (
        (str(value.device), value.data_ptr()) if is_tensor(value) else ("cpu", np.asarray(value).ctypes.data)
    )


def as_given(arrays: Tensors, dtypes: Mapping[str, str], library: str) -> dict[str, Any]:
    """Copies of the `arrays`, with the order and the `dtypes` that the user's `library` had."""
    if library == "numpy":
        return {name: np.array(arrays[name], dtype) for name, dtype in dtypes.items()}
    import torch

    return {name: torch.tensor(arrays[name], dtype=getattr(torch, dtype)) for name, dtype in dtypes.items()}
