"""One company's side of a run in which its own function trains named arrays."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from securefed.crypto.identity import Identity
from securefed.dp.ledger import Ledger
from securefed.embedding.agreement import Agreement
from securefed.embedding.configurations import ArrayConfiguration
from securefed.embedding.member import Member, settings_of
from securefed.embedding.named_arrays import as_given, as_numpy, check_names, is_tensor
from securefed.errors import InputError
from securefed.learning.arrays import WIDE, ArrayLearner, ClientPrivateArrays, WeightedArrays
from securefed.learning.budget import Budget
from securefed.learning.task import Task
from securefed.learning.trainer import Tensors

UserFit = Callable[[dict[str, Any], int], tuple[Any, Any]]


@dataclass(frozen=True, eq=False)
class ArrayTask(Task[ArrayConfiguration, UserFit, dict[str, Any]]):
    """Trains the safetensors in `start`. Its one asset is the user's function, which holds all the data."""

    start: bytes

    def _build_learner(self, budget: Budget | None) -> ArrayLearner:
        agreed, stored = self.configuration, safetensors.numpy.load(self.start)
        start = {name: stored[str(number)] for number, (name, _) in enumerate(agreed.arrays)}
        if budget:
            return ClientPrivateArrays(start, self._fit, agreed.personal, agreed.training.rounds, budget)
        return WeightedArrays(start, self._fit, agreed.personal, agreed.training.rounds, agreed.bound)

    def digest(self) -> bytes:
        return b""

    def result(self) -> dict[str, Any]:
        return self._as_given(self.learner.export())

    def _as_given(self, arrays: Tensors) -> dict[str, Any]:
        return as_given(arrays, dict(self.configuration.arrays), self.configuration.library)

    def _fit(self, arrays: Tensors, round: int) -> tuple[Tensors, float]:
        match self.assets[0](self._as_given(arrays), round):
            case (trained, weight):
                check_names(trained, "the first thing that fit returns")
            case _:
                raise InputError("fit must return two things: the new arrays, and this client's weight")
        if self.configuration.privacy:
            weight = 1  # All clients weigh the same.
        weight = weight.item() if is_tensor(weight) and weight.numel() == 1 else weight
        if not isinstance(weight, Real) or not 0 <= float(weight) <= WIDE.bound:
            raise InputError(f"fit must give a weight from 0 to {WIDE.bound:.0e}, not {weight!r:.40}")
        if odd := sorted(trained.keys() ^ arrays.keys()):
            where = "lacks" if odd[0] in arrays else "has"
            raise InputError(f"what fit returned {where} the array {odd[0]!r}, unlike the agreement")
        found = {name: as_numpy(name, value) for name, value in trained.items()}
        for name, array in arrays.items():
            if found[name].shape != array.shape:
                raise InputError(f"fit gave {name!r} the shape {found[name].shape}, not {array.shape}")
            if found[name].dtype != array.dtype and not _fits(found[name], array.dtype):
                raise InputError(f"fit gave {name!r} values that the agreement's {array.dtype} cannot hold")
        return found, float(weight)


def _fits(values: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    return bool((np.isinf(cast) == np.isinf(values) if dtype.kind == "f" else cast == values).all())


class ArrayClient(Member):
    """Puts any trainer under the secure sum. Pass each request to `handle`, and send back what it returns.

    Args:
        agreement: what all members have agreed on, from `Agreement.for_arrays`.
        identity: this member's private key.
        fit: takes a copy of the arrays and the round, counted from 0. It returns the trained arrays and this
            client's weight in the average, such as its number of examples.
        folder: where the state is kept, so that a client built again after a crash goes on where it stopped.
        witness: a file that stops an old copy of the folder from contradicting what was sent.
        ledger: the site's record of spent privacy. It refuses a run that does not fit, and is charged.
        allow: the risks that this site accepts, by name, such as "no-dp".
    """

    def __init__(
        self,
        agreement: Agreement,
        identity: Identity,
        fit: UserFit,
        *,
        folder: Path | str | None = None,
        witness: Path | str | None = None,
        ledger: Ledger | None = None,
        allow: Collection[str] = (),
    ) -> None:
        settings = settings_of(agreement, identity, ArrayConfiguration)
        if not callable(fit):
            raise InputError(f"fit must be a function of the arrays and the round, not {fit!r:.80}")
        self._task = ArrayTask(settings, identity.public.text, [fit], agreement.start)
        super().__init__(
            agreement, identity, self._task, folder=folder, witness=witness, ledger=ledger, allow=allow
        )

    def arrays(self) -> dict[str, Any]:
        """A copy of the trained arrays, with this client's personal ones, once the run has ended."""
        with self._lock:
            self._check_is_over()
            return self._task.result()
