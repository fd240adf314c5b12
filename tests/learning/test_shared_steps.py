"""With `local_epochs = 0`, a federation takes the steps that torch takes on the pooled data."""

import copy
from typing import get_args

import numpy as np
import pytest
import torch
from embedded import MEMBERS, client, drive, items
from small_fleets import make_federation, same_tensors, sum_to_the_end
from torch import nn

import securefed
from securefed import InputError, RunError
from securefed.dp.generator import OwnGenerator
from securefed.dp.ledger import Allowance
from securefed.experiments.run import prepare

SIZES = {"a": 3, "b": 7, "c": 20}
SGD = {"optimiser": "sgd", "momentum": 0.0}


def network(*middle):
    with OwnGenerator(0):
        return nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, 1))


def sites(scale=1.0):
    """Sites that differ in size and in their targets' level."""
    return {
        name: [(x, scale * (y + seed)) for x, y in items(size, seed=seed)]
        for seed, (name, size) in enumerate(SIZES.items())
    }


def started(module, data, own=None, **options):
    agreement = securefed.Agreement.draft(module, MEMBERS, local_epochs=0, **{"batch_size": 99} | options)
    clients = {name: client(agreement, module, name, data=data[name], **own or {}) for name in MEMBERS}
    return securefed.Coordinator(agreement), clients


def federated(module, data, own=None, **options):
    return [each.model() for each in drive(*started(module, data, own, **options)).values()]


def loss_on(module, *parts):
    inputs, targets = map(torch.stack, zip(*(item for part in parts for item in part), strict=True))
    return (module(inputs) - targets).square().mean()


def pooled(module, data, rounds, optimiser, penalty=lambda module: 0):
    """The weights after each of torch's own steps on all the data."""
    module, path = copy.deepcopy(module), []
    optimiser = optimiser(module.parameters())
    for _ in range(rounds):
        optimiser.zero_grad()
        (loss_on(module, *data.values()) + penalty(module)).backward()
        optimiser.step()
        path.append(flat(module))
    return torch.stack(path)


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


def assert_close(module, weights):
    torch.testing.assert_close(flat(module), weights, atol=2e-4, rtol=0)


@pytest.mark.parametrize("scale", [1.0, 1e6])
def test_sites_that_differ_end_with_the_pooled_model_whatever_the_scale_of_the_loss(scale):
    module, data = network(), sites(scale)
    path = pooled(module, data, 30, lambda weights: torch.optim.AdamW(weights, 0.05, weight_decay=0.1))
    for model in federated(module, data, rounds=30, learning_rate=0.05, weight_decay=0.1):
        assert_close(model, path[-1])


def test_a_tiny_gradient_is_not_rounded_away():
    module, data = network(), sites()
    own = {"loss": lambda outputs, targets: 1e-7 * (outputs - targets).square().mean()}
    path = pooled(module, data, 5, lambda weights: torch.optim.Adam(weights, 0.05, eps=0.1))
    assert_close(federated(module, data, own, rounds=5, learning_rate=0.05)[0], path[-1])


def test_penalties_count_once_and_the_last_rounds_are_averaged():
    def penalty(module):
        return module[0].weight.sum().square()

    def both(module):
        return penalty(module) + 0.2 * sum(weight.square().sum() for weight in module.parameters())

    module, data = network(), sites()
    path = pooled(module, data, 10, lambda weights: torch.optim.SGD(weights, 0.01), both)
    model = federated(module, data, {"penalty": penalty}, rounds=10, average=0.4, l2_penalty=0.2, **SGD)[0]
    assert_close(model, path[-4:].mean(0))


def test_a_draw_of_assets_stands_for_all_of_a_clients_assets():
    sizes = []

    def loss(outputs, targets):
        sizes.append(len(outputs))
        return (outputs - targets).square().mean()

    module, data = network(), {name: [part[0]] * len(part) for name, part in sites().items()}
    path = pooled(module, data, 4, lambda weights: torch.optim.SGD(weights, 0.01))
    assert_close(federated(module, data, {"loss": loss}, rounds=4, batch_size=2, **SGD)[0], path[-1])
    assert set(sizes) == {2}


def test_each_round_draws_other_assets():
    seen = set()

    def loss(outputs, targets):
        seen.update(targets[:, 0, 0].tolist())
        return (outputs - targets).square().mean()

    running = started(network(), sites(), {"loss": loss}, rounds=30, batch_size=5)
    seen.clear()
    drive(*running)
    assert len(seen) == sum(SIZES.values())


def test_personal_layers_step_on_the_clients_own_gradient():
    module, data = network(), sites()
    shared = pooled(module, data, 1, lambda weights: torch.optim.SGD(weights, 0.01))[0]
    for name, model in zip(data, federated(module, data, rounds=1, personal=["2"], **SGD), strict=True):
        own = pooled(module, {name: data[name]}, 1, lambda weights: torch.optim.SGD(weights, 0.01))[0]
        assert_close(model, torch.cat([shared[:-6], own[-6:]]))


def test_running_statistics_are_averaged_and_take_one_step_a_round():
    module, data = network(nn.BatchNorm1d(10)), sites()
    inputs = torch.stack([x for part in data.values() for x, _ in part])
    for model in federated(module, data, rounds=1):
        torch.testing.assert_close(model[1].running_mean, 0.1 * module[0](inputs).mean((0, 2)))
        assert model[1].num_batches_tracked == 1


def test_on_round_hears_of_every_round_with_its_loss():
    module, data, heard = network(), sites(), []
    drive(*started(module, data, {"on_round": heard.append}, rounds=3))
    assert sorted(progress.round for progress in heard) == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    first = sorted(progress.loss for progress in heard if progress.round == 1)
    assert first == pytest.approx(sorted(loss_on(module, part).item() for part in data.values()))


def test_a_client_that_drops_out_leaves_the_mean_gradient_of_the_others():
    module, data = network(), sites()
    exposed = {"dropouts": 1, "colluders": 0, "accept_exposure": True}
    coordinator, clients = started(module, data, {"allow": get_args(Allowance)}, rounds=1, **exposed, **SGD)
    drive(coordinator, clients, until=1)
    while not coordinator.done:
        requests = coordinator.requests()
        for name in requests.keys() - {"c"}:
            coordinator.receive(clients[name].handle(requests[name]))
        if set(coordinator.missing) == {"c"}:
            coordinator.move_on()
    del data["c"]
    assert_close(clients["a"].model(), pooled(module, data, 1, lambda own: torch.optim.SGD(own, 0.01))[0])


def test_cohorts_take_the_steps_in_turn():
    module, identities = network(), {str(number): securefed.Identity.generate() for number in range(6)}
    data = {name: items(2 + 3 * int(name), seed=int(name)) for name in identities}
    members = {name: identity.public for name, identity in identities.items()}
    options = {"cohorts": 2, "accept_exposure": True, "local_epochs": 0, "batch_size": 99, "rounds": 2}
    agreement = securefed.Agreement.draft(module, members, **options, **SGD)
    clients = {
        name: securefed.Client(agreement, own, module, nn.MSELoss(), data[name], allow=get_args(Allowance))
        for name, own in identities.items()
    }
    drive(securefed.Coordinator(agreement), clients)
    for round in (1, 2):
        names = [agreement.manifest.names[index] for index in agreement.manifest.cohort(round)]
        step = pooled(module, {name: data[name] for name in names}, 1, lambda own: torch.optim.SGD(own, 0.01))
        nn.utils.vector_to_parameters(step[0], module.parameters())
    assert_close(clients["0"].model(), flat(module))


def learners(**options):
    experiment = prepare(make_federation(), model="trend", local_epochs=0, intervals=False, **options)
    return list(experiment.learners().values())


def test_a_gradient_that_leaps_out_of_range_keeps_its_direction_and_widens_the_range():
    def steps(squares):
        """The learner is told that its first gradient has this squared size."""
        learner = started(network(), sites(), rounds=3, **SGD)[1]["c"]._learner
        learner.absorb(np.array([20.0, squares]))
        path = [learner.weights.double()]
        while learner.describe():
            learner.absorb(learner.contribute())
            path.append(learner.weights.double())
        return torch.stack(path).diff(dim=0)

    free, fitted = steps(400.0), steps(1e-6)
    assert fitted[0].norm() < 0.1 * free[0].norm()
    assert torch.cosine_similarity(fitted[0], free[0], dim=0) > 0.999
    assert fitted[2].norm() > 0.3 * free[0].norm()


def test_a_gradient_that_is_not_finite_is_an_error_at_the_client():
    coordinator, clients = started(network(), sites(1e3), rounds=50, learning_rate=1, **SGD)
    with pytest.raises(RunError):
        drive(coordinator, clients)
    assert any("diverged" in str(each.error) for each in clients.values())


def test_validation_keeps_the_best_round():
    module, data = network(), {name: items(1, seed=seed) * 4 for seed, name in enumerate(MEMBERS)}
    path = pooled(module, data, 6, lambda weights: torch.optim.Adam(weights, 0.2))
    model, losses = federated(module, data, rounds=6, learning_rate=0.2, validation=0.5)[0], []
    for weights in path:
        nn.utils.vector_to_parameters(weights, module.parameters())
        losses.append(loss_on(module, *data.values()).item())
    assert np.argmin(losses) < 5
    assert_close(model, path[np.argmin(losses)])


def test_a_learner_rebuilt_after_every_round_ends_with_the_same_model():
    options = {"rounds": 4, "strategy": "fedper", "batch_size": 2}

    def rebuilt(old):
        fresh = learners(**options)
        for learner, before in zip(fresh, old, strict=True):
            learner.restore(before.save())
        return fresh

    steady, restarted = sum_to_the_end(learners(**options)), sum_to_the_end(learners(**options), rebuilt)
    assert same_tensors(steady[1].export(), restarted[1].export())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "fedprox"}, "fedprox.*local_epochs above 0"),
        ({"strategy": "fedadam"}, "fedadam.*local_epochs above 0"),
        ({"epsilon": 3, "unit": "client"}, "client.*local_epochs above 0"),
    ],
)
def test_what_needs_local_steps_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        securefed.Agreement.draft(network(), MEMBERS, local_epochs=0, **options)
