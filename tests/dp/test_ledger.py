import contextlib
import re
import sqlite3
import subprocess
import sys
from dataclasses import replace

import dp_accounting
import pytest
from hypothesis import given
from hypothesis import strategies as st

from securefed.dp.accounting import calibrate, whole_budget
from securefed.dp.events import Gaussian
from securefed.dp.ledger import Ledger, LedgerEntry, Policy, Terms
from securefed.errors import InputError, RunError

DELTA = 1e-5
SMALL = Gaussian(50.0)


def terms(epsilon, steps=10, rate=1.0):
    multiplier = calibrate(epsilon, DELTA, steps=steps, sampling_rate=rate)
    return Terms((Gaussian(multiplier, rate, steps),), DELTA)


def spend(ledger, run, plan, rounds=None, reservation=None):
    [event] = plan.events
    for round in range(rounds or event.steps):
        ledger.charge(run, round, replace(event, steps=1), reservation=reservation)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "site" / "ledger.sqlite"


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (Terms((SMALL,), DELTA, guaranteed=False), "seeded or turned off"),
        (Terms((Gaussian(0.0),), DELTA), "seeded or turned off"),
        (Terms((SMALL,), 1e-3), "delta of 0.001"),
        (Terms((SMALL,), DELTA, unit="client"), "each asset"),
        (Terms((Gaussian(1.0),), DELTA), "above its cap of 3"),
        (Terms((Gaussian(float("nan")),), DELTA), "cannot account"),
        (Terms((Gaussian(1.0, steps=-5), SMALL), DELTA), "cannot account"),
    ],
)
def test_a_weaker_plan_is_refused(plan, cause):
    with pytest.raises(InputError, match=cause):
        Ledger(None, Policy(3)).admit(plan)


def test_a_stronger_plan_is_admitted_and_costs_nothing_until_charged():
    ledger = Ledger(None, Policy(3))
    ledger.admit(Terms((SMALL,), 1e-7))
    assert ledger.epsilon() == 0


@pytest.mark.parametrize("rate", [1.0, 0.6])
def test_a_first_run_may_spend_the_whole_cap_and_no_step_more(rate):
    ledger, plan = Ledger(None, Policy(3)), terms(3, rate=rate)
    ledger.admit(plan)
    spend(ledger, b"first", plan)
    assert 2.99 < ledger.epsilon() <= 3
    with pytest.raises(RunError, match="cap"):
        ledger.charge(b"first", 10, replace(plan.events[0], steps=1))
    assert len(ledger.entries()) == 10


def test_a_sole_plan_cannot_be_left_half_way_for_the_filter():
    """Choosing between the two accountants after seeing results would be covered by neither."""
    ledger, plan = Ledger(None, Policy(3)), terms(3, rate=0.6)
    ledger.admit(plan)
    spend(ledger, b"first", plan, rounds=2)
    with pytest.raises(InputError, match="went to its first plan"):
        ledger.admit(terms(0.5))
    with pytest.raises(RunError, match="went to its first plan"):
        ledger.charge(b"second", 0, SMALL)


def test_full_batch_releases_may_split_a_sole_plans_budget_in_any_way():
    ledger, whole = Ledger(None, Policy(3)), whole_budget(3, DELTA)
    ledger.admit(Terms((whole,), DELTA))
    spend(ledger, b"first", terms(3, steps=10), rounds=5)
    ledger.admit(terms(1))
    spend(ledger, b"second", terms(3, steps=4), rounds=2)
    assert 2.999 < ledger.epsilon() <= 3
    with pytest.raises(RunError, match="cap"):
        ledger.charge(b"third", 0, SMALL)


@given(epsilon=st.floats(0.01, 1000), digits=st.floats(1, 12), steps=st.integers(1, 10**6))
def test_a_calibrated_run_always_fits_the_whole_budget(epsilon, digits, steps):
    delta = 10**-digits
    ledger = Ledger(None, Policy(epsilon, delta))
    ledger.admit(Terms((whole_budget(epsilon, delta),), delta))
    ledger.charge(b"run", 0, Gaussian(calibrate(epsilon, delta, steps=steps), 1.0, steps))
    assert ledger.epsilon() <= epsilon


def test_a_refused_first_run_is_told_the_cap_that_admits_it(path):
    with pytest.raises(InputError) as refusal:
        Ledger(path, Policy(2)).admit(terms(3))
    needed = float(re.search(r"to epsilon ([\d.]+),", str(refusal.value))[1])
    assert needed == 3
    Ledger(path, Policy(needed)).admit(terms(3))


def test_runs_compose_at_the_ledgers_order_as_in_dp_accounting(path):
    plans = {b"a": terms(2), b"b": terms(1, steps=7), b"c": Terms((Gaussian(2.0, 0.1, 20),), DELTA)}
    for run, plan in plans.items():
        with contextlib.closing(Ledger(path, Policy(3))) as ledger:
            ledger.admit(plan)
            spend(ledger, run, plan)

    ledger = Ledger(path, Policy(3))
    reference = dp_accounting.rdp.RdpAccountant([ledger.order])
    for plan in plans.values():
        [event] = plan.events
        noise = dp_accounting.GaussianDpEvent(event.noise_multiplier)
        reference.compose(dp_accounting.PoissonSampledDpEvent(event.sampling_rate, noise), event.steps)
    assert ledger.epsilon() == pytest.approx(reference.get_epsilon(DELTA), rel=1e-4)
    with pytest.raises(InputError, match="above its cap of 3"):
        ledger.admit(terms(2))


def test_accounting_does_not_restart_when_the_client_is_rebuilt_each_round(path):
    with pytest.raises(RunError, match="above its cap"):
        for round in range(100):
            with contextlib.closing(Ledger(path, Policy(1))) as ledger:
                ledger.charge(b"run", round, Gaussian(10.0))
    assert 0.9 < Ledger(path, Policy(1)).epsilon() <= 1


def test_a_retry_is_charged_once_and_a_resumed_run_pays_only_the_rest(path):
    ledger, plan = Ledger(path, Policy(3)), terms(2.6)
    ledger.admit(plan)
    spend(ledger, b"run", plan, rounds=6)
    with pytest.raises(InputError, match="cap"):
        ledger.admit(plan)
    ledger.reserve("resumed", plan, b"run")
    spend(ledger, b"run", plan, reservation="resumed")
    assert [entry.round for entry in ledger.entries()] == list(range(10))
    with pytest.raises(RunError, match="already charged"):
        ledger.charge(b"run", 3, SMALL)


def test_charges_without_a_reservation_share_one_cap(path):
    first, second, plan = Ledger(path, Policy(3)), Ledger(path, Policy(3)), terms(2.5)
    first.admit(plan)
    second.admit(plan)
    spend(first, b"first", plan)
    with pytest.raises(RunError, match="cap"):
        spend(second, b"second", plan)
    assert first.epsilon() == second.epsilon() <= 3


@pytest.mark.parametrize("change", [{"cap": 9}, {"delta": 1e-3}, {"unit": "client"}])
def test_the_policy_is_fixed_by_the_first_charge(path, change):
    Ledger(path, Policy(3)).charge(b"run", 0, SMALL)
    with pytest.raises(InputError, match="can no longer change"):
        Ledger(path, replace(Policy(3), **change))
    assert Ledger(path, Policy(3, colluders=2)).entries() == (LedgerEntry(b"run", 0, SMALL),)


def test_another_file_is_refused_and_left_alone(tmp_path):
    text, database = tmp_path / "notes.txt", tmp_path / "other.sqlite"
    text.write_text("not a ledger, but worth keeping")
    with contextlib.closing(sqlite3.connect(database)) as other:
        other.execute("CREATE TABLE other (value)")
    for path in (text, database):
        before = path.read_bytes()
        with pytest.raises(InputError, match="ledger"):
            Ledger(path, Policy(3))
        assert path.read_bytes() == before


CHARGE_FOR_EVER = """
import itertools, pathlib, sys
from securefed.dp.events import Gaussian
from securefed.dp.ledger import Ledger, Policy
import securefed.dp.noise

ledger = Ledger(pathlib.Path(sys.argv[1]), Policy(3))
for round in itertools.count(len(ledger.entries())):
    ledger.charge(b"run", round, Gaussian(1000.0))
    assert not {"torch", "opacus", "scipy"} & sys.modules.keys()
    print(round, flush=True)
"""


def test_every_charge_that_returned_survives_a_kill(path):
    for rounds_before_kill in (1, 7, 20):
        with subprocess.Popen([sys.executable, "-c", CHARGE_FOR_EVER, path], stdout=subprocess.PIPE) as site:
            sent = [int(site.stdout.readline()) for _ in range(rounds_before_kill)]
            site.kill()
            sent += map(int, site.stdout.read().split())
        with contextlib.closing(Ledger(path, Policy(3))) as ledger:
            rounds = [entry.round for entry in ledger.entries()]
        assert rounds in (list(range(sent[-1] + 1)), list(range(sent[-1] + 2)))


def test_a_ledger_that_was_open_when_the_cap_was_lowered_spends_nothing(path):
    before, after = Ledger(path, Policy(50)), Ledger(path, Policy(3))
    with pytest.raises(InputError, match="policy changed"):
        before.admit(terms(50))
    with pytest.raises(RunError, match="policy changed"):
        before.charge(b"run", 0, Gaussian(0.5))
    assert after.entries() == ()
