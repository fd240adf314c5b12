import pytest
import torch
from embedded import MEMBERS, client

import securefed
from securefed.dp.ledger import Ledger, Policy
from securefed.embedding.agreement import ModuleConfiguration
from securefed.errors import InputError
from securefed.learning.policy import check_policy


def setup(**options):
    return ModuleConfiguration(members=[(name, "") for name in "abcdefgh"]).with_options(**options)


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger", Policy(8))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, ["no-dp"]),
        ({"epsilon": 3}, ["no-ledger"]),
        ({"epsilon": 3, "dropouts": 1, "colluders": 0}, ["no-ledger", "no-colluders"]),
        ({"epsilon": 3, "aggregation": "plain", "colluders": 0}, ["no-ledger", "plain"]),
        ({"cohorts": 2}, ["no-dp", "exposure"]),
        ({"dropouts": 1, "colluders": 0}, ["no-dp", "exposure", "no-colluders"]),
    ],
)
def test_every_risk_is_named_at_once_and_needs_its_own_word(options, words):
    for allow in ([], *([other for other in words if other != word] for word in words)):
        with pytest.raises(InputError) as refusal:
            check_policy(setup(**options), allow, None)
        remedy = str(refusal.value).partition("pass allow=[")[2].partition("]")[0]
        assert sorted(remedy.split(", ")) == sorted(f'"{word}"' for word in words)
    assert check_policy(setup(**options), set(words), None).private == ("epsilon" in options)


def test_only_a_ledger_on_disk_counts(ledger):
    assert check_policy(setup(epsilon=3), (), ledger).private
    with pytest.raises(InputError, match="no-ledger"):
        check_policy(setup(epsilon=3), (), Ledger(None, Policy(8)))


def test_the_ledgers_policy_can_lower_or_raise_the_colluders(tmp_path, ledger):
    alone = setup(epsilon=3, colluders=0)
    assert check_policy(alone, ["no-colluders"], ledger).private
    assert check_policy(alone, (), Ledger(tmp_path / "lax", Policy(8, colluders=0))).private
    strict = Ledger(tmp_path / "strict", Policy(8, colluders=2))
    for colluders in (0, 1):
        with pytest.raises(InputError, match="requires 2"):
            check_policy(setup(epsilon=3, colluders=colluders), ["no-colluders"], strict)


@pytest.mark.parametrize(
    ("allow", "cause"),
    [("no-dp", "a list of words"), (None, "a list of words"), (["no-dp", "no_dp"], "not 'no_dp'")],
)
def test_a_bad_allow_is_refused(allow, cause):
    with pytest.raises(InputError, match=cause):
        check_policy(setup(), allow, None)


def test_an_embedded_client_refuses_a_run_before_it_reads_the_data():
    class Unread:
        def __len__(self):
            raise AssertionError

        __getitem__ = __len__

    module = torch.nn.Linear(4, 1)
    with pytest.raises(InputError, match="no-dp"):
        client(securefed.Agreement.draft(module, MEMBERS), module, data=Unread(), allow=[])
