"""A deployment's files on this machine, and its parties as real processes."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack

import safetensors.numpy
import tomli_w
from small_fleets import as_frame, make_federation

import securefed
from securefed.cli.main import execute
from securefed.deployment.keys import coordinator_key, site_key
from securefed.deployment.orchestrator import open_coordinator
from securefed.deployment.participant import open_site
from securefed.deployment.plan import find_run
from securefed.deployment.site import Site
from securefed.files import client_folder
from securefed.protocol.client import ProtocolClient
from securefed.protocol.coordinator import ProtocolCoordinator

DEADLINE = 300  # seconds; only a failing test waits this long


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Deployment:
    """A hub and sites with simulated fleets, each in its own folder under `root`."""

    def __init__(self, root, *, sites=3, allow=("no-dp",), cap=8.0, **options):
        self.root, self.address = root, f"127.0.0.1:{free_port()}"
        federation = make_federation(sizes=(8, 12, 10, 6)[:sites])
        self.names, self.plan = list(federation.fleets), root / "plan.toml"
        self.tables = federation.plan.model_dump(mode="json", exclude_unset=True)
        self.tables["coordinator"] = {"key": coordinator_key(root / "hub").public.text}
        for member, fleet in zip(self.tables["clients"], federation.fleets.values(), strict=True):
            name = member["name"]
            member |= {"train": f"{name}-train.csv", "test": f"{name}-test.csv"}
            as_frame(fleet.train).to_csv(root / member["train"], index=False)
            truth = [value for asset in fleet.test for value in asset.rul]
            as_frame(fleet.test).assign(rul=truth).to_csv(root / member["test"], index=False)
            data = {role: str(root / member[role]) for role in ("train", "test")}
            policy = {"allow": allow, "epsilon": cap}
            member["key"] = site_key(root / name, coordinator=self.address, data=data, policy=policy)[
                1
            ].public.text
        self.write_plan(**options)

    def write_plan(self, path=None, tables=None, **options):
        options = {"rounds": 3} | ({"assets": 40} if "epsilon" in options else {}) | options
        plan = securefed.Plan.parse(self.tables | (tables or {})).with_options(**options)
        (path := path or self.plan).write_text(
            tomli_w.dumps(plan.model_dump(mode="json", exclude_unset=True, exclude_none=True))
        )
        return path

    def folder(self, party):
        return find_run(self.plan, self.root / party, None)[1]

    def model(self, name):
        return safetensors.numpy.load_file(client_folder(self.folder(name), name) / "model.safetensors")

    def open_site(self, name, folder=None, **options):
        site, home = Site.locate(self.root / name)
        plan, folder = find_run(self.plan, home, folder)
        return open_site(plan, site, home, folder, say=lambda _: None, **options)

    def open_coordinator(self, say=lambda _: None):
        return open_coordinator(*find_run(self.plan, self.root / "hub", None), say)

    def run_here(self, exchanges=None, **options):
        """Real folders and ledgers, without a network. Gives each site's result if the run ends."""
        with ExitStack() as stack:
            sites = {name: stack.enter_context(self.open_site(name, **options)) for name in self.names}
            coordinator = stack.enter_context(self.open_coordinator()).coordinator
            for _ in range(exchanges or 1000):
                for name, request in coordinator.requests().items():
                    coordinator.receive(sites[name].handle(request))
            return {name: site.keep_results() for name, site in sites.items() if site.client.done}


class Party:
    """A securefed command in its own process, forked from a server that has done the slow imports once."""

    def __init__(self, log, *arguments, killed_in_round=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["securefed.deployment.serve", "securefed.deployment.join", "securefed.reports.run"]
        )
        self._log = log
        log.touch()
        self.process = context.Process(target=_command, args=(log, [*map(str, arguments)], killed_in_round))
        self.process.start()

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, words):
        wait_until(lambda: not self.process.is_alive() or words in self.output)
        assert words in self.output

    def ends_with(self, code):
        self.process.join(DEADLINE)
        assert self.process.exitcode == code, self.output

    def end(self):
        self.process.kill()
        self.process.join()


def _command(log, arguments, killed_in_round):
    sys.stdout = sys.stderr = log.open("a", buffering=1)

    def fatal(method):
        def call(party, message):
            answer = method(party, message)
            if killed_in_round and party.round >= killed_in_round:
                os.kill(os.getpid(), signal.SIGKILL)
            return answer

        return call

    ProtocolClient.handle, ProtocolCoordinator.receive = (
        fatal(ProtocolClient.handle),
        fatal(ProtocolCoordinator.receive),
    )
    sys.exit(execute(arguments))
