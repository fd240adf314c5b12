"""Codes for operating conditions. A row's code depends on that row and the plan alone."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.learning.union import MAX_CODES
from securefed.rul.plan import Data


def regime_codes(settings: Sequence[NDArray[Any]], data: Data, rows: int) -> NDArray[np.int64]:
    """One code a row, from one array for each of the plan's regime columns.

    Binned columns count in mixed radix, and a value on an edge falls in the upper bin. Other columns
    come as `label_hashes`, and make the code a 63-bit hash.
    """
    codes = np.zeros(rows, np.uint64)
    for column, values in zip(data.regime, settings, strict=True):
        if edges := data.bins.get(column):
            codes = codes * np.uint64(len(edges) + 1) + np.digitize(values, edges).astype(np.uint64)
        else:
            codes = codes * np.uint64(0x9E3779B97F4A7C15) + values
    return (codes & np.uint64(2**63 - 1)).astype(np.int64)


def numbered_regimes(data: Data) -> int | None:
    """How many regimes there are, if the plan's bins number them all and they are not too many to list."""
    count = math.prod(len(edges) + 1 for edges in data.bins.values())
    return count if set(data.regime) == set(data.bins) and count <= MAX_CODES else None


def label_hashes(labels: Sequence[str]) -> NDArray[np.uint64]:
    """A 64-bit hash of each regime's label, which is the same at every client."""
    digests = b"".join(hashlib.sha256(json.dumps(label).encode()).digest()[:8] for label in labels)
    return np.frombuffer(digests, "<u8")


def places_among(
    listed: NDArray[np.int64], codes: NDArray[np.int64]
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Each code's place among the rising `listed` ones, and whether it is there at all."""
    places = np.minimum(listed.searchsorted(codes), len(listed) - 1)
    return places, listed[places] == codes
