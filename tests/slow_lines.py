"""A slow line on loopback, and a whole run over Flower with each party in a thread."""

import math
import socket
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from deployments import free_port
from summing import Sites

from securefed.crypto.identity import Identity
from securefed.deployment.journal import Journal, Status
from securefed.deployment.orchestrator import Orchestrator
from securefed.transport.flower.superlink import superlink
from securefed.transport.flower.supernode import Connection, Released


class Line:
    """A proxy to `address` whose connections share `rate` bytes a second in each direction.

    A connection goes dead, without closing, once it has carried `dies_after` bytes in one direction.
    """

    def __init__(self, address, rate, dies_after=math.inf):
        self.rate, self.dies_after, self.carried = rate, dies_after, {"up": 0, "down": 0}
        self._port, self._sockets = int(address.split(":")[1]), []
        self._free_at, self._lock = {"up": 0.0, "down": 0.0}, threading.Lock()
        self._listener = self._socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for end in self._sockets:
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _socket(self):
        self._sockets.append(end := socket.socket())
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return end

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(site := self._listener.accept()[0])
                (hub := self._socket()).connect(("127.0.0.1", self._port))
                for way in ((site, hub, "up"), (hub, site, "down")):
                    threading.Thread(target=self._carry, args=way, daemon=True).start()

    def _carry(self, source, target, direction):
        carried = 0
        with suppress(OSError):
            while piece := source.recv(2**15):
                if (carried := carried + len(piece)) > self.dies_after:
                    return
                with self._lock:
                    due = max(self._free_at[direction], time.monotonic()) + len(piece) / self.rate
                    self._free_at[direction] = due
                    self.carried[direction] += len(piece)
                time.sleep(max(due - time.monotonic(), 0))
                target.sendall(piece)
            target.shutdown(socket.SHUT_WR)


@contextmanager
def open_hub(folder, roster):
    own, port = Identity.generate(), free_port()
    own.save(folder / "identity.pem")
    with superlink(roster, folder / "identity.pem", "127.0.0.1", port) as link:
        yield SimpleNamespace(link=link, key=own.public, address=f"127.0.0.1:{port}")


def run_with_a_slow_site(folder, rules, rate, patience, say=lambda _: None, **options):
    """The first site is behind a line of `rate` bytes a second. Gives the sites and that line."""
    sites = Sites(folder, rules, **options)
    roster = {name: own.public for name, own in sites.identities.items()}

    def take_part(name, address):
        with suppress(Released), Connection(address, sites.identities[name], hub.key) as connection:
            while True:
                connection.exchange(sites.clients[name].handle)

    with open_hub(folder, roster) as hub, Line(hub.address, rate) as line:
        for name in roster:
            address = line.address if name == "c0" else hub.address
            threading.Thread(target=take_part, args=(name, address), daemon=True).start()
        plan = SimpleNamespace(privacy=None, manifest=lambda: sites.manifest)
        journal = Journal(folder, Status(site=None, fingerprint=""), say)
        Orchestrator(plan, sites.coordinator, journal).run(hub.link, patience)
        while hub.link.connected() and sites.coordinator.done and not sites.coordinator.missing:
            time.sleep(0.05)
    return sites, line
