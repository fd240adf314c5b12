"""Seeded sequences of drops, replays, forks and restarts, against durable parties."""

import random
from contextlib import suppress

import numpy as np
import pytest
from summing import Sites, Summer, statement

from securefed.audit.drill_stage import edited, with_other_sum
from securefed.audit.inventory import take_inventory
from securefed.protocol import messages
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.refusals import Refusal
from securefed.protocol.transcript import Transcript

RULES = {
    "mask": ({}, 4),
    "ckks": ({"scheme": "ckks"}, 3),
    "dropouts": ({"dropouts": 2}, 6),
    "cohorts": ({"dropouts": 1, "cohorts": 2, "reveal": "coordinator"}, 9),
}


class Adversary:
    """Carries the messages in a random order, and keeps all that it has seen."""

    def __init__(self, folder, name, seed, monkeypatch):
        options, clients = RULES[name]
        self.chance, self.vectors, self.sent = random.Random(seed), {}, {}
        self.requests, self.replies = [], []
        contribute = Summer.contribute

        def recorded(learner):
            return self.vectors.setdefault((learner.seed, len(learner.totals)), contribute(learner))

        monkeypatch.setattr(Summer, "contribute", recorded)
        self.sites = Sites(folder, Aggregation(accept_exposure=True, **options), clients, rounds=4)

    def ask(self, name, request):
        reply = self.sites.clients[name].handle(request)
        if error := self.sites.clients[name].error:
            assert isinstance(error, Refusal)
            return None
        signed = statement(reply, self.sites.manifest)
        assert self.sent.setdefault(signed[:3], reply) == reply, "two messages of one kind in a round"
        self.requests.append((name, request))
        self.replies.append(reply)
        return reply

    def step(self):
        sites, chance, dice = self.sites, self.chance, self.chance.random()
        name, request = chance.choice(list(sites.coordinator.requests().items()))
        if dice < 0.05:
            sites.restart(chance.choice([None, *sites.clients]))
        elif dice < 0.25:
            sites.coordinator.move_on()  # drops whoever is missing
        elif dice < 0.35 and self.requests:
            self.ask(*chance.choice(self.requests[-20:]))
        elif dice < 0.45 and self.replies:
            with suppress(Refusal):
                sites.coordinator.receive(chance.choice(self.replies[-20:]))
        elif (reply := self.ask(name, request)) and dice > 0.55:  # or else the reply is lost
            sites.coordinator.receive(reply)

    def fork(self):
        """Show one client another sum, or other lists, than the rest."""
        name, request = self.chance.choice(list(self.sites.coordinator.requests().items()))
        fields = messages.read_frame(request).fields
        if lists := [key for key in ("dealers", "offered", "survivors") if fields.get(key)]:
            listed = list(fields[key := self.chance.choice(lists)])
            listed.remove(self.chance.choice(listed))
            request = edited(request, **{key: listed})
        elif fields.get("totals"):
            request = with_other_sum(request)
        if reply := self.ask(name, request):
            with suppress(Refusal):
                self.sites.coordinator.receive(reply)

    def check_totals(self):
        """Every sum that any learner has seen is the true one of the contributors that the run names."""
        for name in self.sites.clients:
            self.sites.restart(name)
        entries = Transcript(self.sites.folder / "coordinator").entries("total")
        truths = [sum(self.vectors[own, e.round] for own in e.fields["contributors"]) for e in entries]
        for learner in self.sites.learners.values():
            assert np.array_equal(learner.totals, truths[: len(learner.totals)])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", RULES)
def test_drops_replays_and_restarts_end_in_the_right_sums(name, seed, tmp_path, monkeypatch):
    adversary = Adversary(tmp_path, name, seed, monkeypatch)
    for _ in range(5000):
        if not adversary.sites.coordinator.missing:
            break
        adversary.step()
    adversary.check_totals()
    sites = adversary.sites
    assert {own for own, client in sites.clients.items() if not client.done} == {*sites.coordinator.left_out}
    checks = take_inventory(Transcript(tmp_path / "coordinator"), None, [], finished=True).checks
    assert {check.name for check in checks if check.status == "passed"} >= {
        "chain",
        "sums",
        "fields",
        "hiding",
    }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", RULES)
def test_forks_may_stop_a_run_but_give_no_wrong_sum_and_no_second_message(name, seed, tmp_path, monkeypatch):
    adversary, forks = Adversary(tmp_path, name, seed, monkeypatch), 0
    for _ in range(400):
        if not adversary.sites.coordinator.missing:
            break
        with suppress(Refusal):
            if adversary.sites.coordinator.round >= seed % 3 and adversary.chance.random() < 0.15:
                forks += 1
                adversary.fork()
            else:
                adversary.step()
    assert forks
    adversary.check_totals()
