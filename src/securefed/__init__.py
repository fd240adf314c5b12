"""Federated remaining-useful-life models under secure aggregation and differential privacy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Each name is imported when first used, so that importing the package loads neither torch nor pandas.
_HOMES = {
    "Agreement": "embedding.agreement",
    "ArrayClient": "embedding.array_client",
    "Client": "embedding.client",
    "Coordinator": "embedding.coordinator",
    "Identity": "crypto.identity",
    "InputError": "errors",
    "Ledger": "dp.ledger",
    "Plan": "rul.plan",
    "Policy": "dp.ledger",
    "RunError": "errors",
    "SecureFedError": "errors",
    "StatisticsClient": "embedding.statistics",
    "audit": "audit",
    "draft_plan": "rul.drafting.draft",
    "fix": "dp.fix",
    "load": "experiments.folder",
    "plot_sweeps": "experiments.sweep_folder",
    "run": "experiments.run",
    "secure_sum": "transport.secure_sum",
    "sweep": "experiments.sweep",
}

if TYPE_CHECKING:
    from securefed.audit.review import audit as audit
    from securefed.crypto.identity import Identity as Identity
    from securefed.dp.fix import fix as fix
    from securefed.dp.ledger import Ledger as Ledger
    from securefed.dp.ledger import Policy as Policy
    from securefed.embedding.agreement import Agreement as Agreement
    from securefed.embedding.array_client import ArrayClient as ArrayClient
    from securefed.embedding.client import Client as Client
    from securefed.embedding.coordinator import Coordinator as Coordinator
    from securefed.embedding.statistics import StatisticsClient as StatisticsClient
    from securefed.errors import InputError as InputError
    from securefed.errors import RunError as RunError
    from securefed.errors import SecureFedError as SecureFedError
    from securefed.experiments.folder import load as load
    from securefed.experiments.run import run as run
    from securefed.experiments.sweep import sweep as sweep
    from securefed.experiments.sweep_folder import plot_sweeps as plot_sweeps
    from securefed.rul.drafting.draft import draft_plan as draft_plan
    from securefed.rul.plan import Plan as Plan
    from securefed.transport.secure_sum import secure_sum as secure_sum
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = import_module(f"{__name__}.{_HOMES[name]}")
        return home if name == "audit" else getattr(home, name)  # That package can be called.

    def __dir__() -> list[str]:
        return __all__
