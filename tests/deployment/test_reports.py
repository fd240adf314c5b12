"""What the coordinator says while it runs, over a link that calls the sites directly."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from deployments import Deployment

from securefed.deployment import journal, orchestrator
from securefed.deployment.journal import Journal, Status
from securefed.deployment.status import status
from securefed.dp.accounting import epsilon
from securefed.protocol import messages
from securefed.protocol.messages import NOTHING, SETUP
from securefed.protocol.transcript import Transcript


class Paused(Exception):
    pass


class Link:
    """Each call takes a second on the clock. `answer(name, request)` gives None for a site that is away."""

    def __init__(self, clock, answer, seconds=200):
        self.clock, self.answer, self.end = clock, answer, clock.now + seconds
        self.requests, self.announced, self.busy = {}, set(), set()

    def offer(self, requests):
        self.requests = {name: request for name, request in (self.requests | requests).items() if request}

    def is_asked(self, name):
        return name in self.requests

    def collect(self, timeout):
        self.clock.now += 1
        if self.clock.now > self.end:
            raise Paused
        for name, request in self.requests.items():
            if reply := self.answer(name, request):
                del self.requests[name]
                return [(name, reply)]
        return []

    def connected(self):
        return set(self.requests)

    def transferring(self):
        return self.busy

    def announce(self, stopped):
        self.announced = set(stopped)

    def release(self, name):
        pass


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    time = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now, sleep=lambda _: None)
    for module in (orchestrator, journal):
        monkeypatch.setattr(module, "time", time)
    return clock


@pytest.fixture
def run(tmp_path, clock):
    """A deployment, and its open sites."""
    with ExitStack() as stack:

        def run(**options):
            deployment = Deployment(tmp_path, **options)
            sites = {name: stack.enter_context(deployment.open_site(name)) for name in deployment.names}
            return deployment, sites

        yield run


def serve(deployment, link, patience=60):
    """All that was said until the run ended or the link's time was up."""
    said = []
    with deployment.open_coordinator(said.append) as hub:
        link.coordinator = hub.coordinator
        try:
            hub.run(link, patience)
        except Paused:
            said.append("".join(status(deployment.folder("hub"))))
    return said


def signed(site, kind, run, head=NOTHING):
    return b"".join(messages.sign_reply(site.identity, kind, SETUP, run, head, NOTHING, {}, b""))


def test_one_slow_report_does_not_put_off_the_next(tmp_path, clock):
    def slow():
        clock.now += 30
        return "Round 1."

    reports = Journal(tmp_path, Status(site=None, fingerprint=""), lambda _: None)
    reports.report(slow)
    reports.report(pytest.fail)  # the run gets time of its own in between
    clock.now += 2
    reports.report(lambda: "Round 2.")
    assert Status.read(tmp_path).text == "Round 2."


def test_the_budget_follows_the_run_without_reading_the_transcript_again(run, clock, monkeypatch):
    deployment, sites = run(epsilon=3, rounds=6)
    reads, entries = [], Transcript.entries
    monkeypatch.setattr(Transcript, "entries", lambda *a, **k: reads.append(a) or entries(*a, **k))

    def answer(name, request):
        reply = sites[name].handle(request)
        if sites[name].client.round == 3 and name == "plant-0":
            return None
        return reply

    said = serve(deployment, Link(clock, answer, seconds=30))
    charges = sites["plant-1"].client.charges
    assert len(charges) == 4
    paused = f"Round 4, epsilon {epsilon(charges, 1e-5):.3g} of 3 spent. Waiting: 'plant-0' is connected"
    assert paused in said[-1]
    said = serve(deployment, Link(clock, lambda name, request: sites[name].handle(request)))
    assert said[-1] == "Finished after 6 rounds, epsilon 3 of 3 spent."
    assert len(reads) == 2  # once for each start


def test_a_site_that_is_always_in_a_transfer_is_not_waited_for_without_end(run, clock):
    deployment, sites = run(sites=4, epsilon=3, dropouts=1, rounds=1)

    def answer(name, request):
        return None if name == "plant-0" and sites[name].client.run else sites[name].handle(request)

    link = Link(clock, answer)
    link.busy = {"plant-0"}
    assert "Finished after 1 rounds" in serve(deployment, link, patience=5)[-1]


@pytest.mark.parametrize(
    ("kind", "names_the_run", "words"),
    [
        ("stop", True, "'plant-0' has lost its run folder."),
        ("hello", False, "'plant-0' has lost its run folder."),
        ("stop", False, "'plant-0' has stopped, and only that site knows why."),
    ],
)
def test_a_stopped_member_is_named_until_it_answers_again(run, clock, kind, names_the_run, words):
    deployment, sites = run(features="wear", intervals=False)
    site = sites["plant-0"]

    def answer(name, request):
        if name != "plant-0" or site.client.round < 1:
            return sites[name].handle(request)
        if kind == "hello":
            return signed(site, kind, site.client.manifest.digest, head=b"fresh nonce".ljust(32))
        return signed(site, kind, site.client.run if names_the_run else NOTHING)

    link = Link(clock, answer, seconds=30)
    text = serve(deployment, link)[-1]
    assert f"{words} The run cannot go on without it (dropouts = 0)." in text
    assert "restore nothing from a backup" in text
    assert "goes on by itself" not in text
    assert link.announced == {"plant-0"}
    assert words in serve(deployment, Link(clock, lambda *_: None, seconds=5))[0]  # after a restart

    link = Link(clock, lambda name, request: sites[name].handle(request))
    assert serve(deployment, link)[-1] == "Finished after 4 rounds, no differential privacy."
    assert link.announced == set()


def test_a_member_cannot_have_another_named_as_stopped_with_an_old_stop(run, clock):
    deployment, sites = run()
    stop = signed(sites["plant-1"], "stop", b"another run".ljust(32))

    def answer(name, request):
        return stop if name == "plant-0" and sites[name].client.run else sites[name].handle(request)

    link = Link(clock, answer, seconds=30)
    assert "lost" not in serve(deployment, link)[-1]
    assert link.announced == set()


@pytest.mark.parametrize("lost", [1, 2])
def test_the_plans_dropouts_decide_whether_the_run_goes_on(run, clock, lost):
    deployment, sites = run(sites=4, epsilon=3, dropouts=1, rounds=2)
    gone = deployment.names[:lost]

    def answer(name, request):
        site = sites[name]
        return (
            signed(site, "stop", site.client.run)
            if name in gone and site.client.run
            else site.handle(request)
        )

    link = Link(clock, answer)
    said = serve(deployment, link, patience=5)
    if lost == 1:
        assert "lost its run folder. The run can go on without it (dropouts = 1)." in "".join(said)
        assert said[-1].startswith("Finished after 2 rounds, epsilon 3 of 3 spent. 'plant-0' has lost")
    else:
        assert "The run cannot go on without them (dropouts = 1)." in said[-1]
        assert link.announced == set(gone)


def test_a_round_that_has_used_up_its_dropouts_needs_every_survivor(run, clock):
    deployment, sites = run(sites=4, epsilon=3, dropouts=1, rounds=2)

    def answer(name, request):
        site, stage = sites[name], link.coordinator.stage
        if (name, stage) == ("plant-0", "upload"):
            return None
        if (name, stage) == ("plant-1", "confirm"):
            return signed(site, "stop", site.client.run)
        return site.handle(request)

    link = Link(clock, answer, seconds=60)
    assert "The run cannot go on without it (dropouts = 1)." in serve(deployment, link, patience=5)[-1]
