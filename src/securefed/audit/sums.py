"""The kinds of sum that a transcript declares, and what each tells whoever reads its total."""

from collections import Counter
from collections.abc import Iterable

from securefed.protocol.release import Declaration

# By label
CONTENTS = {
    "count": "How many assets are trained on. A trial training counts again, without the held-out ones.",
    "update": "How the clients' own steps moved the model's weights, on average.",
    "gradient": "In which direction the assets pull each of the model's weights.",
    "validation": "The number of validation assets, and their loss.",
    "regimes": "Which operating regimes occur in the fleets.",
    "means": "The number of readings of each sensor in each regime, and their mean.",
    "squares": "How widely each sensor's readings vary in each regime.",
    "typical": "How the assets' median readings of each sensor are distributed, in each regime.",
    "coarse": "Roughly where the assets' median readings of each sensor lie, in each regime.",
    "spread": "How far the assets' readings of each sensor lie from its typical value, or from their own.",
    "trends": "How steadily each sensor rises or falls with age.",
    "bins": "How the values of each feature are distributed.",
    "histogram": "For each node of a tree and each bin of a feature, the number of rows and their error.",
    "calibration": (
        "For a few ranges of the predicted life, how much of the assets' time ends in a failure, and whether "
        "failures come earlier, later or more scattered than the model predicts."
    ),
    "weight": "The total of the weights that the clients' trainers gave in the first round.",
    "statistics": "The number of assets, and the sums behind the means and histograms that were agreed on.",
    "sum": "The arrays that the clients gave.",
}
UNKNOWN = "This version of securefed sends no such sum."


def kinds_of_sum(declared: Iterable[Declaration]) -> list[dict[str, str | int]]:
    """For each label among the `declared` sums: their number, how many are charged, and what they hold."""
    counts, charged = Counter[str](), Counter[str]()
    for own in declared:
        counts[own.label] += 1
        charged[own.label] += own.charge is not None
    return [
        {"label": label, "count": count, "charged": charged[label], "reveals": CONTENTS.get(label, UNKNOWN)}
        for label, count in counts.items()
    ]
