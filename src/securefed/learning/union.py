"""The union of the clients' sets of codes, from one secure sum.

Each client adds its codes into an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011). A cell of
the total that holds one code gives it away, and taking that code out of its other cells frees more.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError, RunError
from securefed.protocol.learner import Query, Segment, Vector

MAX_CODES = 4096
TABLES, CELLS = 4, 2048  # a code has one cell in each table
PIECE_BITS = 21  # a code travels in three pieces, whose sums over all clients stay exact in float64
FIELDS = 5  # of a cell: a count, the three pieces and a check value


def union_query(label: str) -> Query:
    """The sum, whose size does not depend on how many codes there are."""
    return Query(label, (Segment(TABLES * CELLS * FIELDS, MAX_CODES * 2.0**PIECE_BITS, 1.0),))


def encode(codes: NDArray[np.int64], label: str) -> Vector:
    """One client's vector. `codes` are distinct and not negative, and `label` says what they stand for."""
    if len(codes) > MAX_CODES:
        raise InputError(f"the data has {len(codes):,} {label}, and the limit is {MAX_CODES:,}")
    table = np.zeros((TABLES * CELLS, FIELDS))
    for code in codes.tolist():
        cells, fields = _entry(code)
        table[cells] += fields
    return table.ravel()


def decode(total: Vector, label: str) -> NDArray[np.int64]:
    """The codes that any client has, in rising order. They account for the whole total, or it is refused."""
    table = np.rint(total).astype(np.int64).reshape(-1, FIELDS)
    codes: set[int] = set()
    waiting = np.flatnonzero(table[:, 0]).tolist()
    while waiting and len(codes) <= MAX_CODES:
        cell = waiting.pop()
        clients, *pieces, _ = table[cell].tolist()
        if clients <= 0:
            continue
        code = sum(piece // clients << PIECE_BITS * place for place, piece in enumerate(pieces)) % 2**63
        cells, fields = _entry(code)
        if cell in cells and code not in codes and (table[cell] == clients * fields).all():
            codes.add(code)
            table[cells] -= clients * fields
            waiting += cells
    if table.any() or len(codes) > MAX_CODES:
        raise RunError(
            f"the clients together have too many {label} to tell apart: the limit is {MAX_CODES:,}"
        )
    return np.array(sorted(codes), np.int64)


def _entry(code: int) -> tuple[list[int], NDArray[np.int64]]:
    """A code's cells, and what it adds to each."""
    words = np.frombuffer(hashlib.sha256(code.to_bytes(8)).digest(), "<u4").tolist()
    cells = [table * CELLS + words[table] % CELLS for table in range(TABLES)]
    pieces = [code, code >> PIECE_BITS, code >> 2 * PIECE_BITS, words[TABLES]]
    return cells, np.array([1, *(piece % 2**PIECE_BITS for piece in pieces)])
