import math

import pandas as pd
import pytest
from small_fleets import make_federation

import securefed
from securefed.dp.accounting import calibrate, epsilon
from securefed.dp.events import Gaussian
from securefed.experiments import sweep as sweeping
from securefed.experiments.grid import settings_of
from securefed.reports.comparison import Comparison
from securefed.reports.html import number

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_sweep_writes_its_table_figures_and_the_cost_of_releasing_it(tmp_path):
    table = securefed.sweep(
        make_federation(), epsilon=[1, 8, math.inf], seeds=2, rounds=3, jobs=1, out=tmp_path
    )
    saved = pd.read_csv(tmp_path / "sweep.csv")
    assert list(zip(saved["epsilon"], saved["seed"], strict=True)) == [
        (e, s) for e in (1, 8, math.inf) for s in (0, 1)
    ]
    assert saved["rmse"].tolist() == pytest.approx(table["rmse"].tolist())
    assert set(pd.read_csv(tmp_path / "baselines.csv")["baseline"]) == {
        "training alone",
        "no privacy",
        "zero noise",
    }
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "sweep.pdf").read_bytes().startswith(b"%PDF")
    total = epsilon([Gaussian(calibrate(budget, 1e-5, steps=3), steps=6) for budget in (1, 8)], 1e-5)
    assert total > 8
    assert number(total) in (tmp_path / "report.html").read_text()


def test_an_interrupted_sweep_goes_on_and_another_sweep_is_refused(tmp_path, monkeypatch):
    carry_out, calls = sweeping.carry_out, []

    def interrupted_once(experiment):
        calls.append(experiment.plan.training.seed)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return carry_out(experiment)

    monkeypatch.setattr(sweeping, "carry_out", interrupted_once)
    options = {"epsilon": 3, "seeds": 4, "rounds": 2, "jobs": 1, "baselines": False, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        securefed.sweep(make_federation(), **options)
    assert len(securefed.sweep(make_federation(), **options)) == 4
    assert calls == [0, 1, 2, 2, 3]
    with pytest.raises(securefed.InputError, match="other settings or data"):
        securefed.sweep(make_federation(seed=1), **options)


def test_parallel_runs_rank_competing_settings_on_held_out_assets():
    table = securefed.sweep(
        make_federation(),
        epsilon=math.inf,
        learning_rate=[1e-6, 0.02],
        clip=[1, 2],
        seeds=1,
        rounds=20,
        jobs=2,
        baselines=False,
    )
    assert table["learning_rate"].tolist() == [1e-6, 0.02]
    assert table["rank"].tolist() == [2, 1]


def test_a_bad_setting_is_refused_before_any_run(tmp_path):
    with pytest.raises(securefed.InputError, match="fedsgd"):
        securefed.sweep(make_federation(), epsilon=3, strategy=["fedavg", "fedsgd"], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_sample_of_a_huge_grid_is_the_same_at_each_epsilon():
    lists = {"epsilon": [1, 3], "clip": list(range(1, 1001)), "rounds": list(range(1, 1001))}
    settings = settings_of(lists, 5, 1)
    assert [(own["clip"], own["rounds"]) for own in settings[:5]] == [
        (own["clip"], own["rounds"]) for own in settings[5:]
    ]
    with pytest.raises(securefed.InputError, match="at most 10,000 runs"):
        settings_of(lists, None, 1)


def test_break_even_follows_the_setting_that_validation_prefers_not_the_test_score():
    def row(epsilon, clip, validation, big, small, baseline=None):
        return {
            "epsilon": epsilon,
            "strategy": "local" if baseline else "fedavg",
            "clip": clip,
            "rmse": (big + small) / 2,
            "validation_rmse": validation,
            "baseline": baseline,
            "by_client": {"big": {"rmse": big}, "small": {"rmse": small}},
        }

    rows = [
        row(1, 1, 30, 35, 31),
        row(1, 2, 40, 1, 1),
        row(3, 1, 20, 22, 24),
        row(8, 1, 19, 19, 20),
        row(math.inf, None, 20, 15, 30, "training alone"),
    ]
    comparison = Comparison(pd.DataFrame(rows), fleet_options=[], curve_options=[], tuned_options=["clip"])
    assert comparison.break_even(comparison.runs, comparison.baselines)[1:] == [
        ["all clients", number(22.5), "8, perhaps by chance"],
        ["big", number(15.0), "none"],
        ["small", number(30.0), "3, perhaps by chance"],
    ]
    repeated = Comparison(pd.DataFrame(rows * 2), fleet_options=[], curve_options=[], tuned_options=["clip"])
    assert [row[2] for row in repeated.break_even(repeated.runs, repeated.baselines)[1:]] == [
        "8",
        "none",
        "3",
    ]


def test_a_sweep_takes_a_larger_epsilon_later_and_its_line_without_noise_keeps_the_options(tmp_path):
    for epsilons in ([1], [1, 8]):
        securefed.sweep(
            make_federation(), epsilon=epsilons, seeds=1, rounds=2, clip=0.5, jobs=1, out=tmp_path
        )
    lines = pd.read_csv(tmp_path / "baselines.csv").set_index("baseline")
    assert list(lines.loc["zero noise", ["epsilon", "rounds", "clip"]]) == [8, 2, 0.5]


def test_another_sweep_without_noise_is_not_overwritten(tmp_path):
    options = {"epsilon": 3, "seeds": 1, "rounds": 2, "jobs": 1, "baselines": False, "out": tmp_path}
    securefed.sweep(make_federation(), zero_noise=True, **options)
    with pytest.raises(securefed.InputError, match="other settings or data"):
        securefed.sweep(make_federation(seed=1), **options)


def test_a_damaged_run_of_a_sweep_is_named(tmp_path):
    options = {"epsilon": math.inf, "seeds": 1, "rounds": 1, "jobs": 1, "baselines": False, "out": tmp_path}
    securefed.sweep(make_federation(), **options)
    (path,) = tmp_path.glob("runs/*.json")
    path.write_bytes(b"z" + path.read_bytes()[1:])
    with pytest.raises(securefed.InputError, match=f"{path.name} is damaged"):
        securefed.sweep(make_federation(), **options)


@pytest.mark.filterwarnings("ignore:.*too few for epsilon")
def test_a_client_that_a_private_holdout_leaves_out_is_reported_as_not_scored(tmp_path):
    federation = make_federation(sizes=(2, 2, 2, 2, 12), tests=0)
    securefed.sweep(federation, epsilon=[3], seeds=1, jobs=1, rounds=2, out=tmp_path / "sweep")
    assert "not scored" in (tmp_path / "sweep/report.html").read_text()
