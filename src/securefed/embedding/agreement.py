"""What the parties of an embedded run share beforehand."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import msgpack
import numpy as np
import safetensors.numpy

from securefed.crypto.identity import PublicIdentity
from securefed.embedding.configurations import (
    KINDS,
    ArrayConfiguration,
    MemberConfiguration,
    ModuleConfiguration,
    StatisticsConfiguration,
)
from securefed.embedding.named_arrays import as_numpy, check_names, dtype_of, is_tensor, place_of
from securefed.errors import InputError
from securefed.learning.arrays import is_statistic
from securefed.learning.configuration import STRATEGY_DEFAULTS
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.manifest import Manifest, document_of

if TYPE_CHECKING:
    from torch import nn


# What an agreement takes where securefed does not do the training
_SUM_OPTIONS = {"aggregation", *Aggregation.model_fields, "epsilon", "delta", "unit", "trust"} - {"scheme"}

Members = Mapping[str, PublicIdentity | str]


class Agreement:
    """The members, the settings and the weights to start from. All of it is public to every party.

    Make one with `draft`, `for_arrays`, `for_statistics` or `from_bytes`. It never changes, so threads may
    share it.
    """

    def __init__(self, document: str, start: bytes) -> None:
        """`document` is the configuration as JSON, and `start` the module's state as safetensors."""
        try:
            tables = json.loads(document)
            kind = KINDS[tables.get("task")]
        except ValueError, RecursionError, LookupError, TypeError, AttributeError:
            raise InputError("these bytes are not an agreement") from None
        self._document, self.start = document, start
        self.configuration = configuration = kind.parse(tables).with_trust_settled()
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
        members: Members,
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
        if strategy not in (strategies := ("fedavg", "fedper", *STRATEGY_DEFAULTS)):
            raise InputError(f"strategy must be one of {', '.join(strategies)}, not {strategy!r:.80}")
        if strategy == "fedper" and not personal:
            raise InputError("fedper needs personal, the names of the layers that each client keeps")
        weights = module.state_dict()
        if lazy := next((name for name, value in weights.items() if nn.parameter.is_lazy(value)), None):
            raise InputError(f"{lazy} belongs to a lazy layer, which has no weights yet: give its sizes")
        tables = {
            "members": _listed(members),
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
    def for_arrays(
        cls,
        arrays: Mapping[str, Any],
        members: Members,
        *,
        personal: Sequence[str] = (),
        bound: float | None = None,
        **options: Any,
    ) -> Self:
        """An agreement to average named arrays, which each member's `ArrayClient` trains in its own way.

        Args:
            arrays: the values to start from, as NumPy arrays by name or as a torch state dict.
            members: maps each client's name to its public identity.
            personal: names the arrays that each client keeps. "head" also names "head.weight".
            bound: the most that a value may move in a round. By default it is 8, and there is none for up to
                10,000 values. A larger bound makes the sum coarser.
            options: `rounds`, the settings of aggregation, and `epsilon`, `delta`, `clip` and `trust`.
        """
        check_names(arrays, "arrays")
        if len(libraries := {"torch" if is_tensor(value) else "numpy" for value in arrays.values()}) > 1:
            raise InputError("arrays must be all NumPy arrays or all torch tensors")
        start = {name: as_numpy(name, value) for name, value in arrays.items()}
        kept = set()
        for given in [personal] if isinstance(personal, str) else personal:
            if not (named := {name for name in start if name == given or name.startswith(f"{given}.")}):
                raise InputError(f"personal names {given!r}, and there is no such array")
            kept |= named
        held = arrays if libraries == {"torch"} else start  # A list has no lasting place of its own.
        places = {place_of(held[name]): name for name in kept if start[name].size}
        for name in (name for name in start if name not in kept and start[name].size):
            if twin := places.get(place_of(held[name])):
                raise InputError(f"{name!r} is tied to the personal {twin!r}: make both personal, or neither")
        tables = {
            "task": "arrays",
            "members": _listed(members),
            "arrays": [(name, dtype_of(value)) for name, value in arrays.items()],
            "library": libraries.pop(),
            "bound": bound,
        }
        settings = _with_options(ArrayConfiguration.parse(tables), options, "rounds", "clip")
        if settings.privacy:  # Noise would make nonsense of a counter or a variance.
            kept |= {name for name, array in start.items() if is_statistic(name, array)}
        if not any(array.size for name, array in start.items() if name not in kept):
            raise InputError(
                "no array is left to share: all are personal, empty or, with epsilon, whole numbers"
            )
        settings = settings.with_defaults({"unit": "client"}).model_copy(
            update={"personal": tuple(sorted(kept))}
        )
        stored = {
            str(number): np.asarray(array, array.dtype.newbyteorder("<"), order="C")
            for number, array in enumerate(start.values())
        }
        return cls(settings.with_trust_settled().signed_json().decode(), safetensors.numpy.save(stored))

    @classmethod
    def for_statistics(
        cls,
        members: Members,
        *,
        means: Mapping[str, tuple[float, float] | None] | Sequence[str] = (),
        histograms: Mapping[str, Sequence[float]] | None = None,
        **options: Any,
    ) -> Self:
        """An agreement to count the assets of each member's `StatisticsClient`, and to sum up their values.

        Args:
            members: maps each client's name to its public identity.
            means: the columns to average. With epsilon, it maps each to its lowest and highest value.
            histograms: maps columns to the edges of their bins, as `numpy.histogram` takes them.
            options: the settings of aggregation, and `epsilon`, `delta`, `assets`, `unit` and `trust`.
        """
        if (
            isinstance(means, str)
            or not isinstance(histograms or {}, Mapping)
            or not (len(means) or histograms)
        ):
            raise InputError('name some columns, as in means=["error"] or histograms={"age": [0, 50, 100]}')
        tables = {
            "task": "statistics",
            "members": _listed(members),
            "means": list((means if isinstance(means, Mapping) else dict.fromkeys(means)).items()),
            "histograms": list((histograms or {}).items()),
        }
        settings = _with_options(StatisticsConfiguration.parse(tables), options, "assets")
        return cls(settings.with_trust_settled().signed_json().decode(), b"")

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


def _listed(members: Members) -> list[tuple[str, str]]:
    if not isinstance(members, Mapping):
        raise InputError("members must map each client's name to its public identity")
    return [(name, key.text if isinstance(key, PublicIdentity) else key) for name, key in members.items()]


def _with_options[Kind: MemberConfiguration](settings: Kind, options: Mapping[str, Any], *more: str) -> Kind:
    """Refuses an option that only securefed's own training follows, unless it is among `more`."""
    changed = settings.with_options(**options)
    if odd := sorted(options.keys() - {*_SUM_OPTIONS, *more}):
        raise InputError(f"{odd[0]} has no effect in this kind of agreement")
    return changed
