"""What the parties of an embedded run share beforehand."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import msgpack

from securefed.crypto.identity import PublicIdentity
from securefed.errors import InputError
from securefed.learning.configuration import STRATEGY_DEFAULTS, Configuration
from securefed.protocol.manifest import Manifest, document_of

if TYPE_CHECKING:
    from torch import nn


class ModuleConfiguration(Configuration):
    """An agreement's settings. `trainable` and `frozen` are None if it does not record them."""

    always_signed = (*Configuration.always_signed, "format", "personal")

    format: Literal[1] = 1
    members: tuple[tuple[str, str], ...]  # names and public identities
    personal: tuple[str, ...] = ()
    trainable: tuple[str, ...] | None = None  # parameters, in the order in which they are summed
    frozen: tuple[str, ...] | None = None  # submodules that stay in eval mode, so that their buffers stay
    buffers: Literal["own", "averaged"] = "own"  # what becomes of the other buffers, outside personal layers

    @property
    def senders(self) -> int:
        return len(self.members) // self.aggregation.cohorts

    def check_settings(self) -> None:
        """Refuse settings that contradict each other, or the guarantee."""
        super().check_settings()
        if self.privacy and self.buffers == "averaged":
            raise InputError(
                "averaging buffers would send statistics of the data without noise, so with epsilon they "
                "stay at each client: leave the option buffers out"
            )


class Agreement:
    """The members, the settings and the weights to start from. All of it is public to every party.

    Make one with `draft` or `from_bytes`. It never changes, so threads may share it.
    """

    def __init__(self, document: str, start: bytes) -> None:
        """`document` is the configuration as JSON, and `start` the module's state as safetensors."""
        try:
            tables = json.loads(document)
        except ValueError, RecursionError:
            raise InputError("these bytes are not an agreement") from None
        self._document, self.start = document, start
        self.configuration = configuration = ModuleConfiguration.parse(tables).with_trust_settled()
        configuration.aggregation.check(len(configuration.members), private=configuration.privacy is not None)
        configuration.check_settings()
        if configuration.privacy and not configuration.privacy.guaranteed:
            raise InputError("seeded or zero noise guarantees nothing, and is for simulations only")
        roster = {name: PublicIdentity.from_text(key) for name, key in configuration.members}
        if len(roster) < len(configuration.members):
            raise InputError("two members have the same name")
        # From the stored tables, so that the signed bytes do not depend on the fields of this version.
        plan = {name: table for name, table in tables.items() if name not in ("members", "aggregation")}
        plan["starting_weights"] = hashlib.sha256(start).hexdigest()
        self.manifest = Manifest.parse(document_of(tables.get("aggregation", {}), roster, plan))

    @classmethod
    def draft(
        cls,
        module: nn.Module,
        members: Mapping[str, PublicIdentity | str],
        *,
        strategy: str = "fedavg",
        personal: Sequence[str] = (),
        buffers: Literal["own", "averaged"] | None = None,
        **options: Any,
    ) -> Self:
        """An agreement to train `module` from its present weights, with the same layers frozen.

        Args:
            module: the architecture and the starting weights.
            members: maps each client's name to its public identity.
            strategy: "fedavg", "fedprox" or "fedadam". "fedper" is FedAvg with `personal` layers.
            personal: names the submodules or parameters that each client keeps, under any strategy.
            buffers: "averaged" makes buffers such as running statistics part of the shared model, and "own"
                leaves them at each client. The first is the default without epsilon, and refused with it.
            options: the plan's, such as `epsilon` and `optimiser`.
        """
        import safetensors.torch
        from torch import nn

        from securefed.dp.modules import check_is_module, frozen_statistics, trainable

        check_is_module(module)
        if not isinstance(members, Mapping):
            raise InputError("members must map each client's name to its public identity")
        if strategy not in (strategies := ("fedavg", "fedper", *STRATEGY_DEFAULTS)):
            raise InputError(f"strategy must be one of {', '.join(strategies)}, not {strategy!r:.80}")
        if strategy == "fedper" and not personal:
            raise InputError("fedper needs personal, the names of the layers that each client keeps")
        weights = module.state_dict()
        if lazy := next((name for name, value in weights.items() if nn.parameter.is_lazy(value)), None):
            raise InputError(f"{lazy} belongs to a lazy layer, which has no weights yet: give its sizes")
        keys = [(name, key.text if isinstance(key, PublicIdentity) else key) for name, key in members.items()]
        tables = {
            "members": keys,
            "personal": personal,
            "trainable": list(trainable(module)),
            "frozen": frozen_statistics(module),
        }
        configuration = ModuleConfiguration.parse(tables).with_options(**options)
        if buffers is None:
            buffers = "averaged" if configuration.privacy is None and list(module.buffers()) else "own"
        configuration = ModuleConfiguration.parse(
            configuration.model_dump(exclude_unset=True) | {"buffers": buffers}
        )
        configuration = configuration.with_strategy(strategy).with_trust_settled()
        # Copies, because safetensors refuses tied weights.
        state = {name: value.cpu().contiguous().clone() for name, value in weights.items()}
        return cls(configuration.signed_json().decode(), safetensors.torch.save(state))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """The agreement that `to_bytes` gave, with the same fingerprint in every later version."""
        try:
            parts = msgpack.unpackb(content)
        except ValueError, TypeError:
            parts = None
        match parts:
            case [str(document), bytes(start)]:
                return cls(document, start)
        raise InputError("these bytes are not an agreement")

    def to_bytes(self) -> bytes:
        """What to store, and to send to every party."""
        return msgpack.packb([self._document, self.start])

    @property
    def fingerprint(self) -> str:
        """For the members to compare with each other, by a way that does not pass the coordinator."""
        return self.manifest.fingerprint
