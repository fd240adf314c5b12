"""Kill sites and the coordinator at random points, and check that nothing is lost: python benchmarks/soak.py

Each party is a process with its real run folder and ledger, and gets its bytes over a pipe. A kill is a
SIGKILL at a seeded random call or return inside securefed: while the party opens its folder, handles a
message or writes its results. The party is then started again. The fleets are simulated.
"""

import argparse
import json
import os
import random
import signal
import sqlite3
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack, closing
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from deployments import Deployment
from small_fleets import same_tensors

import securefed
from securefed.deployment.journal import Status
from securefed.deployment.site import Site
from securefed.files import client_folder
from securefed.protocol.messages import STATEMENT_BYTES, read_statement
from securefed.protocol.transcript import Transcript

PACKAGE = str(Path(securefed.__file__).parent)
# Reading data and drawing figures take most of the calls and keep no state.
STATELESS = (f"{PACKAGE}/rul", f"{PACKAGE}/reports")
ROUNDS = 6
CASES = {
    "mask, fedper": {"strategy": "fedper"},
    "mask, dropouts, epsilon 3": {"sites": 4, "dropouts": 1, "epsilon": 3},
    "ckks": {"aggregation": "ckks"},
    "mask, epsilon 3": {"epsilon": 3},
    "mask, dropouts": {"sites": 4, "dropouts": 1, "accept_exposure": True},
    "mask, trees": {"model": "gbdt", "depth": 1},
}


def serve_calls(pipe, deployment, name):
    """Carry out the parent's calls, and die at the `fuse`-th event of one."""
    stack, party = ExitStack(), None
    while True:
        (action, arguments, fuse), events = pipe.recv(), 0

        def burn(frame, *_, fuse=fuse):
            nonlocal events
            file = frame.f_code.co_filename
            if file.startswith(PACKAGE) and not file.startswith(STATELESS) and (events := events + 1) == fuse:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.setprofile(burn)
        if action == "open" and name == "hub":
            party, answer = stack.enter_context(deployment.open_coordinator()).coordinator, None
        elif action == "open":
            party, answer = stack.enter_context(deployment.open_site(name)), None
        else:
            answer = getattr(party, action)(*arguments)
        sys.setprofile(None)
        pipe.send((None if action == "keep_results" else answer, events))


class Killed(Exception):
    pass


class Parties:
    def __init__(self, deployment, chance, lengths, kills, rate):
        self.deployment, self.chance, self.lengths, self.left = deployment, chance, lengths, kills
        self.rate, self.alive, self.kills = rate, {}, Counter()

    def call(self, name, action, *arguments):
        if name not in self.alive:
            pipe, theirs = get_context("fork").Pipe()
            process = get_context("fork").Process(target=serve_calls, args=(theirs, self.deployment, name))
            process.start()
            theirs.close()
            self.alive[name] = process, pipe
            self.call(name, "open")
        process, pipe = self.alive[name]
        kind = name == "hub", action
        # The fuse is drawn from the length of the last such call. One that is too long does not fire.
        is_hit = self.left > 0 and self.chance.random() < self.rate * (3 if action == "keep_results" else 1)
        pipe.send((action, arguments, self.chance.randint(1, self.lengths[kind] or 200) if is_hit else 0))
        try:
            answer, events = pipe.recv()
        except EOFError:
            process.join()
            assert process.exitcode == -signal.SIGKILL, f"{name} failed by itself"
            del self.alive[name]
            self.left -= 1
            self.kills["coordinator" if name == "hub" else "site"] += 1
            raise Killed from None
        self.lengths[kind] = events
        return answer

    def insist(self, name, action, *arguments):
        while True:
            try:
                return self.call(name, action, *arguments)
            except Killed:
                pass

    def end(self):
        for process, _ in self.alive.values():
            process.kill()
            process.join()


def run_with_kills(parties):
    """Every reply that ever left a site."""
    sent = set()
    while requests := parties.insist("hub", "requests"):
        try:
            for name, request in requests.items():
                sent.add(reply := parties.insist(name, "handle", request))
                parties.call("hub", "receive", reply)
        except Killed:
            pass
    for name in parties.deployment.names:
        parties.insist(name, "keep_results")
    return sent


def faults(deployment, sent, expected):
    transcript = Transcript(deployment.folder("hub") / "coordinator")
    statements = [read_statement(reply[:STATEMENT_BYTES], transcript.manifest) for reply in sent]
    versions = Counter((statement.sender, statement.round, statement.kind) for statement in statements)
    if max(versions.values()) > 1:
        yield "two different messages under one mask"
    if not transcript.verify().closed:
        yield "the transcript is not closed"
    for place, name in enumerate(deployment.names):
        reference = expected.predictors[name].learnt if expected else deployment.model(deployment.names[0])
        if not same_tensors(deployment.model(name), reference):
            yield f"{name} has another model"
        site, home = Site.locate(deployment.root / name)
        with closing(site.open_ledger(home)) as ledger:
            charged = sorted(entry.round for entry in ledger.entries())
        uploads = sorted(round for sender, round, kind in versions if (sender, kind) == (place, "upload"))
        if not expected and not charged == uploads == list(range(ROUNDS)):
            yield f"{name}'s ledger differs from its uploads"
        folder = deployment.folder(name)
        written = (folder / "report.html", client_folder(folder, name) / "ledger.json")
        if Status.read(folder).state != "finished" or not all(path.exists() for path in written):
            yield f"{name} lacks results"
    for path in deployment.root.rglob("*"):
        if path.name.startswith(".partial-"):
            yield f"{path.name} is half written"
        elif path.suffix == ".json":
            json.loads(path.read_text())
        elif path.suffix == ".sqlite":
            with closing(sqlite3.connect(path)) as db:
                if db.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
                    yield f"{path.name} is damaged"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--rate", type=float, default=0.15, help="the chance that a call is hit")
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args()
    warnings.filterwarnings("ignore", ".*too few for epsilon")
    import securefed.reports.run  # once, before the forks

    chance, lengths, kills, failed = random.Random(settings.seed), Counter(), 0, False
    print(f"{'run':28}{'site kills':>12}{'coordinator kills':>19}  outcome")
    for title, options in cycle(CASES.items()):
        if kills >= settings.kills:
            break
        with tempfile.TemporaryDirectory() as root:
            deployment = Deployment(Path(root), allow=("no-dp", "exposure"), rounds=ROUNDS, **options)
            simulated = securefed.run(deployment.plan)
            parties = Parties(deployment, chance, lengths, settings.kills - kills, settings.rate)
            try:
                sent = run_with_kills(parties)
            finally:
                parties.end()
            found = list(faults(deployment, sent, None if "epsilon" in options else simulated))
        kills, failed = kills + parties.kills.total(), failed or bool(found)
        good = "every upload charged once" if "epsilon" in options else "the in-process model, bit for bit"
        outcome = "; ".join(found) or good
        print(f"{title:28}{parties.kills['site']:12}{parties.kills['coordinator']:19}  {outcome}")
    print(f"{kills} kills, {'FAULTS' if failed else 'nothing lost'}")
    return failed


if __name__ == "__main__":
    sys.exit(main())
