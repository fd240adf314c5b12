"""Passes without compilers, which choose their kernels by the shapes that they met before."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


class _Stance:
    """Keeps `torch.compile` off while any thread is inside, since torch has one switch for the process."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


_STANCE = _Stance()


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run what `torch.compile` wraps as it is written, and TorchScript unoptimised."""
    with torch.jit.optimized_execution(False), ExitStack() as stack:  # type: ignore[attr-defined]
        # The compiler takes seconds to import, and until then nothing is compiled.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(_STANCE)
        yield
