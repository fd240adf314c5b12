"""What a client that faces real peers does beyond a simulated one."""

import pytest
import torch

import securefed
from securefed.dp.gradients import ClippedGradients
from securefed.learning.randomness import Randomness

torch.manual_seed(0)
MODULE, DATA = torch.nn.Linear(3, 1), [(torch.randn(5, 3), torch.randn(5, 1)) for _ in range(40)]
IDENTITIES = {name: securefed.Identity.generate() for name in "abc"}


def client_of(allow, ledger=None, **options):
    members = {name: own.public for name, own in IDENTITIES.items()}
    agreement = securefed.Agreement.draft(MODULE, members, **options)
    return securefed.Client(
        agreement, IDENTITIES["a"], MODULE, torch.nn.MSELoss(), DATA, allow=allow, ledger=ledger
    )


def test_a_step_does_the_same_work_for_every_sample_and_gives_that_samples_sum(monkeypatch):
    passes, work, vectors = ClippedGradients._passes, [], {}
    monkeypatch.setattr(
        ClippedGradients,
        "_passes",
        lambda own, assets: work.append(assets.ids.tolist()) or passes(own, assets),
    )
    for allow in ((), ("timing",)):
        task, done = client_of(["no-ledger", *allow], epsilon=3, assets=120, sampling_rate=0.3)._task, set()
        for key in range(3):
            work.clear()
            Randomness.bind(task.randomness, bytes([key]) * 32)
            vectors[allow, key] = task.learner.contribute()
            done.add(repr(work))
        assert len(done) == (3 if allow else 1)
    for key in range(3):
        assert vectors[(), key] == pytest.approx(vectors[("timing",), key], abs=1e-9)
    assert vectors[(), 0] != pytest.approx(vectors[(), 1], abs=1e-3)


@pytest.mark.parametrize("options", [{"reveal": "coordinator"}, {"aggregation": "plain"}], ids=str)
def test_a_policy_can_refuse_to_show_the_sums(options):
    allow, blind = ["no-dp", "plain"], securefed.Ledger(None, securefed.Policy(cap=8, blind=True))
    client_of(allow, **options)
    client_of(allow, blind)
    with pytest.raises(securefed.InputError, match="shows the sums to the coordinator"):
        client_of(allow, blind, **options)
