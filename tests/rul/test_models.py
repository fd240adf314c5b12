from dataclasses import replace

import numpy as np
import pytest
import torch
from small_fleets import HORIZON, make_federation

import securefed
from securefed.rul.models.convgru import squared_plus_largest_error
from securefed.rul.models.network import squared_error
from securefed.rul.targets import to_rul, to_target

NAN = float("nan")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model", ["trend", "lstm", "convgru"])
@pytest.mark.parametrize("epsilon", [None, 8])
def test_a_prediction_does_not_change_when_later_rows_do(model, epsilon):
    federation = make_federation()
    predictor = securefed.run(federation, model=model, epsilon=epsilon, rounds=2).predictors["plant-0"]
    asset = federation.fleets["plant-0"].test[0]
    whole = predictor.table([asset])["output"].to_numpy()
    for rows in (1, 2, 9, 30):
        sensors = asset.sensors.copy()
        sensors[rows:] += 25
        altered = predictor.table([replace(asset, sensors=sensors)])["output"].to_numpy()
        np.testing.assert_array_equal(altered[:rows], whole[:rows])
        np.testing.assert_allclose(predictor.table([asset.until(rows)])["output"], whole[:rows], atol=1e-5)
    assert not np.array_equal(altered[rows:], whole[rows:])


def test_losses_ignore_padding_and_estimates_above_a_lower_bound():
    outputs = torch.tensor([[0.5, 0.9, 0.2, 0.7]], requires_grad=True)
    targets = torch.tensor([[[0.2, 0.2], [0.6, 1.0], [0.6, 1.0], [NAN, NAN]]])
    loss = squared_error(outputs, targets)
    assert loss.item() == pytest.approx((0.3**2 + 0.4**2) / 3)
    assert torch.autograd.grad(loss, outputs)[0][0].tolist() == pytest.approx([0.2, 0, -0.8 / 3, 0])
    assert squared_plus_largest_error(outputs, targets).item() == pytest.approx(loss.item() + 0.4)


def test_a_life_fraction_converts_to_time_and_never_passes_the_horizon():
    plan = make_federation().plan.with_options(target="fraction")
    age, rul = np.array([0.0, 1, 20, 45]), np.array([45.0, 44, 25, 0])
    np.testing.assert_allclose(to_rul(plan, to_target(plan, rul, age), age), [HORIZON, HORIZON, 25, 0])
