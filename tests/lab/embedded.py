"""A real gate, listener and HTTP path in the test's own event loop.

The test holds the far end of each socket, so it plays both the client and the origins. They are socket pairs, which
deliver at once: after `settle`, the proxy has done all that it can do without a timer or a thread.
"""

import asyncio
import atexit
import socket
import ssl
import time
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop
import yaml

from egressgate.proxy.audit.log import AuditLog
from egressgate.proxy.common.state import StateDir, StateLock
from egressgate.proxy.gate.permit import State
from egressgate.proxy.gate.recorder import Recorder
from egressgate.proxy.http.server import HttpServer
from egressgate.proxy.http.tls import Leaf, Tls
from egressgate.proxy.listeners.acceptor import Acceptor
from egressgate.proxy.listeners.proxy_port import ProxyListener
from egressgate.proxy.net.endpoints import parse_endpoint
from egressgate.proxy.net.resolver import HostsFile, Resolver
from egressgate.proxy.server.loaded_files import LoadedFiles
from egressgate.proxy.server.outbound import outbound_of
from egressgate.proxy.server.server import make_gate
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.telemetry.metrics import Metrics
from tests.lab import wire
from tests.lab.dns import Dns
from tests.lab.origins import CA, server_context
from tests.lab.process import policy_text, rule
from tests.lab.waiting import PATIENCE

HOST, CLIENT = "a.test", "127.0.0.1"
_QUIET_TURNS = 12
_MOST_REMEMBERED = 10_000


@cache
def _runner():
    atexit.register((runner := asyncio.Runner(loop_factory=uvloop.new_event_loop)).close)
    return runner


def run(coroutine):
    """Run it in the one event loop that every embedded proxy uses."""
    return _runner().get_loop().run_until_complete(coroutine)


def inspected(port=443, host=HOST, **more):
    return rule(host, port, **{"inspect": True} | more)


class End:
    """The far end of one of the proxy's sockets."""

    def __init__(self, sock):
        self.socket, self.heard, self.has_ended = sock, b"", False
        self.is_reading = True
        self.unsent = b""
        sock.setblocking(False)

    def start_tls(self, context, **how):
        self.socket = context.wrap_socket(self.socket, do_handshake_on_connect=False, **how)

    def send(self, data):
        self.unsent += data
        self.move()

    def take(self):
        heard, self.heard = self.heard, b""
        return heard

    def close(self):
        self.socket.close()
        self.has_ended = True

    def move(self):
        """Send and receive what can be without a wait. Return whether there was any."""
        before = len(self.unsent), len(self.heard), self.has_ended
        with suppress(OSError):
            while self.unsent:
                self.unsent = self.unsent[self.socket.send(self.unsent[: 2**14]) :]
        try:
            while self.is_reading and not self.has_ended:
                data = self.socket.recv(2**18)
                self.heard, self.has_ended = self.heard + data, not data
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except OSError:
            self.has_ended = True
        return before != (len(self.unsent), len(self.heard), self.has_ended)


class Embedded:
    """Make it in a coroutine that `run` runs. Only the dial is replaced, so nothing can leave the process."""

    def __init__(self, allow, secret=None, **settings):
        """`secret` is the value of the secret `key`."""
        self._folder = TemporaryDirectory()
        folder = Path(self._folder.name)
        (folder / "key").write_text(secret or "")
        (folder / "secrets.yaml").write_text(
            yaml.safe_dump({"secrets": {"key": {"file": str(folder / "key")}} if secret else {}})
        )
        (folder / "hosts").write_text(f"127.0.0.1 {' '.join({HOST, *(each['host'] for each in allow)})}\n")
        CA.cert_pem.write_to_path(folder / "roots.pem")
        paths = {"policy": folder / "egress.yaml", "secrets": folder / "secrets.yaml", "state_dir": folder / "state"}
        self._settings = settings = Settings(**paths, **settings)
        files = self._load(allow)
        StateDir(settings.state_dir).create()

        self.log = AuditLog(settings.audit_path, instance="test", max_size=2**22, keep=1)
        self._records = deque(maxlen=_MOST_REMEMBERED)
        recorder = Recorder(self.log, Metrics(), paths=True, refusal_burst=2**30)
        self.log.listeners[:] = [lambda record, line: self._records.append(record)]  # So no client is ever slowed.
        self._dns = Dns()
        hosts = HostsFile(folder / "hosts")
        self._resolver = resolver = Resolver([parse_endpoint(self._dns.address)], hosts, settings.dns_timeout)
        lock, calls = StateLock(settings.state_dir), outbound_of(settings, resolver)
        self.gate = make_gate(settings, files, lock, recorder, resolver, calls)
        self.gate.dial = self._dial
        self._lists = asyncio.create_task(files.advisories.run())
        self._tls = Tls(_leaf_for, folder / "roots.pem")
        self._acceptor = Acceptor(self.gate, ProxyListener(self.gate, HttpServer(self.gate, self._tls), None))
        self.origins, self._clients, self._tasks = [], [], []

    def _load(self, allow):
        self._settings.policy.write_text(policy_text(allow))
        return LoadedFiles(self._settings)

    def reload(self, allow):
        self.gate.enforce(self._load(allow).policy_in_force)
        self.gate.services.advisories.use(self.gate.policy.allows)

    async def _dial(self, permit):
        assert permit.state is State.ALLOWED
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self.origins.append(origin := End(theirs))
        if permit.destination.port == 443:
            origin.start_tls(_origin_context(), server_side=True)
        return ours

    # Clients.

    def connect(self):
        ours, theirs = socket.socketpair()
        self._clients.append(client := End(theirs))
        self._tasks.append(asyncio.create_task(self._acceptor.serve(ours, CLIENT)))
        return client

    async def tunnel(self, port=80):
        client = self.connect()
        await self.send(client, wire.request(f"{HOST}:{port}", None, "CONNECT"))
        assert client.take().startswith(b"HTTP/1.1 200"), self.records()
        return client

    async def tls(self, version="http/1.1"):
        await self._tls.client_context(HOST)  # A thread makes these, and `settle` would not wait for it.
        await self._tls.origin_context(HOST, [version])
        client = await self.tunnel(443)
        client.start_tls(client_context(version), server_hostname=HOST)
        await self.until(lambda: client.socket.version())
        return client

    # Letting the proxy work.

    async def send(self, end, data):
        end.send(data)
        await self.settle()

    async def settle(self):
        quiet = 0
        while quiet < _QUIET_TURNS:
            await asyncio.sleep(0)
            quiet = 0 if sum(end.move() for end in (*self._clients, *self.origins)) else quiet + 1

    async def until(self, condition):
        """Wait for something that takes a timer or a thread."""
        deadline = time.monotonic() + PATIENCE
        await self.settle()
        while not condition():
            assert time.monotonic() < deadline, self.records()
            await asyncio.sleep(0.002)
            await self.settle()

    async def hang_up(self):
        """Close every far end, and check that the proxy then lets go of everything."""
        for end in (*self._clients, *self.origins):
            end.close()
        await self.until(lambda: all(task.done() for task in self._tasks))
        for task in self._tasks:
            task.result()
        assert (len(self.gate.connections), self.gate.services.ledger.held) == (0, 0)

    def forget(self):
        """Start afresh, after `hang_up`."""
        for each in (self.origins, self._clients, self._tasks, self._records):
            each.clear()

    async def close(self):
        await self.hang_up()
        self._lists.cancel()
        self.gate.recorder.close()
        self.log.close()
        await self._resolver.close()
        self._dns.close()
        self._folder.cleanup()

    # What it has done.

    @property
    def sent(self):
        """All that the origins have heard."""
        return b"".join(origin.heard for origin in self.origins)

    def records(self, event=None, **fields):
        wanted = fields | ({"event": event} if event else {})
        return [record for record in self._records if wanted.items() <= record.items()]

    @property
    def story(self):
        """The records about traffic, each as its verdict or its event, and its reason."""
        about_traffic = [record for record in self._records if "reason" in record]
        return [f"{record.get('verdict', record['event'])} {record['reason']}" for record in about_traffic]


@cache
def _leaf_for(host):
    leaf = CA.issue_cert(host)
    return Leaf(leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes())


@cache
def _origin_context():
    return server_context(HOST)


@cache
def client_context(version="http/1.1"):
    CA.configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    context.set_alpn_protocols([version])
    return context
