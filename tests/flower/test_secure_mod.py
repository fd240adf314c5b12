import os
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from flower_nodes import DirectGrid, write_roster
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy
from flwr.supercore.task_identity import TaskIdentity

from securefed import Identity, InputError, RunError
from securefed.flower import SecureMod, SecureStrategy
from securefed.flower.replies import BEGIN, Form
from securefed.transport.flower.envelope import unpacked

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/flower_quickstart/regression.py"))
START = ArrayRecord([np.zeros(8)])
RECOVERY = {"aggregation": {"dropouts": 1, "accept_exposure": True}}


@pytest.fixture(autouse=True)
def inside_a_server_app(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def app_of(train=EXAMPLE["train"], *, secure=True, allow=("no-dp", "exposure")):
    app = ClientApp(mods=[SecureMod(allow=allow)] if secure else [])
    app.train()(train)
    app.evaluate()(EXAMPLE["evaluate"])
    return app


def run(folder, grid, chosen=None, rounds=1, start=START):
    chosen = chosen or strategy.FedAvg(fraction_evaluate=0.0)
    return SecureStrategy(chosen, folder / "roster.toml").start(grid, start, num_rounds=rounds)


@pytest.mark.parametrize(
    ("name", "options"), [("FedAvg", {}), ("FedProx", {"proximal_mu": 0.5}), ("FedAdam", {})]
)
def test_a_strategy_gets_the_model_and_the_metrics_that_it_would_unprotected(name, options, tmp_path):
    configs, make = write_roster(tmp_path, 3), getattr(strategy, name)
    expected = make(**options).start(DirectGrid(app_of(secure=False), configs), START, num_rounds=3)
    result = run(tmp_path, grid := DirectGrid(app_of(), configs), make(**options), rounds=3)
    assert result.arrays["0"].numpy() == pytest.approx(expected.arrays["0"].numpy(), abs=1e-12)
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        assert dict(getattr(result, kind)[3]) == pytest.approx(dict(getattr(expected, kind)[3]))
    assert grid.exchanges == 3 * 2 * 4
    assert not any(reply.content.array_records or reply.content.metric_records for reply in grid.replies)
    assert not list(Path(os.environ["XDG_STATE_HOME"]).glob(f"securefed/flower/{fingerprint(configs[0])}/*"))


def fingerprint(config):
    return Identity.load(config["securefed-key"]).public.fingerprint.replace(" ", "")


def test_a_large_model_of_mixed_dtypes_takes_eight_bytes_a_value(tmp_path):
    def arrays(number):
        weights = np.random.default_rng(number).normal(size=(300, 100)).astype(np.float32)
        return {"weights": weights, "steps": np.array(1000 * number), "half": np.float16([number, 1])}

    def train(message, context):
        number = context.node_config["partition-id"]
        metrics = MetricRecord({"num-examples": 1000 * (number + 1), "by class": [0.5, float(number)]})
        record = ArrayRecord({name: Array(array) for name, array in arrays(number).items()})
        return Message(
            RecordDict({"a": record, "m": metrics, "c": ConfigRecord({"host": "plant"})}), reply_to=message
        )

    result = run(tmp_path, grid := DirectGrid(app_of(train), write_roster(tmp_path, 3)))
    for name, found in result.arrays.items():
        mean = np.average([arrays(number)[name] for number in range(3)], axis=0, weights=[1, 2, 3])
        assert found.numpy() == pytest.approx(mean, abs=1e-3 if name == "half" else 1e-6)
    assert [array.dtype for array in result.arrays.values()] == ["float32", "float64", "float16"]
    assert result.train_metrics_clientapp[1]["by class"] == pytest.approx([0.5, 8 / 6])
    assert len(unpacked(grid.replies[-1].content)) < 8.1 * 30_000
    assert b"plant" not in pickle.dumps([reply.content for reply in grid.replies])


@pytest.mark.parametrize("lost", range(1, 7))
def test_a_round_goes_on_without_a_node_that_is_lost_at_any_exchange(lost, tmp_path):
    configs = write_roster(tmp_path, 4, **RECOVERY)
    grid = DirectGrid(
        app_of(), configs, lambda node, exchange, own: None if node == 10 and exchange >= lost else own
    )
    summed = DirectGrid(app_of(secure=False), configs if lost > 4 else configs[1:])
    expected = strategy.FedAvg(fraction_evaluate=0.0).start(summed, START, num_rounds=1)
    assert run(tmp_path, grid).arrays["0"].numpy() == pytest.approx(expected.arrays["0"].numpy(), abs=1e-12)


def test_without_dropouts_a_lost_node_is_named(tmp_path):
    grid = DirectGrid(app_of(), write_roster(tmp_path, 3), lambda node, _, own: own if node != 11 else None)
    with pytest.raises(RunError, match="without 'site-1'"):
        run(tmp_path, grid)


def test_a_server_that_asks_plainly_gets_nothing(tmp_path, caplog):
    grid = DirectGrid(app_of(), write_roster(tmp_path, 3))
    strategy.FedAvg().start(grid, START, num_rounds=1)
    assert [reply.error.reason for reply in grid.replies] == ["this site does not answer that"] * 6
    assert "wrap its strategy" in caplog.text


@pytest.mark.parametrize("record", ["arrays", "config"])
def test_nodes_that_get_different_instructions_upload_nothing(record, tmp_path):
    """A model or a step size that silences all nodes but one would make the sum that one's update."""

    def edit(node, _, message):
        if node == 10 and BEGIN in message.content:
            message.content[record] = (
                ArrayRecord([np.ones(8)]) if record == "arrays" else ConfigRecord({"lr": 0})
            )
        return message

    grid = DirectGrid(app_of(), write_roster(tmp_path, 3), edit)
    with pytest.raises(RunError, match="without 'site-0'"):
        run(tmp_path, grid)
    assert grid.exchanges == 1


@pytest.mark.parametrize(("fault", "words"), [("raises", "engine 17"), ("policy", "no-dp")])
def test_the_cause_of_a_failure_stays_at_the_node(fault, words, tmp_path, caplog):
    def train(message, context):
        raise KeyError("engine 17")

    grid = DirectGrid(app_of(train, allow=[] if fault == "policy" else ["no-dp"]), write_roster(tmp_path, 3))
    with pytest.raises(RunError, match="no node has answered"):
        run(tmp_path, grid)
    assert {reply.error.reason for reply in grid.replies} == {"this site does not answer that"}
    assert words in caplog.text


@pytest.mark.parametrize("record", ["arrays", "metrics"])
def test_a_value_out_of_range_spoils_its_sum_and_does_not_show_whose_it_is(
    record, tmp_path, caplog, monkeypatch
):
    def train(message, context):
        reply = EXAMPLE["train"](message, context)
        if context.node_config["partition-id"] == 1:  # Its metrics have another order too.
            spoilt = {
                "arrays": ArrayRecord([np.full(8, 1e30)]),
                "metrics": MetricRecord({"num-examples": 9, "loss": np.nan}),
            }
            reply.content[record] = spoilt[record]
        return reply

    grid, mean, totals = DirectGrid(app_of(train), write_roster(tmp_path, 3)), Form.mean, []
    monkeypatch.setattr(Form, "mean", lambda form, total: totals.append(total) or mean(form, total))
    if record == "arrays":
        with pytest.raises(RunError, match="some node's '0'"):
            run(tmp_path, grid)
    else:
        assert np.isnan(run(tmp_path, grid).train_metrics_clientapp[1]["loss"])
    assert abs(totals[0][0 if record == "arrays" else 8]) > 1e9  # and not the sum of the other nodes
    assert all(reply.has_content() for reply in grid.replies)
    assert "times its weight" in caplog.text


def test_an_abandoned_sum_is_deleted_a_day_later(tmp_path):
    configs = write_roster(tmp_path, 3)
    sums = Path(os.environ["XDG_STATE_HOME"], "securefed/flower", fingerprint(configs[0]))
    for name in ("old", "running"):
        (sums / name).mkdir(parents=True)
    os.utime(sums / "old", (0, 0))
    run(tmp_path, DirectGrid(app_of(), configs))
    assert [path.name for path in sums.iterdir()] == ["running"]


def test_a_node_without_the_mod_stops_the_run(tmp_path):
    with pytest.raises(RunError, match="add SecureMod"):
        run(tmp_path, DirectGrid(app_of(secure=False), write_roster(tmp_path, 3)))


@pytest.mark.parametrize(
    ("chosen", "tables", "words"),
    [
        (strategy.FedMedian(), {}, "looks at each node's reply"),
        (strategy.FedAvg(fraction_evaluate=0.5), {}, "set fraction_evaluate"),
        (strategy.FedAvg(train_metrics_aggr_fn=max), {}, "train_metrics_aggr_fn"),
        (strategy.FedAvg(weighted_by_key="rows"), {}, 'weighted_by = "rows"'),
        (strategy.FedAvg(), {"aggregation": {"scheme": "plain"}}, "only mask"),
        (strategy.FedAvg(), {"aggregation": {"dropouts": 1}}, "too few"),
        (strategy.FedAvg(), {"privacy": {"epsilon": 3}}, r"no \[privacy\]"),
    ],
)
def test_what_a_secure_sum_cannot_give_is_refused_first(chosen, tables, words, tmp_path):
    write_roster(tmp_path, 3, **tables)
    with pytest.raises(InputError, match=words):
        SecureStrategy(chosen, tmp_path / "roster.toml")
