"""A running proxy, from its start to its end. The policy is loaded, and the log opened, before any port is."""

import asyncio
import ctypes
import gc
import logging
import resource
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from egressgate.proxy.access.approvals import Approvals, SharedApprovals
from egressgate.proxy.access.federation import Federation
from egressgate.proxy.access.issuers import agents_by_issuer
from egressgate.proxy.access.secrets.cache import KnownSecrets, SecretCache
from egressgate.proxy.access.store.shared import SharedStore
from egressgate.proxy.access.store.sqlite import SqliteDatabase
from egressgate.proxy.access.store.store import Store
from egressgate.proxy.access.store.tokens import key_of
from egressgate.proxy.access.store.writer import StoreWriter
from egressgate.proxy.addon import ca
from egressgate.proxy.admin import auth
from egressgate.proxy.admin.api import Api, Feed
from egressgate.proxy.admin.app import AdminServer, make_app
from egressgate.proxy.admin.console.routes import ConsoleRoutes
from egressgate.proxy.admin.people import People
from egressgate.proxy.admin.records import RecordRoutes
from egressgate.proxy.admin.tokens import handover_route
from egressgate.proxy.audit.chain import read_key
from egressgate.proxy.audit.index.searcher import Searcher
from egressgate.proxy.audit.log import AuditLog
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.output import LineWriter, flush_output, report_crash, unblock_stderr
from egressgate.proxy.common.state import FolderInUse, RuntimeInfo, StateDir, StateLock, read_token
from egressgate.proxy.common.text import plural
from egressgate.proxy.common.workers import Workers
from egressgate.proxy.gate.admission import Services
from egressgate.proxy.gate.connection import Connections
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.judge import Judge
from egressgate.proxy.gate.ledger import Ledger
from egressgate.proxy.gate.local_addresses import LocalAddresses
from egressgate.proxy.gate.recorder import Recorder
from egressgate.proxy.gate.revalidation import Revalidator
from egressgate.proxy.gate.token_exchange import TokenExchange
from egressgate.proxy.http.server import AddonsFor, HttpServer
from egressgate.proxy.http.tls import Tls
from egressgate.proxy.listeners.acceptor import Acceptor
from egressgate.proxy.listeners.handover import Handovers
from egressgate.proxy.listeners.proxy_port import ProxyListener
from egressgate.proxy.listeners.transparent import TransparentListener, TransparentPorts
from egressgate.proxy.net.client import OutboundClient
from egressgate.proxy.net.endpoints import Endpoint, bind
from egressgate.proxy.net.resolver import HostsFile, Resolver
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import parse_address
from egressgate.proxy.policy.needs import needs_of
from egressgate.proxy.policy.terms import Mode
from egressgate.proxy.policy.vetting import NetworkContext
from egressgate.proxy.server.exports import Exports
from egressgate.proxy.server.loaded_files import LoadedFiles
from egressgate.proxy.server.outbound import outbound_of
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.telemetry.drops import Dropped
from egressgate.proxy.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

_BUSY = 0.1
"""Seconds of CPU in one second."""


class HostingProxy(Struct, frozen=True):
    """What stock mitmproxy provides, when it hosts the server."""

    ca: bytes
    make_tls: Callable[[Path], Tls]
    """It is given the file of the origins' roots."""
    addons_for: AddonsFor | None = None


class Server:
    """Everything but the client port."""

    def __init__(self, settings: Settings, host: HostingProxy | None = None) -> None:
        self._settings = settings
        self._files = LoadedFiles(settings)

        self.state = StateDir(settings.state_dir)
        self.state.create()
        self._lock = StateLock(self.state.path)
        token = read_token(settings.admin_token_file) if settings.admin_token_file else self.state.ensure_admin_token()
        roots = ca.write_origin_roots(self.state, settings.origin_ca)
        if host is None:
            authority = ca.ensure_authority(self.state, settings.ca_key_file)
            host = HostingProxy(authority.pem, partial(Tls, authority.leaf_for))
        bundle = ca.write_bundle(self.state, host.ca)
        tls = host.make_tls(roots)

        metrics = Metrics()
        dropped = metrics.drops.counter
        unblock_stderr(dropped(Dropped.LOG_LINE))
        self._feed = Feed(dropped(Dropped.LIVE_FEED))
        self._mirror = LineWriter(1, dropped(Dropped.AUDIT_STDOUT)) if settings.audit_stdout else None
        log = AuditLog(
            settings.audit_path,
            instance=settings.instance_name,
            max_size=settings.audit_max_size,
            keep=settings.audit_keep,
            key=read_key(settings.audit_key_file),
        )
        log.listeners.append(self._feed.offer)
        if mirror := self._mirror:
            log.listeners.append(lambda record, line: mirror.write(line))
        recorder = Recorder(log, metrics, paths=settings.audit_paths, refusal_burst=settings.audit_refusal_burst)

        self._hosts = HostsFile(settings.hosts_file)
        resolver = Resolver(settings.resolver, self._hosts, settings.dns_timeout)
        outbound = outbound_of(settings, resolver)
        self.gate = gate = make_gate(settings, self._files, self._lock, recorder, resolver, outbound)
        self._federation = Federation(self._files.issuers.current, outbound)
        people = People(self._federation)
        self._searcher = Searcher(log.path, self.state.index, recorder.write_counts_of)
        self._exports = Exports(settings, log, gate, outbound)
        http = HttpServer(gate, tls, host.addons_for)
        proxy_port = ProxyListener(gate, http, TokenExchange(self._federation, gate.services.judge, recorder).trade)
        self.acceptor = Acceptor(gate, proxy_port)
        self._handovers = Handovers(gate, proxy_port, self.state.path)
        self._transparent = TransparentPorts(
            gate, TransparentListener(gate, http, lambda port: gate.policy.forwards.get(port))
        )
        records = RecordRoutes(self._searcher, settings.instance_name, has_replicas=gate.store.shared)
        console = ConsoleRoutes(gate, records)
        origin_roots = roots.read_text() if settings.origin_ca else None
        api = Api(
            {key_of(self.state.ensure_guard_token()): auth.GUARD, key_of(token): auth.ROOT},
            self.gate,
            self._files,
            self._feed,
            lambda agent: needs_of(self.gate.policy, agent, bundle, origin_roots),
            lambda: self._transparent.endpoints,
            people,
            [*console.routes, *records.routes, handover_route(gate, self._handovers.expect)],
        )
        self._app = make_app(api, people, gate, settings.admin_host)

    def start(self, listening: list[Endpoint]) -> None:
        """Open the admin port and start the background work. `listening` is where clients connect."""
        _raise_descriptor_limit()
        listener = bind(self._settings.admin, "--admin")
        admin = Endpoint(*listener.getsockname()[:2])
        for endpoint in (*listening, admin):
            self.gate.services.local_addresses.listening_on(endpoint)
        self._open_transparent_ports(listening)
        dns = self._serve_dns(self._settings.dns_listen) if self._settings.dns_listen else None
        self._admin = AdminServer(self._app, listener)
        self._files.describe()  # Now and then again, since it can follow a renamed folder only if it has seen it.
        store = self.gate.store
        chores = (
            *self._files.watch(self.gate, self._federation, self._transparent.follow),
            self._searcher.index_when_needed(),
            _every(0.25, self.gate.revalidator.check_expiries),
            _every(0.25, partial(self._hold_state_folder, Workers("the state folder's lock"))),
            _every(0.1 if store.shared else 1, store.try_to_save),
            _every(1, self.gate.tick),
            _every(1, partial(Workers("the hosts file").run, self._hosts.refresh)),
            _every(1, partial(Workers("the governing files").run, self._files.describe)),
            _every(1, self.gate.metrics.drops.log),
            _every(1, Heap().tick),
            _every(10, lambda: store.sweep(time.time())),
        )
        self._chores = [asyncio.create_task(chore) for chore in chores]
        self._exports.start()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._files.reload)
        log = self._settings.audit_log
        elsewhere = str(log.absolute()) if log else None
        self.state.announce(RuntimeInfo(str(listening[0]), str(admin), elsewhere, dns, store.shared))

        logger.info("Policy    %s: %s", self._settings.policy, self.gate.policy)
        logger.info("Audit log %s (watch it with `egressgate audit tail --follow`)", self._settings.audit_path)
        logger.info("Console   http://%s/ (`egressgate console` prints a link that signs you in)", admin)
        logger.info("Metrics   http://%s/metrics", admin)
        logger.info("Listening http://%s (set it as HTTPS_PROXY)", listening[0])
        if doors := self._transparent.endpoints:
            logger.info("Direct    %s (for clients that know no proxy)", ", ".join(map(str, doors)))
        if self._settings.upstream:
            logger.info(
                "Upstream  %s (it resolves names, so it must guard addresses)", self._settings.upstream.destination
            )
        for halted, halt in self.gate.store.halts.items():
            logger.warning("Halted: %s, by %s. To end it: %s", halted, halt.actor, halted.lift_command)
        if self.gate.policy.mode is Mode.REPORT:
            logger.warning("Report mode: names that no rule mentions are let through, and recorded as would_deny.")
        elif reporting := [team.name for team in self.gate.policy.teams.values() if team.mode is Mode.REPORT]:
            logger.warning("Teams in report mode, whose agents may reach unlisted names: %s.", ", ".join(reporting))

    async def drain(self, timeout: float) -> None:
        self.gate.connections.leaving = True
        if timeout and self._settings.drain_delay:  # Until the load balancer has seen that /readyz fails.
            await asyncio.sleep(self._settings.drain_delay)
        self._transparent.close()
        self._handovers.close()
        await self.acceptor.stop()
        if timeout and (count := len(self.gate.connections)):
            logger.info("Waiting up to %g s for %s.", timeout, plural(count, "open connection"))
        await self.gate.connections.drain(timeout)

    def finish(self) -> None:
        """Cut what is still open and complete the record."""
        for connection in self.gate.connections:
            connection.cut(Reason.SHUTDOWN)
            self.gate.leave(connection)
        self.gate.recorder.close()
        self.gate.store.writer.save_last()
        self.gate.services.secrets.close()
        self._feed.close()
        self._searcher.stop()
        self._exports.close()
        self.gate.metrics.drops.log(last=True)
        if self._mirror:
            self._mirror.close()

    async def close(self) -> None:
        await self.drain(0)
        self.finish()
        await self._exports.flush()
        for chore in self._chores:
            chore.cancel()
        await self._admin.stop()
        await self.gate.services.resolver.close()

    def _open_transparent_ports(self, listening: list[Endpoint]) -> None:
        direct, dns, upstream = self._settings.direct, self._settings.dns_listen, self._settings.upstream
        if upstream and str(upstream.destination) in map(str, listening):
            raise SetupError("--upstream is this proxy's own address. Give the corporate proxy's.")
        if direct is None and dns and dns.port == 53 and not parse_address(dns.host).is_unspecified:
            try:
                self._transparent.open_web(parse_address(dns.host))
            except SetupError as error:  # It was not asked for, so it must not stop the proxy.
                logger.warning("%s Until then, only clients that use the proxy get through.", error)
        elif direct and direct != "off":
            self._transparent.open_web(direct)
        self._transparent.open_forwards(listening[0].host)

    def _serve_dns(self, endpoint: Endpoint) -> str:
        from egressgate.proxy.listeners.dns import DnsStub  # A proxy with no stub starts without dnspython.

        stub, tcp = DnsStub(self.gate, self._transparent.address), bind(endpoint, "--dns-listen")
        endpoint = Endpoint(*tcp.getsockname()[:2])
        stub.listen(bind(endpoint, "--dns-listen", socket.SOCK_DGRAM))
        Acceptor(self.gate, stub.over_tcp).listen(tcp)
        self.gate.services.local_addresses.listening_on(endpoint)
        return str(endpoint)

    async def _hold_state_folder(self, thread: Workers) -> None:
        """If the folder was replaced and another proxy has taken it, commands go to that one, so this one stops."""
        try:
            await thread.run(self._lock.hold)
        except FolderInUse:
            logger.error("%s was replaced, and another proxy has taken it. Stopping.", self.state.path)
            signal.raise_signal(signal.SIGINT)
        except SetupError:
            pass  # The store says so, if it needs the folder.


async def _every(seconds: float, chore: Callable[[], Awaitable[object] | None]) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            if pending := chore():
                await pending
        except Exception as error:  # Expiry and idle limits must outlive a bug.
            report_crash(error)


async def serve(settings: Settings) -> None:
    """Run until SIGTERM, which drains, or SIGINT or a second SIGTERM, which do not."""
    # Every body is an async generator. The loop would keep a set of them, only to close those that are left at exit.
    sys.set_asyncgen_hooks(firstiter=None)
    try:
        await _serve(settings)
    finally:
        flush_output()


async def _serve(settings: Settings) -> None:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    server = Server(settings)
    listener = bind(settings.listen, "--listen")
    server.start([Endpoint(*listener.getsockname()[:2])])
    server.acceptor.listen(listener)

    if await signals.get() is signal.SIGTERM:
        waits = (server.drain(settings.drain_timeout), signals.get())
        _, unfinished = await asyncio.wait(map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED)
        for task in unfinished:
            task.cancel()
    await server.close()
    logger.info("Stopped.")


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def make_gate(
    settings: Settings,
    files: LoadedFiles,
    lock: StateLock,
    recorder: Recorder,
    resolver: Resolver,
    outbound: OutboundClient,
) -> Gate:
    context = NetworkContext(sandboxes=settings.sandbox_subnet, fake_addresses=settings.fake_ip_range)
    store, approvals = _open_store(settings, lock)
    approvals.listeners.append(
        lambda entry, action: recorder.write("approval", recorder.describe_approval(entry, action))
    )
    secrets = SecretCache(files.secrets.current, outbound)
    secrets.listeners.append(recorder.metrics.count_fetch)
    judge = Judge(files.policy_in_force, store, agents_by_issuer(files.issuers.current))
    services = Services(
        judge=judge,
        revalidator=Revalidator(judge, Connections(settings.max_client_connections, settings.max_connections)),
        recorder=recorder,
        approvals=approvals,
        secrets=secrets,
        resolver=resolver,
        local_addresses=LocalAddresses(resolver, settings.host_gateway, context),
        upstream=outbound.upstream,
        ledger=Ledger(settings.max_body, settings.max_held, settings.limits),
        known_secrets=KnownSecrets(secrets),
        advisories=files.advisories,
    )
    gate = Gate(services, settings.limits)
    if isinstance(store, SharedStore):
        store.on_worse = gate.revalidator.revalidate_all
    return gate


def _open_store(settings: Settings, lock: StateLock) -> tuple[Store, Approvals]:
    if settings.store_ca and not (settings.store and settings.store.url.startswith("rediss")):
        raise SetupError("--store-ca is for a rediss:// --store. Without the second s, nothing is encrypted.")
    limits = (settings.approval_timeout, settings.max_approvals)
    if settings.store is None:
        own = Store(StoreWriter(SqliteDatabase(StateDir(settings.state_dir).store, lock.hold)), settings.instance_name)
        return own, Approvals(own, *limits)

    # Redis's client would add a sixth to the start of every proxy.
    from egressgate.proxy.access.store.redis import RedisDatabase, hand_over_closings

    database = RedisDatabase(settings.store.url, settings.store.label, settings.store_ca)
    hand_over_closings(StateDir(settings.state_dir).store, database)
    shared = SharedStore(database)
    logger.info("Store     %s (shared, so nobody is known by address)", settings.store.label)
    return shared, SharedApprovals(shared, *limits)


class Heap:
    def __init__(self) -> None:
        gc.freeze()  # What is loaded by now stays for good, and need never be scanned again.
        gc.set_threshold(20_000)
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc keeps what was freed, unless it is asked.
        self._cpu = time.process_time()
        self._was_busy = False

    def tick(self) -> None:
        """Call once a second."""
        is_busy = time.process_time() - self._cpu > _BUSY
        if self._was_busy and not is_busy:
            gc.collect()
            if self._trim:
                self._trim(0)
        self._cpu, self._was_busy = time.process_time(), is_busy
