"""The ServerApp and ClientApp builders."""

import json
from pathlib import Path
from types import SimpleNamespace

from deployments import Deployment
from small_fleets import same_tensors
from stock_flower import stock_flower

import securefed
from securefed.crypto.identity import Identity
from securefed.deployment.apps import client_app
from securefed.deployment.join import join
from securefed.protocol.transcript import Transcript
from securefed.transport.flower import adapter, envelope

EXAMPLE = Path(__file__).parents[2] / "examples" / "flower_app"


def test_the_example_runs_under_flwr_run_on_three_stock_supernodes(tmp_path):
    deployment = Deployment(tmp_path)
    del deployment.tables["coordinator"]
    # Every message starts a process, so the sums for reference values and intervals are left out.
    deployment.write_plan(rounds=1, features="wear", intervals=False)
    nodes = [f'site="{tmp_path / name}" plan="{deployment.plan}"' for name in deployment.names]
    with stock_flower(tmp_path, nodes) as run:
        log = run(EXAMPLE, f'plan="{deployment.plan}" out="{tmp_path / "run"}"')
    assert Transcript(tmp_path / "run" / "coordinator").verify().closed, log
    expected = securefed.run(deployment.plan)
    for name in deployment.names:
        assert same_tensors(deployment.model(name), expected.predictors[name].learnt)
        # No reply has waited for the evidence, and `join` adds it without a coordinator.
        stored = deployment.folder(name) / "result.json"
        assert json.loads(stored.read_text())["evidence"] == {}
        join(deployment.plan, tmp_path / name)
        assert json.loads(stored.read_text())["evidence"] == {name: expected.evidence[name]}


def test_the_client_app_keeps_the_text_of_a_failure_at_the_site(tmp_path, caplog):
    deployment = Deployment(tmp_path)
    (tmp_path / "plant-0-train.csv").unlink()
    context = SimpleNamespace(node_config={"site": str(tmp_path / "plant-0"), "plan": str(deployment.plan)})
    reply = client_app()(adapter.question(b"a request", 1, 2), context)
    assert reply.error.reason == "this site does not answer that"
    assert "plant-0-train.csv" in caplog.text


def test_a_members_word_holds_for_one_node_of_one_run():
    member = Identity.generate()
    word, roster = envelope.vouch(member, 1, 2**64 - 1), {"plant": member.public}
    assert envelope.voucher(word, roster, 1, 2**64 - 1) == "plant"
    assert envelope.voucher(word, roster, 1, 3) is envelope.voucher(word, roster, 2, 2**64 - 1) is None
    assert envelope.voucher(b"", roster, 1, 3) is None
