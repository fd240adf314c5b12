"""A user's module and loss, all the way through the embedding interface."""

import numpy as np
import pytest
import torch
from torch import nn

import securefed
from securefed.crypto.identity import Identity
from securefed.errors import InputError

CLIP = 0.01
IDENTITIES = {name: Identity.generate() for name in "abc"}


def items(count, rows=4):
    generator = torch.Generator().manual_seed(0)
    return [tuple(torch.randn(rows, width, generator=generator) for width in (3, 1)) for _ in range(count)]


def learner_of(module, loss, data, **options):
    members = {name: identity.public for name, identity in IDENTITIES.items()}
    agreement = securefed.Agreement.draft(module, members, epsilon=3, assets=50, clip=CLIP, **options)
    return securefed.Client(agreement, IDENTITIES["a"], module, loss, data, allow=["no-ledger"])._learner


class CentredOnFirstBatch(nn.Linear):
    centre = None

    def forward(self, rows):
        if self.centre is None:
            self.centre = rows.detach().mean((0, 1))
        return super().forward(rows - self.centre)


class ErrorFromRunningMean(nn.Module):
    mean = 0.0

    def forward(self, outputs, targets):
        self.mean = 0.9 * self.mean + 0.1 * targets.mean().item()
        return (outputs - targets + self.mean).square()


@pytest.mark.parametrize(
    ("layer", "loss"), [(CentredOnFirstBatch, nn.MSELoss), (nn.Linear, ErrorFromRunningMean)]
)
def test_state_in_a_module_or_loss_carries_no_asset_into_the_others_gradients(layer, loss):
    torch.manual_seed(0)
    module, fleet, stranger = layer(3, 1), items(20), (torch.full((4, 3), 500.0), torch.full((4, 1), 500.0))
    without, with_it = (learner_of(module, loss(), own).contribute() for own in (fleet, [stranger, *fleet]))
    assert np.linalg.norm(with_it - without) == pytest.approx(CLIP, rel=1e-4)


def test_a_loss_with_constants_is_still_taken_for_many_assets_at_once():
    learner = learner_of(nn.Linear(3, 1), nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0])), items(5))
    assert learner.contribute().any()
    assert learner._gradients.slots(torch.ones(1, 4, 3), torch.ones(1, 4, 1)) > 1


class JittersInTraining(nn.Linear):
    def forward(self, rows):
        return super().forward(rows + torch.randn_like(rows) if self.training else rows)


def test_a_module_is_checked_as_it_will_be_trained():
    with pytest.raises(InputError, match="draws from torch's generator"):
        learner_of(JittersInTraining(3, 1).eval(), nn.MSELoss(), items(5))


def test_state_outside_the_module_is_refused():
    seen = []

    def loss(outputs, targets):
        seen.append(1)
        return (outputs - targets + len(seen)).square()

    with pytest.raises(InputError, match="two different gradients"):
        learner_of(nn.Linear(3, 1), loss, items(5))


def test_a_client_that_is_the_unit_does_not_stop_because_of_its_data():
    data = [(torch.zeros(4, 3), torch.rand(4, 1)) for _ in range(3)]
    module = nn.Linear(3, 1)
    nn.init.constant_(module.bias, 0.5)
    learner = learner_of(module, nn.BCELoss(), data, unit="client")
    assert learner.contribute().any()
    learner.weights += 9  # Outputs above 1 are an error for this loss.
    assert not learner.contribute().any()
