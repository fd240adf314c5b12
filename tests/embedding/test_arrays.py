"""Any trainer under the secure sum."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import securefed
from securefed import Agreement, ArrayClient, Coordinator, InputError, Ledger, Policy
from securefed.protocol import progress

IDENTITIES = {name: securefed.Identity.generate() for name in "abcd"}
MEMBERS = {name: identity.public for name, identity in IDENTITIES.items()}
ALLOW = ["no-dp", "no-ledger", "exposure", "no-colluders"]
WEIGHTS = dict(zip("abcd", (1, 30, 5000, 0.5), strict=True))


def pulled(name, weight=None):
    """A trainer that goes halfway to values of its own."""

    def fit(arrays, round):
        random = np.random.default_rng([ord(name), round])
        for array in arrays.values():
            array += (random.uniform(-1, 1, array.shape) - array) / 2
        return arrays, WEIGHTS[name] * (round + 1) if weight is None else weight

    return fit


def run(agreement, fit_of=pulled, away=lambda *_: False, folder=None, **options):
    clients = {
        n: ArrayClient(agreement, own, fit_of(n), allow=ALLOW, **options) for n, own in IDENTITIES.items()
    }
    with Coordinator(agreement, folder=folder) as coordinator:
        while not coordinator.done:
            moment = coordinator.round, coordinator.stage
            for name, request in coordinator.requests().items():
                if not away(name, *moment):
                    reply = clients[name].handle(request)
                    if clients[name].error:
                        raise clients[name].error
                    coordinator.receive(reply)
            if moment == (coordinator.round, coordinator.stage) and coordinator.missing:
                assert coordinator.move_on()
    return clients


def fedavg(start, rounds, present=lambda round: "abcd"):
    for round in range(rounds):
        fitted = [pulled(name)({k: np.array(v) for k, v in start.items()}, round) for name in present(round)]
        weights = [weight for _, weight in fitted]
        start = {key: np.average([own[key] for own, _ in fitted], axis=0, weights=weights) for key in start}
    return start


@pytest.mark.parametrize("options", [{}, {"aggregation": "ckks"}, {"reveal": "coordinator"}], ids=str)
@pytest.mark.parametrize(("size", "error"), [(5, 1e-14), (20_000, 2e-7)])
def test_it_is_weighted_fedavg(options, size, error):
    start = {"w": np.zeros((3, size), order="F"), "b": np.array(0.5)}
    agreement = Agreement.from_bytes(Agreement.for_arrays(start, MEMBERS, rounds=3, **options).to_bytes())
    found = run(agreement)["a"].arrays()
    assert list(found) == ["w", "b"]
    for name, expected in fedavg(start, 3).items():
        assert found[name] == pytest.approx(expected, abs=error)


def test_clients_that_miss_a_sum_are_left_out_of_just_that_average():
    start, missing = {"w": np.zeros(4)}, {0: "c", 1: "a", 2: "b"}  # The first sum is of the weights.
    agreement = Agreement.for_arrays(start, MEMBERS, rounds=3, dropouts=1, accept_exposure=True)
    clients = run(agreement, away=lambda name, round, stage: stage == "upload" and missing.get(round) == name)
    expected = fedavg(start, 3, lambda round: set("abcd") - {missing.get(round + 1)})
    for client in clients.values():
        assert client.arrays()["w"] == pytest.approx(expected["w"], abs=1e-12)


@pytest.mark.parametrize("weights", [(0, 1000, 1000), (1e6, 1, 50), (5, 0, 1e6)])
def test_weights_may_change_widely_from_round_to_round(weights):
    def fit(arrays, round):
        return {"w": arrays["w"] + (1e-4 if weights[round] else np.nan)}, weights[round]

    clients = run(Agreement.for_arrays({"w": np.zeros(20_000)}, MEMBERS, rounds=3), lambda _: fit)
    assert clients["a"].arrays()["w"][0] == pytest.approx(1e-4 * np.count_nonzero(weights), rel=0.01)


@pytest.mark.parametrize("options", [{}, {"epsilon": 8}], ids=str)
def test_running_statistics_have_no_bound_and_get_no_noise(options):
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 3000))

    def fit(state, round):
        return state | {"0.running_var": torch.full((4,), 1e6)}, None if options else 1

    found = run(Agreement.for_arrays(module.state_dict(), MEMBERS, rounds=1, **options), lambda _: fit)[
        "a"
    ].arrays()
    assert found["0.running_var"].tolist() == pytest.approx([1e6] * 4)


def test_a_personal_array_that_is_tied_to_a_shared_one_is_refused():
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    module[1].weight = module[0].weight
    with pytest.raises(InputError, match=r"'0\.weight' is tied to the personal '1\.weight'"):
        Agreement.for_arrays(module.state_dict(), MEMBERS, personal=["1"])


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, 300), (np.int64, 0.5), (np.float16, 1e5)])
def test_a_value_that_the_dtype_cannot_hold_is_named(dtype, value):
    with pytest.raises(InputError, match=r"'w' values that .* cannot hold"):
        run(
            Agreement.for_arrays({"w": np.zeros(1, dtype)}, MEMBERS), lambda _: lambda *_: ({"w": [value]}, 1)
        )


def test_cohorts_take_the_rounds_in_turn():
    start = {"w": np.zeros(4)}
    agreement = Agreement.for_arrays(start, MEMBERS, rounds=3, cohorts=2, colluders=0, accept_exposure=True)
    found = run(agreement)["a"].arrays()
    assert found["w"] == pytest.approx(fedavg(start, 3, lambda round: "ac" if round % 2 else "bd")["w"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_state_dict_comes_back_as_it_was(dtype):
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Linear(200, 60), torch.nn.BatchNorm1d(60), torch.nn.Linear(60, 1)
    ).to(dtype)
    module.register_buffer("mask", torch.tensor([0, -torch.inf], dtype=dtype))
    module.register_buffer("flags", torch.tensor([True, False]))
    module.register_buffer("seed", torch.tensor(2**62 + 1))
    start = {name: value.clone() for name, value in module.state_dict().items()}

    def fit_of(name):
        def fit(state, round):
            module.load_state_dict(state)
            module(torch.ones(4, 200, dtype=dtype))
            with torch.no_grad():
                module[0].bias += 0.5
                module[2].bias += ord(name) - ord("a")
            return module.state_dict(), torch.tensor(3)

        return fit

    clients = run(Agreement.for_arrays(start, MEMBERS, personal=["2"], rounds=2), fit_of)
    found = clients["c"].arrays()
    assert [(name, own.dtype, own.shape) for name, own in found.items()] == [
        (name, own.dtype, own.shape) for name, own in start.items()
    ]
    assert all(torch.equal(found[name], start[name]) for name in ("mask", "flags", "seed", "0.weight"))
    assert found["1.num_batches_tracked"] == 2
    assert (found["0.bias"] - start["0.bias"]).tolist() == pytest.approx([1] * 60, abs=0.02)
    assert float(found["2.bias"] - start["2.bias"]) == pytest.approx(4, abs=0.05)
    assert torch.equal(clients["a"].arrays()["2.bias"], start["2.bias"])


def test_whole_numbers_are_averaged_and_rounded():
    start = {"u": np.uint8([200, 3]), "on": np.array([True, False, True]), "i": np.int64([-5])}

    def fit_of(name):
        ours = {"u": np.uint8([0, 255]), "on": np.array([False, True, True]), "i": [10**12]}
        return lambda arrays, _: (arrays, 1) if name == "a" else (ours, 1)

    found = run(Agreement.for_arrays(start, MEMBERS, rounds=1), fit_of)["a"].arrays()
    assert {name: (own.tolist(), own.dtype) for name, own in found.items()} == {
        "u": ([50, 192], np.uint8),
        "on": ([False, True, True], bool),
        "i": ([749_999_999_999], np.int64),
    }


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ({"w": np.zeros(3)}, "two things"),
        (([np.zeros(3)], 1), "arrays by name"),
        (({"v": np.zeros(3), "w": np.zeros(3)}, 1), "has the array 'v'"),
        (({"w": np.zeros((3, 1))}, 1), r"'w' the shape \(3, 1\)"),
        (({"w": np.array([0, np.nan, 0])}, 1), "'w' a value that is not finite"),
        (({"w": np.full(3, -40.0)}, 1), "'w' moved by 10 .* bound is 2"),
        (({"w": np.zeros(3, complex)}, 1), "real numbers"),
        (({"w": np.zeros(3)}, -1), "a weight from 0"),
        (({"w": np.zeros(3)}, np.nan), "a weight from 0"),
    ],
)
def test_what_fit_gets_wrong_is_named_and_never_clipped(returned, words):
    with pytest.raises(InputError, match=words):
        run(Agreement.for_arrays({"w": np.zeros(3)}, MEMBERS, bound=2), lambda _: lambda *_: returned)


@pytest.mark.parametrize(
    ("arrays", "options", "words"),
    [
        ([np.zeros(3)], {}, "arrays by name"),
        ({"w": np.array(["x"])}, {}, "real numbers"),
        ({"w": np.zeros(3), "t": torch.zeros(3)}, {}, "all NumPy"),
        ({"w": np.zeros(3)}, {"personal": ["head"]}, "no such array"),
        ({"w": np.zeros(3)}, {"personal": ["w"]}, "left to share"),
        ({"w": np.zeros(3)}, {"learning_rate": 0.1}, "learning_rate has no effect"),
        ({"w": np.zeros(3)}, {"round": 2}, "did you mean 'rounds'"),
        ({"w": np.zeros(3)}, {"epsilon": 3, "unit": "asset"}, "inside your trainer"),
        ({"w": np.zeros(3)}, {"epsilon": 3, "bound": 3}, "bound has no effect"),
    ],
)
def test_an_agreement_that_cannot_work_is_refused(arrays, options, words):
    with pytest.raises(InputError, match=words):
        Agreement.for_arrays(arrays, MEMBERS, **options)


def test_a_client_needs_its_kind_of_agreement_and_a_policy_that_allows_it():
    agreement = Agreement.for_arrays({"w": np.zeros(3)}, MEMBERS)
    with pytest.raises(InputError, match="no-dp"):
        ArrayClient(agreement, IDENTITIES["a"], pulled("a"))
    with pytest.raises(InputError, match=r"for a securefed\.ArrayClient"):
        securefed.Client(agreement, IDENTITIES["a"], torch.nn.Linear(1, 1), torch.nn.MSELoss(), [])
    with pytest.raises(securefed.RunError, match="has not ended"):
        ArrayClient(agreement, IDENTITIES["a"], pulled("a"), allow=ALLOW).arrays()


def test_a_restart_before_every_request_trains_each_round_once_and_ends_the_same(tmp_path):
    start, calls = {"w": np.zeros(20_000, np.float32), "own": np.zeros(2)}, []
    agreement = Agreement.for_arrays(start, MEMBERS, personal=["own"], rounds=3)

    def client(name):
        def fit(arrays, round):
            calls.append((name, round))
            return pulled(name)(arrays, round)

        return ArrayClient(agreement, IDENTITIES[name], fit, folder=tmp_path / name, allow=ALLOW)

    coordinator = Coordinator(agreement)
    while requests := coordinator.requests():
        for name, request in requests.items():
            with client(name) as own:
                coordinator.receive(own.handle(request))
    assert sorted(calls) == [(name, round) for name in "abcd" for round in range(3)]
    expected = run(agreement)["b"].arrays()
    assert all(np.array_equal(found, expected[name]) for name, found in client("b").arrays().items())


def test_with_epsilon_one_client_moves_the_model_by_a_clip_under_the_charged_noise(tmp_path, caplog):
    start = {"w": np.zeros(20_000), "steps": np.array(0)}
    agreement = Agreement.for_arrays(start, MEMBERS, rounds=1, epsilon=900, clip=2)

    def fit_of(name):
        gives = {"a": 1e9, "b": np.nan, "c": 0.0, "d": 0.0}[name]
        return lambda arrays, _: (
            {"w": np.eye(1, 20_000)[0] * gives, "steps": ord(name)},
            1e6 if name == "a" else 1,
        )

    clients = run(agreement, fit_of, folder=tmp_path)
    found, (charge,) = clients["c"].arrays(), clients["c"].charges
    deviation = charge.noise_multiplier * 2 * (4 / 3) ** 0.5 / 4
    assert found["w"][1:].std() == pytest.approx(deviation, rel=0.03)
    assert found["w"][0] == pytest.approx(2 / 4, abs=5 * deviation)
    assert deviation < 0.02
    assert found["steps"] == ord("c")
    assert "counts as zero" in caplog.text
    audit = securefed.audit(tmp_path, write=False)
    assert [audit.status(check) for check in ("hiding", "budget", "noise")] == [
        "passed",
        "passed",
        "not checked",
    ]


def test_a_ledger_is_charged_and_refuses_a_run_past_its_cap(tmp_path):
    agreement = Agreement.for_arrays({"w": np.zeros(3)}, MEMBERS, rounds=2, epsilon=3)
    ledgers = {name: Ledger(tmp_path / name, Policy(cap=4, unit="client")) for name in "abcd"}
    clients = {
        name: ArrayClient(agreement, own, pulled(name), ledger=ledgers[name])
        for name, own in IDENTITIES.items()
    }
    coordinator = Coordinator(agreement)
    while requests := coordinator.requests():
        for name, request in requests.items():
            coordinator.receive(clients[name].handle(request))
    assert clients["a"].epsilon == pytest.approx(3, rel=0.01)
    assert [entry.round for entry in ledgers["a"].entries()] == [0, 1]
    with pytest.raises(InputError, match="cap"):
        ArrayClient(agreement, IDENTITIES["a"], pulled("a"), ledger=ledgers["a"])


def test_the_coordinators_folder_stops_growing_with_payloads(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "MOST_KEPT", 10**6)
    sizes = []
    for rounds in (4, 17):
        agreement = Agreement.for_arrays({"w": np.zeros(100_000, np.float32)}, MEMBERS, rounds=rounds)
        run(agreement, folder=tmp_path / str(rounds))
        sizes.append(sum(path.stat().st_size for path in (tmp_path / str(rounds)).iterdir()))
    assert sizes[1] - sizes[0] < 400_000  # one payload; only headers are added, in pages of 64 KiB


def test_a_private_run_imports_no_torch():
    code = """
import sys, numpy as np, securefed
identities = {name: securefed.Identity.generate() for name in "abc"}
members = {name: own.public for name, own in identities.items()}
options = {"rounds": 2, "epsilon": 3, "aggregation": "ckks"}
agreement = securefed.Agreement.for_arrays({"w": np.zeros(3)}, members, **options)
ledger = lambda name: securefed.Ledger(None, securefed.Policy(8, unit="client"))
fit = lambda arrays, _: (arrays, 1)
clients = {
    name: securefed.ArrayClient(agreement, own, fit, ledger=ledger(name), allow=["no-ledger"])
    for name, own in identities.items()
}
coordinator = securefed.Coordinator(agreement)
while requests := coordinator.requests():
    for name, request in requests.items():
        coordinator.receive(clients[name].handle(request))
assert clients["a"].arrays()["w"].any() and clients["a"].epsilon < 3.01 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_scikit_learn_example_learns_digits_that_no_site_has_all_of():
    output = subprocess.check_output(
        [sys.executable, Path(__file__).parents[2] / "examples/scikit_learn.py"], text=True, timeout=300
    )
    (accuracy,) = set(scores := re.findall(r"accuracy (\S+) on all sites' 450 test images", output))
    assert len(scores) == 3
    assert float(accuracy) > 0.85
