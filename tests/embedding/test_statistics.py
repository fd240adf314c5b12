"""Counts, means and histograms on the secure sum."""

import numpy as np
import pandas as pd
import pytest

import securefed
from securefed import Agreement, InputError, StatisticsClient

IDENTITIES = {name: securefed.Identity.generate() for name in "abc"}
MEMBERS = {name: identity.public for name, identity in IDENTITIES.items()}
EDGES, ALLOW = np.array([0, 25, 50, 100]), ["no-dp", "no-ledger"]
RANDOM = np.random.default_rng(0)
TABLES = {
    name: pd.DataFrame({"age": RANDOM.uniform(0, 100, size), "error": RANDOM.normal(5, 1, size)})
    for name, size in zip("abc", (3, 400, 2000), strict=True)
}
TABLES["b"].loc[::4, "error"] = np.nan
POOLED = pd.concat(TABLES.values())
PRIVATE = {"means": {"error": (0, 10)}, "histograms": {"age": EDGES}, "epsilon": 2}


def run(agreement, tables=TABLES):
    clients = {
        name: StatisticsClient(agreement, own, tables[name], allow=ALLOW) for name, own in IDENTITIES.items()
    }
    coordinator = securefed.Coordinator(agreement)
    while requests := coordinator.requests():
        for name, request in requests.items():
            coordinator.receive(clients[name].handle(request))
    return clients["a"]


@pytest.mark.parametrize("scheme", ["mask", "ckks"])
def test_without_epsilon_they_are_those_of_the_pooled_data(scheme):
    agreement = Agreement.for_statistics(
        MEMBERS, means=["error", "age"], histograms={"age": EDGES}, aggregation=scheme
    )
    found = run(agreement).statistics()
    assert found.count == len(POOLED)
    assert found.means == pytest.approx(POOLED.mean().to_dict(), rel=1e-13)
    assert found.histograms["age"].tolist() == np.histogram(POOLED["age"], EDGES)[0].tolist()


def test_columns_may_have_pandas_missing_values_and_a_member_no_assets():
    table = pd.DataFrame(
        {"hit": pd.array([True, None, False], "boolean"), "size": pd.Series([1, None, 4], dtype=object)}
    )
    found = run(
        Agreement.for_statistics(MEMBERS, means=table.columns), {"a": table, "b": table, "c": table[:0]}
    )
    assert (found.statistics().count, found.statistics().means) == (6, {"hit": 0.5, "size": 2.5})


def test_with_epsilon_they_are_charged_and_have_the_charged_noise():
    edges = np.arange(2001.0)
    client = run(Agreement.for_statistics(MEMBERS, assets=2400, **PRIVATE | {"histograms": {"age": edges}}))
    found, (charge,) = client.statistics(), client.charges
    assert client.epsilon == pytest.approx(2, rel=0.01)
    assert found.means["error"] == pytest.approx(POOLED["error"].mean(), abs=0.1)
    assert found.histograms["age"][100:].std() == pytest.approx(
        charge.noise_multiplier * 2 * 1.5**0.5, rel=0.08
    )


@pytest.mark.parametrize("options", [{"assets": 2400}, {"unit": "client"}], ids=str)
def test_one_unit_moves_the_vector_by_at_most_the_clip(options):
    agreement = Agreement.for_statistics(MEMBERS, **PRIVATE, **options)

    def learner(table):
        return StatisticsClient(agreement, IDENTITIES["a"], table, allow=ALLOW)._task.learner

    outlier = pd.DataFrame({"age": [np.inf], "error": [-1e9]})
    if "unit" in options:
        move = learner(pd.concat([outlier] * 50)).contribute()
    else:
        move = learner(pd.concat([TABLES["a"], outlier])).contribute() - learner(TABLES["a"]).contribute()
    assert np.linalg.norm(move) == pytest.approx(learner(outlier).describe().clip)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"age": [1.0]}, "the column 'error'"),
        ({"age": [1.0], "error": [1.0, 2.0]}, "'error' has 2 and 'age' has 1"),
        ({"age": [101], "error": [1.0]}, "'age' has the value 101, outside"),
        ({"age": [1], "error": [np.inf]}, "'error' has the value inf"),
        ({"age": [1], "error": 0.5}, "one number for each asset"),
        ({"age": ["old"], "error": [0.5]}, "real numbers"),
        (pd.DataFrame({"age": pd.to_datetime(["2020-01-01"]), "error": [0.5]}), "real numbers"),
    ],
)
def test_bad_values_are_named_before_joining(values, words):
    agreement = Agreement.for_statistics(MEMBERS, means=["error"], histograms={"age": EDGES})
    with pytest.raises(InputError, match=words):
        StatisticsClient(agreement, IDENTITIES["a"], values, allow=ALLOW)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "name some columns"),
        ({"means": ["error"], "epsilon": 1, "assets": 9}, "needs a public range"),
        ({"histograms": {"age": [3, 1]}}, "rising"),
        (PRIVATE, "assets is missing"),
        ({"means": ["error"], "rounds": 3}, "no effect"),
    ],
)
def test_an_agreement_that_cannot_work_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        Agreement.for_statistics(MEMBERS, **options)
