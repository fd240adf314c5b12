"""The one way to open a client, for simulation, embedding and deployment."""

import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Self, get_args

import msgpack

from securefed.crypto.identity import Identity
from securefed.dp import accounting
from securefed.dp.ledger import Allowance, Ledger, Policy
from securefed.errors import InputError
from securefed.learning.policy import check_policy
from securefed.learning.task import Task
from securefed.protocol import client
from securefed.protocol.learner import Query
from securefed.protocol.manifest import Manifest


class TaskClient(client.ProtocolClient):
    """Carries out a `task`, if the policy allows it and the `folder` holds no run on other data.

    `allow` names the risks that it accepts beside those of its ledger's policy. The
    other arguments are those of the protocol's client.
    """

    def __init__(
        self,
        manifest: Manifest,
        identity: Identity,
        task: Task[Any, Any, Any],
        *,
        folder: Path | None,
        ledger: Ledger | None,
        allow: Collection[str] = (),
        witness: Path | None = None,
        durable: bool = True,
        on_round: Callable[[int, Query], None] | None = None,
    ) -> None:
        self._privacy = task.configuration.privacy
        terms, budget = check_policy(task.configuration, allow, ledger), task.configuration.budget
        task.randomness.hides_sample = "timing" not in (*allow, *(ledger.policy.allow if ledger else ()))
        super().__init__(
            manifest,
            identity,
            task.learner,
            folder=folder,
            durable=durable,
            ledger=ledger,
            terms=terms,
            witness=witness,
            noise=budget and budget.noise(task.client),
            bind=task.randomness.bind,
            on_round=on_round,
        )
        try:
            if self._store.durable and not self.done:
                self._pin_data(task, ledger)
        except InputError:
            self.close()
            raise

    @classmethod
    def simulated(
        cls, manifest: Manifest, identity: Identity, task: Task[Any, Any, Any], **options: Any
    ) -> Self:
        """A client without real peers accepts every risk. A ledger in memory holds it to its epsilon."""
        privacy, ledger = task.configuration.privacy, None
        if privacy and privacy.guaranteed:
            ledger = Ledger(None, Policy(privacy.epsilon, privacy.delta, privacy.unit))
        return cls(manifest, identity, task, ledger=ledger, allow=get_args(Allowance), **options)

    @property
    def epsilon(self) -> float:
        """What this run has spent so far, at its delta. It is infinite without differential privacy."""
        return accounting.epsilon(self.charges, self._privacy.delta) if self._privacy else math.inf

    def _pin_data(self, task: Task[Any, Any, Any], ledger: Ledger | None) -> None:
        count, digest = len(task.assets), task.digest()
        if self.run is not None:
            if (pinned := self._store.get("began with")) is None:
                return  # A deployed site of format 1 keeps the digest in its status.
            had_count, had_ledger, *had_digest = msgpack.unpackb(pinned)  # format 1 kept no digest
            if count != had_count:
                raise InputError(f"this folder's run began with {had_count} assets, and the data has {count}")
            if had_digest and had_digest != [digest]:
                raise InputError(
                    "this folder's run began with other data, or with its assets in another order: "
                    "put the old data back"
                )
            if ledger is None and had_ledger:
                raise InputError("this folder's run is charged to a ledger: pass that ledger again")
        self._store.put("began with", msgpack.packb([count, ledger is not None, digest]))
        self._store.commit()
