"""Chosen vectors sent through the real protocol, and what each observer can make of the first client's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from securefed.audit.unmasking import without_key
from securefed.audit.watch import RoundRecord, watch
from securefed.crypto.ring import Tally
from securefed.protocol.aggregation import Aggregation, SchemeName
from securefed.protocol.learner import Query, Vector
from securefed.transport.inprocess import Away

TARGET, COLLUDER = 0, 1  # indices in the roster
MOST_CLIENTS = 8  # fewer clients only make a sum say more of each

# In allied views the colluder tells the coordinator all it knows. The control has no hiding and no noise.
View = Literal["control", "uploads", "sums", "allied_uploads", "allied_sums"]
Estimates = dict[View, Vector]
Positions = NDArray[np.intp]


class FixedLearner:
    """A learner that sends one of `vectors` for each of `queries`, and never restarts."""

    def __init__(self, queries: Sequence[Query], vectors: Sequence[Vector]) -> None:
        self._steps = list(zip(queries, vectors, strict=True))[::-1]

    def describe(self) -> Query | None:
        return self._steps[-1][0] if self._steps else None

    def contribute(self) -> Vector:
        return self._steps[-1][1]

    def absorb(self, total: Vector) -> None:
        self._steps.pop()

    def save(self) -> bytes:
        return b""

    def restore(self, state: bytes) -> None:
        pass


@dataclass(frozen=True)
class Testbed:
    """One cohort under the plan's rules."""

    rules: Aggregation
    clients: int

    @classmethod
    def like(cls, rules: Aggregation, clients: int) -> Testbed:
        """The testbed for a run with these `rules` and this number of `clients`."""
        changes = {"cohorts": 1, "accept_exposure": True}
        if (clients := clients // rules.cohorts) > MOST_CLIENTS:
            changes |= {"dropouts": min(rules.dropouts, 2), "colluders": min(rules.colluders, 2)}
        return cls(rules.model_copy(update=changes), min(clients, MOST_CLIENTS))

    def under(self, scheme: SchemeName) -> Testbed:
        """The same testbed with another `scheme` of aggregation."""
        if scheme == self.rules.scheme:
            return self
        return Testbed(
            self.rules.model_copy(update={"scheme": scheme, "dropouts": 0, "reveal": "clients"}), self.clients
        )

    def terms(self, view: View) -> int:
        """How many clients' vectors an estimate holds."""
        return {"sums": self.clients, "allied_sums": self.clients - 1}.get(view, 1)

    def observe(self, queries: Sequence[Query], positions: Positions, vectors: Vector) -> Estimates:
        """Each view's estimate, as [trials, positions], of the target's part of [clients, trials, positions].

        `positions` are rising indices into the queries' vectors laid end to end. Every entry is hidden and
        noised on its own, so all trials can travel side by side in one sum.
        """
        bare = [replace(query, charge=None, clip=None) for query in queries]
        control = self.under("plain").estimates(bare, positions, vectors)["uploads"]
        return {"control": control, **self.estimates(queries, positions, vectors)}

    def estimates(
        self, queries: Sequence[Query], positions: Positions, vectors: Vector, away: Away | None = None
    ) -> Estimates:
        """As `observe`, without the control. `away` says when a client cannot be reached."""
        trials, parts = vectors.shape[1], list(_parts(queries, positions, vectors.shape[1]))
        cut = [query for query, _ in parts]
        sent = [[own[:, part].T.ravel() for _, part in parts] for own in vectors]
        learners = {str(client): FixedLearner(cut, own) for client, own in enumerate(sent)}
        seen = [self._read(one) for one in watch(self.rules, learners, away=away, wire=True)]
        return {view: np.hstack([own[view].reshape(-1, trials).T for own in seen]) for view in seen[0]}

    def _read(self, seen: RoundRecord) -> Estimates:
        colluder, shape = seen.disclosures[COLLUDER], seen.layout.shape
        tallies: dict[View, Tally] = {"sums": without_key(colluder.scheme, shape, seen.published)}
        for entry in seen.entries:
            if (
                entry.kind == "upload"
                and entry.payload
                and entry.statement
                and entry.statement.sender == TARGET
            ):
                as_sent = without_key(colluder.scheme, shape, entry.payload)
                tallies["uploads"] = seen.known.strip(as_sent, entry.statement)
                tallies["allied_uploads"] = colluder.read(shape, entry.statement, entry.payload, seen.known)
        others = seen.total - seen.vectors[COLLUDER] - seen.noise[COLLUDER]
        return {view: seen.layout.decode(tally) for view, tally in tallies.items()} | {"allied_sums": others}


def best_positions(queries: Sequence[Query], worth: Vector, most: int) -> Positions:
    """About `most` positions in the queries laid end to end: in each segment, those most worth it."""
    lengths = [segment.length for query in queries for segment in query.segments]
    each = max(1, most // max(1, sum(length > 1 for length in lengths)))
    starts = np.cumsum([0, *lengths])
    best = [
        start + np.argsort(-own)[:each]
        for start, own in zip(starts, np.split(worth, starts[1:]), strict=True)
    ]
    return np.sort(np.concatenate(best))


def _parts(queries: Sequence[Query], positions: Positions, trials: int) -> Iterator[tuple[Query, slice]]:
    """Each query cut down to its share of the positions, for every trial, and where that share lies."""
    start = 0
    for query in queries:
        edges = positions.searchsorted(np.cumsum([start, *(segment.length for segment in query.segments)]))
        start += query.length
        segments = zip(query.segments, np.diff(edges).tolist(), strict=True)
        cut = tuple(replace(segment, length=count * trials) for segment, count in segments if count)
        if cut:
            yield replace(query, segments=cut), slice(edges[0], edges[-1])
