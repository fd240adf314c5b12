"""A client inside somebody else's program: its policy, callbacks, threads and restarts."""

import asyncio
import threading
import warnings

import pytest
import torch
from embedded import MEMBERS, PRIVATE, client, drive, error_of, items, train
from torch import nn

from securefed import Agreement, Coordinator, InputError, Ledger, Policy


def with_dropout():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Linear(16, 1))


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, ["no-dp"]),
        (PRIVATE, ["no-ledger"]),
        ({"aggregation": "plain"}, ["no-dp", "plain"]),
        ({"colluders": 0}, ["no-dp", "no-colluders"]),
        ({"dropouts": 1, "colluders": 0, "accept_exposure": True}, ["no-dp", "exposure", "no-colluders"]),
    ],
)
def test_each_risk_is_refused_until_it_is_allowed_by_name(options, words):
    module = nn.Linear(4, 1)
    agreement = Agreement.draft(module, MEMBERS, **options)
    for word in words:
        with pytest.raises(InputError, match=f'allow=.*"{word}"'):
            client(agreement, module, allow=[other for other in words if other != word])
    client(agreement, module, allow=words)


def test_a_client_that_is_started_again_and_again_stays_within_its_cap(tmp_path):
    module = nn.Linear(4, 1)
    agreement, runs = Agreement.draft(module, MEMBERS, epsilon=3, assets=60, rounds=3), 0
    with pytest.raises(InputError, match="above its cap"):
        for runs in range(10):  # noqa: B007
            ledger = Ledger(tmp_path / "ledger.sqlite", Policy(cap=8))
            clients = {name: client(agreement, module, name) for name in "bc"}
            drive(
                Coordinator(agreement), clients | {"a": client(agreement, module, ledger=ledger, allow=[])}, 3
            )
    assert runs == 4
    assert 7 < ledger.epsilon() <= 8


def test_a_restart_on_other_data_is_refused_and_loses_nothing(tmp_path):
    module = nn.Linear(4, 1)
    agreement = Agreement.draft(module, MEMBERS, rounds=4)
    coordinator = Coordinator(agreement)
    clients = {name: client(agreement, module, name, folder=tmp_path / name) for name in MEMBERS}
    drive(coordinator, clients, until=3)["a"].close()
    relabelled = [*items()[:-1], (items()[-1][0], items()[-1][1] + 1e-3)]
    for other in (items(seed=1), items()[::-1], relabelled):
        with pytest.raises(InputError, match="began with other data"):
            client(agreement, module, data=other, folder=tmp_path / "a")
    clients["a"] = client(agreement, module, folder=tmp_path / "a")
    assert drive(coordinator, clients)["a"].done


@pytest.mark.parametrize("privacy", [{}, PRIVATE], ids=["not private", "private"])
def test_on_round_can_take_the_model_so_far(privacy):
    module, models = with_dropout(), []
    agreement = Agreement.draft(module, MEMBERS, rounds=6, learning_rate=0.03, **privacy)
    clients = {name: client(agreement, module, name) for name in "bc"}
    clients["a"] = client(agreement, module, on_round=lambda _: models.append(clients["a"].model()))
    drive(Coordinator(agreement), clients)
    assert len(models) == 6
    assert error_of(models[0]) > error_of(models[2])
    assert torch.equal(flat(models[-1]), flat(clients["b"].model()))


def test_an_exception_in_on_round_is_reported_and_the_run_goes_on(caplog):
    def fail(progress):
        raise KeyError(progress.round)

    module = with_dropout()
    agreement = Agreement.draft(module, MEMBERS, rounds=3)
    clients = {
        name: client(agreement, module, name, on_round=fail if name == "a" else None) for name in MEMBERS
    }
    drive(Coordinator(agreement), clients)
    assert torch.equal(flat(clients["a"].model()), flat(train(module, rounds=3)[0]))
    assert clients["a"].on_round_error.args == (3,)
    assert caplog.text.count("on_round failed") == 3


def test_clients_in_threads_give_the_same_model_and_leave_the_hosts_generator_alone():
    module, drawn, finished = with_dropout(), [], threading.Event()
    in_turn, filters = train(module, rounds=20)[0], list(warnings.filters)
    agreement = Agreement.draft(module, MEMBERS, rounds=20)

    def host():
        while not finished.wait(0.001):
            drawn.append(torch.rand(()).item())

    async def federate():
        coordinator = Coordinator(agreement)
        built = await asyncio.gather(
            *(asyncio.to_thread(client, agreement, module, name) for name in MEMBERS)
        )
        clients = dict(zip(MEMBERS, built, strict=True))
        while not coordinator.done:
            asked = [
                asyncio.to_thread(clients[name].handle, own) for name, own in coordinator.requests().items()
            ]
            for reply in await asyncio.gather(*asked):
                coordinator.receive(reply)
        return clients["a"].model()

    torch.manual_seed(1)
    thread = threading.Thread(target=host)
    thread.start()
    try:
        at_once = asyncio.run(federate())
    finally:
        finished.set()
        thread.join()
    assert torch.equal(flat(at_once), flat(in_turn))
    torch.manual_seed(1)
    assert drawn == [torch.rand(()).item() for _ in drawn]
    assert warnings.filters == filters
