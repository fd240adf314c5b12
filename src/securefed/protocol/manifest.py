"""What all parties of a run must agree on before it starts."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Self

from securefed.crypto import ckks
from securefed.crypto.identity import PublicIdentity
from securefed.crypto.keys import digest
from securefed.errors import InputError
from securefed.protocol.aggregation import Aggregation

MAX_CLIENTS = 1000
MAX_MANIFEST_BYTES = 2**21


class Manifest:
    """The rules, the roster and the plan of a run. `document` holds all three, as the bytes that are signed.

    Args:
        rules: the settings of secure aggregation.
        roster: each client's public identity, by name. On the wire a client is known by its index in it.
        plan: JSON that the protocol does not interpret. The run id hashes it, so all must have the same.
    """

    def __init__(self, rules: Aggregation, roster: Mapping[str, PublicIdentity], plan: bytes = b"{}") -> None:
        try:
            tables = json.loads(plan)
        except ValueError, RecursionError:
            raise InputError("the plan must be given as JSON") from None
        self._read(document_of(json.loads(rules.signed_json()), roster, tables))

    @classmethod
    def parse(cls, document: bytes) -> Self:
        """The manifest with exactly these bytes, whichever version wrote them."""
        manifest = cls.__new__(cls)
        manifest._read(document)
        return manifest

    def _read(self, document: bytes) -> None:
        if len(document) > MAX_MANIFEST_BYTES:
            raise InputError(f"a plan with its roster holds at most {MAX_MANIFEST_BYTES:,} bytes")
        # The label is part of every run id, so it keeps the name that the manifest has in format 1.
        self.document, self.digest = document, digest("charter", document)
        parts = json.loads(document)
        self.rules, self.plan = Aggregation.model_validate(parts["rules"]), parts["plan"]
        roster = {member["name"]: PublicIdentity.from_text(member["key"]) for member in parts["roster"]}
        if len(roster) > MAX_CLIENTS:
            raise InputError(f"a run has at most {MAX_CLIENTS} clients, not {len(roster)}")
        self.rules.check(len(roster), private=True)  # whether a sum is private shows in its query
        if self.rules.scheme == "ckks":
            ckks.check(len(roster))
        self.names: tuple[str, ...] = tuple(roster)
        self.identities = tuple(roster.values())
        self.indices = {identity.key: index for index, identity in enumerate(self.identities)}
        for index, identity in enumerate(self.identities):
            if (twin := self.indices[identity.key]) != index:
                raise InputError(f"{self.names[index]!r} and {self.names[twin]!r} have the same identity")

    @property
    def roster(self) -> dict[str, PublicIdentity]:
        """Each client's public identity by its name, in the order of their indices."""
        return dict(zip(self.names, self.identities, strict=True))

    @property
    def fingerprint(self) -> str:
        """A short form of the digest, for people to compare. It covers every setting and every key."""
        return self.digest[:16].hex(" ", 2)

    @property
    def everyone(self) -> range:
        """The indices of all clients."""
        return range(len(self.names))

    def cohort(self, round: int) -> range:
        """The indices of the clients that contribute to `round`. Cohorts take turns."""
        return self.everyone[round % self.rules.cohorts :: self.rules.cohorts]

    def among(self, clients: Iterable[int], round: int) -> list[int]:
        """Those of the `clients` with these indices whose cohort contributes to `round`."""
        cohort = self.cohort(round)
        return [index for index in clients if index in cohort]

    def turn(self, index: int, round: int) -> int:
        """The first round after `round` to which the client at `index` contributes."""
        return round + 1 + (index - round - 1) % self.rules.cohorts

    def quorum(self, round: int) -> int:
        """The least number of clients with which `round` may be summed."""
        return len(self.cohort(round)) - self.rules.dropouts

    def has_quorums(self, clients: Iterable[int]) -> bool:
        """Whether the `clients` with these indices hold a quorum of every cohort."""
        present = set(clients)
        turns = range(self.rules.cohorts)
        return all(len(present.intersection(self.cohort(turn))) >= self.quorum(turn) for turn in turns)

    def difference(self, document: bytes) -> str:
        """Name the first setting in which another party's manifest differs from this one."""
        try:
            return _difference(json.loads(self.document), json.loads(document), "")
        except ValueError, RecursionError:
            return "it cannot be read"


def document_of(rules: Mapping[str, Any], roster: Mapping[str, PublicIdentity], plan: Any) -> bytes:
    """A manifest's bytes, from its rules and plan as JSON values."""
    members = [{"name": name, "key": identity.text} for name, identity in roster.items()]
    document = {"rules": rules, "roster": members, "plan": plan}
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def _difference(ours: Any, theirs: Any, path: str) -> str:
    if isinstance(ours, list) and isinstance(theirs, list):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                step = key if key in ours else repr(key)[:40]
                return _difference(ours.get(key), theirs.get(key), f"{path}.{step}".lstrip("."))
    return f"{path or 'it'} is {ours!r:.80} here and {theirs!r:.80} there"
