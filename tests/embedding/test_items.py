"""Items with several inputs, and data sets that are read as they are needed."""

import io
import tracemalloc

import numpy as np
import pytest
import torch
from embedded import MEMBERS, PRIVATE, client, drive, items, train
from torch import nn
from torch.utils.data import TensorDataset

from securefed import Agreement, Coordinator, InputError
from securefed.dp.generator import OwnGenerator
from securefed.dp.gradients import ClippedGradients
from securefed.embedding.items import Items
from securefed.learning.examples import middle_draws


class Split(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], -1))


class Whole(nn.Linear):
    def forward(self, batch):
        return super().forward(torch.cat([batch["left"], batch["right"]], -1))


class Paired(nn.Linear):
    def forward(self, pair):
        return super().forward(torch.cat(pair, -1))


def named(x):
    return {"right": x[:, 1:], "left": x[:, :1]}


def by_name(outputs, targets):
    return (targets["weight"] * (outputs - targets["rul"]).square()).mean()


FORMS = {
    "tuple": (Split, lambda x, y: ((x[:, :1], x[:, 1:].numpy()), y), None),
    "triple": (Split, lambda x, y: (x[:, :1], x[:, 1:], y), None),
    "keywords": (Split, lambda x, y: (named(x), y), None),
    "one dict": (Whole, lambda x, y: (named(x), y), None),
    "one tuple": (Paired, lambda x, y: ([x[:, :1], x[:, 1:]], y), None),
    "dict of lists": (
        Split,
        lambda x, y: {k: v.tolist() for k, v in (named(x) | {"labels": y}).items()},
        None,
    ),
    "dict with one input": (nn.Linear, lambda x, y: {"x": x, "y": y}, None),
    "dict of targets": (nn.Linear, lambda x, y: (x, {"rul": y, "weight": 1}), by_name),
}


def seeded(kind):
    with OwnGenerator(0):
        return kind(4, 1)


@pytest.mark.parametrize("options", [{}, PRIVATE], ids=["plain", "private"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_item_gives_the_vector_of_a_plain_pair(form, options):
    def vector(kind, shape, loss):
        agreement = Agreement.draft(seeded(kind), MEMBERS, optimiser="sgd", **options)
        learner = client(agreement, seeded(kind), loss=loss, data=[shape(*item) for item in items()])._learner
        if not options:
            learner.absorb(learner.contribute())
        return learner.contribute()

    kind, shape, loss = FORMS[form]
    weighted = loss and (lambda outputs, y: loss(outputs, y | {"weight": y["weight"][:, None, None]}))
    expected = vector(nn.Linear, lambda x, y: (x, y), None)
    np.testing.assert_allclose(vector(kind, shape, weighted), expected, rtol=1e-4, atol=1e-7)


class Mixing(nn.Module):
    """It would mix the assets of a batch through each of its inputs."""

    def __init__(self):
        super().__init__()
        self.layer, self.kinds = nn.Linear(4, 1), nn.Embedding(3, 1)

    def forward(self, rows, kind, mask):
        return (self.layer(rows + rows.mean(0)) + self.kinds(kind).mean(0)) * mask.float().mean(0)[:, None]


def test_no_input_of_one_asset_changes_the_gradient_of_another():
    module = Mixing()
    data = [
        ({"rows": x, "kind": number % 3, "mask": x[:, 0] > -1}, {"rul": y})
        for number, (x, y) in enumerate(items(20))
    ]
    data.append((data[0][0] | {"kind": 2}, data[0][1]))  # It differs from the first in one input only.
    data.append((data[1][0] | {"kind": 99}, data[1][1]))  # Its pass fails.
    gradients = ClippedGradients(
        module, lambda out, y: (out - y["rul"]).square().mean()[None], separable=False
    )

    def batch_of(own):
        (batch,) = Items(own, module).private_batches(np.arange(len(own)), middle_draws)
        return batch

    def total(own):
        batch = batch_of(own)
        return gradients.sum(batch.inputs, batch.targets, 0.01, ids=batch.ids)[0]

    sound = batch_of(data[:-1])
    assert gradients.check(sound.inputs, sound.targets) and gradients.slots(sound.inputs, sound.targets) > 1
    assert batch_of(data[1:]).ids.tolist() == batch_of(data).ids[1:].tolist()
    each = torch.stack([total([item]) for item in data])
    assert each.norm(dim=1).tolist() == pytest.approx([0.01] * 21 + [0])
    torch.testing.assert_close(total(data), each.sum(0), rtol=0, atol=1e-15)


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        ({"x": [1.0] * 4, "rul": [1.0]}, "just one of labels"),
        ({"x": [1.0] * 4, "y": [1.0], "label": 1}, "just one of labels"),
        ({"x": [1.0] * 4, "name": "pump 7", "y": [1.0]}, "'name' is no array"),
        (({"x": [float("nan")] * 4}, [1.0]), "NaN"),
    ],
)
def test_an_unusable_dict_is_refused(item, reason):
    with pytest.raises(InputError, match=reason):
        client(Agreement.draft(nn.Linear(4, 1), MEMBERS), nn.Linear(4, 1), data=[item])


class Lazy:
    """Makes each item anew, in NumPy, whose memory tracemalloc sees."""

    def __init__(self, count=6, rows=10):
        self.count, self.rows, self.reads, self.shifts = count, rows, 0, np.zeros(count, np.float32)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        rows = np.random.default_rng(index).random((self.rows, 4), np.float32) + self.shifts[index]
        return rows, rows[:, :1] / 2


class LastOneCached(Lazy):
    last = None, None

    def __getitem__(self, index):
        if self.last[0] != index:
            self.last = index, super().__getitem__(index)
        return self.last[1]


class Refilled(Lazy):
    array = np.zeros((10, 4), np.float32)

    def __getitem__(self, index):
        self.array[:], targets = super().__getitem__(index)
        return self.array, targets


@pytest.fixture
def uncached(monkeypatch):
    monkeypatch.setattr(Items, "CACHED_VALUES", 0)


@pytest.mark.parametrize(("kind", "options"), [(Lazy, PRIVATE), (LastOneCached, {})])
def test_a_lazy_data_set_is_never_in_memory_whole(kind, options, uncached, monkeypatch):
    monkeypatch.setattr(Items, "VALUES_A_BATCH", 2**17)
    module, data = nn.Linear(4, 1), kind(60, 2**14)  # 20 MB
    agreement = Agreement.draft(module, MEMBERS, **options)
    client(agreement, module)  # for the imports
    tracemalloc.start()
    try:
        learner = client(agreement, module, data=data)._learner
        learner.absorb(learner.contribute())
        learner.contribute()
        assert tracemalloc.get_traced_memory()[1] < 4e6
    finally:
        tracemalloc.stop()
    assert not learner.objective.examples._held


@pytest.mark.parametrize("kind", [Lazy, Refilled])
def test_a_lazy_data_set_trains_as_its_list_does(kind, uncached):
    listed = [Lazy()[index] for index in range(6)]
    lazy, eager = (train(seeded(nn.Linear), data=data, rounds=2)[0] for data in (kind(), listed))
    assert torch.equal(lazy.weight, eager.weight)


def test_equal_items_of_a_refilled_array_do_not_become_copies_of_a_later_one():
    class Repeating(Refilled):
        def __getitem__(self, index):
            return super().__getitem__(index // 3)

    (batch,) = Items(Repeating(), nn.Linear(4, 1)).batches(np.arange(6), middle_draws)
    np.testing.assert_array_equal(batch.inputs, [Lazy()[index // 3][0] for index in range(6)])


def test_a_data_set_in_memory_is_not_read_again(uncached):
    data = TensorDataset(torch.rand(6, 10, 4), torch.rand(6, 10, 1))
    examples, (expected, _) = Items(data, nn.Linear(4, 1)), data.tensors
    data.tensors = None
    assert torch.equal(next(examples.batches(np.arange(6), middle_draws)).inputs, expected)


def test_items_that_change_between_reads_are_refused():
    class Augmented(Lazy):
        def __getitem__(self, index):
            self.shifts[4] += 0.1
            return super().__getitem__(index)

    with pytest.raises(InputError, match=r"item 4 .* changes between reads"):
        client(Agreement.draft(nn.Linear(4, 1), MEMBERS), nn.Linear(4, 1), data=Augmented())


def test_an_item_that_changes_later_stops_a_run_without_privacy_until_it_is_put_back(uncached, tmp_path):
    module, data = nn.Linear(4, 1), Lazy()
    agreement = Agreement.draft(module, MEMBERS, rounds=3)
    coordinator, clients = Coordinator(agreement), {name: client(agreement, module, name) for name in "bc"}
    with client(agreement, module, data=data, folder=tmp_path / "a") as clients["a"]:
        drive(coordinator, clients, until=2)
        data.shifts[2] = 1
        clients["a"].handle(coordinator.requests()["a"])
        assert "item 2 of the data has changed" in str(clients["a"].error)
    with pytest.raises(InputError, match="began with other data"):
        client(agreement, module, data=data, folder=tmp_path / "a")
    with client(agreement, module, data=Lazy(), folder=tmp_path / "a") as clients["a"]:
        assert drive(coordinator, clients)["a"].done


def test_an_item_that_changes_later_counts_as_absent_under_privacy(uncached, caplog):
    module, data = nn.Linear(4, 1), Lazy(12)
    agreement = Agreement.draft(module, MEMBERS, **PRIVATE)
    changed = client(agreement, module, data=data)._learner
    without = client(agreement, module, data=[data[index] for index in range(1, 12)])._learner
    data.shifts[0] = 1
    np.testing.assert_allclose(changed.contribute(), without.contribute(), rtol=1e-12)
    assert "item 0 of the data has changed" in caplog.text


def test_a_file_that_is_damaged_later_counts_as_absent_under_privacy(uncached, tmp_path):
    class Archives(Lazy):
        def __getitem__(self, index):
            return np.load(io.BytesIO(files[index]))  # An archive reads each array when it is asked for.

    for index in range(6):
        np.savez(tmp_path / f"{index}.npz", **dict(zip("xy", Lazy()[index], strict=True)))
    module, files = nn.Linear(4, 1), [path.read_bytes() for path in sorted(tmp_path.iterdir())]
    agreement = Agreement.draft(module, MEMBERS, **PRIVATE)
    damaged = client(agreement, module, data=Archives())._learner
    without = client(agreement, module, data=[Lazy()[index] for index in range(1, 6)])._learner
    files[0] = files[0].replace(Lazy()[0][0].tobytes(), bytes(160))
    np.testing.assert_allclose(damaged.contribute(), without.contribute(), rtol=1e-12)
