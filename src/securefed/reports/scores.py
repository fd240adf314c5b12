"""A run's scores as text, the same in its report and on the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from securefed.reports.html import METRIC_NAMES, number
from securefed.rul.evidence import SCORED_ON, SiteEvidence
from securefed.rul.metrics import BUILT_IN

MODELS = {"shared": "this run", "age": "age alone", "alone": "trained alone"}
VERDICTS = {
    "paid": "joining paid",
    "no-difference": "no clear change",
    "alone-better": "alone better",
    "too-few": "too few to tell",
    "not-compared": "",
}


class TextTable(NamedTuple):
    """A table whose `header` and `rows` are text. The first cell of a row names it."""

    header: list[str]
    rows: list[list[str]]

    def transposed(self) -> TextTable:
        """The same table with its rows as columns."""
        header, *rows = map(list, zip(self.header, *self.rows, strict=True))
        return TextTable(header, rows)


def scored_on(evidence: Mapping[str, SiteEvidence]) -> str:
    """A sentence on which assets the clients in `evidence` were scored on."""
    counts = Counter(own["scored_on"] for own in evidence.values())
    held_out = "training assets that the scored models did not train on"
    if not counts["held-out"]:
        return "Scored on the test assets."
    if not counts["test"]:
        return f"There are no test assets, so the scores are on held-out {held_out}."
    return (
        f"Clients with test assets ({counts['test']:,}) are scored on them, "
        f"and those without ({counts['held-out']:,}) on held-out {held_out}."
    )


def evidence_table(evidence: Mapping[str, SiteEvidence]) -> TextTable:
    """For each client, the CRPS of each model that was scored, and its verdict."""
    models = [name for name in MODELS if any(name in own["crps"] for own in evidence.values())]
    is_mixed = len({own["scored_on"] for own in evidence.values()}) > 1
    rows = [
        [
            client,
            f"{own['assets']:,} {own['scored_on']}" if is_mixed else f"{own['assets']:,}",
            *(number(own["crps"][name]) if name in own["crps"] else "" for name in models),
            "WORSE THAN AGE" if own["worse_than_age"] else VERDICTS[own["verdict"]],
        ]
        for client, own in evidence.items()
    ]
    return TextTable(["", "assets", *(MODELS[name] for name in models), "verdict"], rows)


def metric_tables(summary: Mapping[str, Any], keys: Sequence[str] = ()) -> dict[str, TextTable]:
    """A run's metrics by group of clients, for each kind of scored asset. `keys` picks some of them."""
    tables = {}
    for kind, scores in zip(SCORED_ON.values(), (summary["metrics"], summary["validation"]), strict=True):
        if scores:
            named = [*scores["groups"].items(), ("mean", scores["mean"])]
            found = dict.fromkeys(key for _, own in named for key in own)
            shown = [key for key in keys or dict.fromkeys([*BUILT_IN, *found]) if key in found]
            rows = [[name, *(number(own[key]) if key in own else "" for key in shown)] for name, own in named]
            tables[kind] = TextTable(["", *(METRIC_NAMES.get(key, key) for key in shown)], rows)
    return tables
