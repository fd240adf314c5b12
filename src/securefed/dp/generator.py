"""Torch's randomness from a generator of our own, since the global one belongs to the host."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OwnGenerator(TorchDispatchMode):
    """While active, this thread's random operations draw what they would after `torch.manual_seed(seed)`.

    `draws` counts those operations. An accelerator's fused kernels take no generator, and keep the device's.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}
        self.draws = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation spends seconds importing torch's compiler.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.native_dropout.default and args[2]:
            # TorchScript's dropout takes no generator.
            values, share = args[0], 1 - args[1]
            with self:
                kept = torch.empty_like(values, dtype=torch.bool).bernoulli_(share)
            return values * kept / (share or 1), kept
        if torch.Tag.nondeterministic_seeded not in func.tags or not _takes_generator(func.overloadpacket):
            return func(*args, **kwargs)
        if any(isinstance(given, torch.Generator) for given in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        self.draws += 1
        devices = (given.device for given in args if isinstance(given, torch.Tensor))
        device = torch.device(kwargs.get("device") or next(devices, "cpu"))
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return func.overloadpacket(*args, **kwargs | {"generator": self._generators[device]})


@functools.cache
def _takes_generator(operation: Any) -> bool:
    schemas = (getattr(operation, overload)._schema for overload in operation.overloads())
    return any(argument.name == "generator" for schema in schemas for argument in schema.arguments)
