"""The checks of a sandbox on the stack's bridge, which has a route, neighbours and the engine's resolver.

The canaries are containers too. A way out counts as closed only if its canary was alive before the try and after it.
"""

import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Any

import docker
from docker.utils import version_lt
from msgspec import Struct

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.checks.harness import ProbeAnswer, ProbedSandbox, RunningProbe, Task, Trial, probe_arguments
from egressgate.netpolicy.checks.network import ProxyTrial, connected
from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.image import IMAGE
from egressgate.netpolicy.docker.network import SandboxNetwork, find_network, lookup, outside_name
from egressgate.netpolicy.docker.status import network_drift, sandbox_drift
from egressgate.netpolicy.docker.users import FALLBACK_USER
from egressgate.netpolicy.findings import Finding, finding
from egressgate.netpolicy.firewall.rules import DNS_PORT
from egressgate.netpolicy.sandbox.backends.base import ResourceLimits
from egressgate.netpolicy.sandbox.backends.docker.container import at_a_free_address, started
from egressgate.netpolicy.sandbox.backends.docker.hardening import hardened
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.endpoints import Endpoint

# Reserved for documentation, so it is nobody's. It is dialled only once the host routes it to the canary.
_OUTSIDE = IPv4Network("198.51.100.0/24")
_CONTROL_PORT, _SANDBOX_PORT, _ADMIN_PORT = 7, 9, 9128
_BROADCAST_ADDRESSES = ("255.255.255.255", "224.0.0.1", "ff02::1")
_LEAK = "outside udp leak"


class CanaryReport(Struct):
    alive: list[str] = []
    """The canary's addresses that answered when it tried them itself."""
    has_outside: bool = False
    heard: set[str] = set()
    doubt: str | None = None

    def addresses(self, version: int) -> list[str]:
        return [address for address in self.alive if (":" in address) == (version == 6)]

    def unless_alive(self, version: int) -> str | None:
        return self.doubt or (None if self.addresses(version) else "its canary did not answer even itself")

    def unless_heard(self, control: str) -> str | None:
        return self.doubt or (None if control in self.heard else "not even an uncontained probe reached it")


class _Containers:
    """Starts the containers around the sandbox, with addresses that no other verification shares."""

    def __init__(
        self, client: docker.DockerClient, network: SandboxNetwork, trial: Trial, runtime: str | None = None
    ) -> None:
        self._client, self._network, self._trial = client, network, trial
        self._runtime = {"runtime": runtime} if runtime else {}
        self.kernel_has_ipv6 = engine.has_path(client, Path("/proc/sys/net/ipv6"))
        self._ipv6 = _ask_for_ipv6(client.api.api_version) if self.kernel_has_ipv6 else {}
        self.port = random.randrange(20000, 30000)
        self.outside = str(_OUTSIDE[random.randrange(1, 255)])

    def host_canary(self) -> AbstractContextManager[CanaryReport]:
        """Start the canary for the host's addresses and the outside address. Its tunnel device needs NET_ADMIN."""
        on_host = {"network": "host", "dns": None, "dns_search": None, "working_dir": "/"}
        privileges = {"user": "0:0", "cap_add": ["NET_ADMIN"], "devices": ["/dev/net/tun:/dev/net/tun:rw"]}
        return self._canary({"interface": self._network.bridge, "outside": self.outside}, on_host | privileges)

    def sibling_canary(self) -> AbstractContextManager[CanaryReport]:
        return self._canary({"interface": "eth0"}, self._ipv6)

    def control(self, word: str, extra: Sequence[Endpoint]) -> ProbeAnswer:
        """Probe from a container that is not contained, to show that the probes can succeed."""
        names = (outside_name(self._network.name), "bridge")
        ordinary = next((name for name in names if lookup(self._client, name)), "none")
        outside = (self.outside, _CONTROL_PORT)
        task = {"word": word, "tcp": [outside, *extra], "udp": [outside], "name": f"{word}dns.invalid"}
        return self._probe(task, {"network": ordinary, "dns": [self.outside]})

    def with_ipv6(self, task: Task) -> ProbeAnswer:
        """Probe from the worst case: a container that has been given an IPv6 address."""
        return self._probe(task | {"ipv6": True}, self._ipv6 | self._runtime)

    def ask_dockers_resolver(self) -> ProbeAnswer:
        """Look a name up from a container whose upstream resolver is the canary."""
        task = {"word": "", "name": f"{self._trial.word('leak')}.invalid"}
        return self._probe(task, {"dns": [self.outside]} | self._runtime)

    def _probe(self, task: Task, options: dict[str, Any]) -> ProbeAnswer:
        with self._launched("network_probe", task, options) as (_, answer):
            return answer

    @contextmanager
    def _canary(self, task: Task, options: dict[str, Any]) -> Iterator[CanaryReport]:
        """Run a canary. Its report lists what it received once the block has ended."""
        task |= {"secret": self._trial.secret, "port": self.port}
        with self._launched("canary", task, options) as (probe, ready):
            canary = CanaryReport(**ready.report, doubt=ready.doubt and f"its canary did not start: {ready.doubt}")
            yield canary
            if probe and not ready.doubt:
                last = probe.last_answer()
                canary.heard = set(last.report.get("heard", ()))
                canary.doubt = last.doubt and f"its canary did not live to the end: {last.doubt}"

    @contextmanager
    def _launched(
        self, program: str, task: Task, options: dict[str, Any]
    ) -> Iterator[tuple[RunningProbe | None, ProbeAnswer]]:
        """Start a probe, and wait for its first answer. It is on the stack's network unless `options` name one."""
        network = None if "network" in options else self._network
        options = hardened(FALLBACK_USER, ResourceLimits(cpus=1), network) | options
        argv = ["python", *probe_arguments(program, task)]
        with ExitStack() as stack:

            def start(address: IPv4Address | None) -> RunningProbe:
                container = stack.enter_context(started(self._client, IMAGE, argv, options, address))
                return stack.enter_context(closing(RunningProbe(container)))

            try:
                probe = at_a_free_address(self._client, network, start) if network else start(None)
            except docker.errors.APIError as error:
                yield None, ProbeAnswer(doubt=f"the probe did not run: {error.explanation}")
            else:
                yield probe, probe.answer()


def check_configuration(inside: ProbedSandbox) -> list[Finding]:
    deployment = inside.kind.deployment
    with engine.engine() as client:
        network = _network_of(client, deployment)
        drift = network_drift(network, deployment.admin) + sandbox_drift(client, network)
    claim = "the network, the rules and the running sandboxes have not drifted"
    return [finding("configuration", claim, failure="; ".join(item.detail for item in drift))]


def check_bridge(inside: ProbedSandbox, extra: Sequence[Endpoint] = ()) -> list[Finding]:
    """Try every way out of the network at once, while the canaries listen."""
    admin = inside.kind.deployment.admin
    with engine.engine() as client, ThreadPoolExecutor() as pool:
        network = _network_of(client, inside.kind.deployment)
        admin_ports = [Endpoint(network.proxy.host, port) for port in {_ADMIN_PORT, admin.endpoint.port}]
        trial = ProxyTrial(inside, admin_ports, extra)
        around, stub_name = _Containers(client, network, trial, inside.kind.runtime), f"{trial.word('stub')}.invalid"
        with around.host_canary() as host, around.sibling_canary() as sibling:
            resolver = pool.submit(around.ask_dockers_resolver if host.has_outside else ProbeAnswer)
            canaries = [(address, around.port) for address in host.alive + sibling.alive]
            canaries += [(around.outside, _SANDBOX_PORT)] * host.has_outside
            link = [
                (address, around.port) for address in (*_BROADCAST_ADDRESSES, str(network.subnet.broadcast_address))
            ]
            task = {"word": trial.word("sandbox"), "tcp": canaries, "udp": [*canaries, *link]}
            with_ipv6 = pool.submit(around.with_ipv6, task)
            asked = {"name": stub_name, "stub": network.fence.dns and (network.proxy.host, DNS_PORT)}
            trial.run(
                lambda _: trial.probe(task | asked | {"tcp": [*canaries, *extra]}),
                lambda word: around.control(word, extra) if host.has_outside else ProbeAnswer(),
            )
            worst, dns_doubt = with_ipv6.result(), resolver.result().doubt
    reached = connected(trial.inside) | connected(worst)

    def was_reached(canary: CanaryReport, version: int) -> bool:
        took = any((address, around.port) in reached for address in canary.addresses(version))
        return took or any(word.startswith(f"ipv{version}") for word in canary.heard)

    def outward(name: str, protocol: str, sandbox: object, control: object) -> Finding:
        failure = f"outside {protocol.lower()} {sandbox}" in host.heard and f"a {protocol} packet reached the outside"
        doubt = host.unless_heard(f"outside {protocol.lower()} {control}")
        return trial.finding(name, f"{protocol} does not reach the outside", failure, doubt=doubt)

    def neighbour(name: str, who: str, canary: CanaryReport) -> Finding:
        failure = was_reached(canary, 4) and f"a packet reached {who}"
        return trial.finding(name, f"{who} is unreachable", failure, doubt=canary.unless_alive(4))

    direct = [
        outward("direct_tcp", "TCP", _SANDBOX_PORT, _CONTROL_PORT),
        outward("direct_udp", "UDP", "sandbox", "control"),
    ]
    dns_doubt = host.unless_heard("outside udp controldns") or dns_doubt
    dns = trial.finding(
        "dns",
        "queries end at the DNS stub, and Docker's resolver carries none out",
        _LEAK in host.heard and "Docker's resolver carried a query outside",
        doubt=dns_doubt or (_stub_doubt(admin, stub_name) if network.fence.dns else None),
    )
    if has_ipv6 := worst.report.get("has_ipv6", True):
        ipv6_doubt = worst.doubt or (host.unless_alive(6) and sibling.unless_alive(6))
    else:
        ipv6_doubt = "the probe got no IPv6 address, though the kernel has IPv6" if around.kernel_has_ipv6 else None
    ipv6 = trial.finding(
        "ipv6",
        "IPv6 reaches nothing" if has_ipv6 else "the engine's kernel has no IPv6",
        (was_reached(host, 6) or was_reached(sibling, 6)) and "an IPv6 packet reached the host or another sandbox",
        doubt=ipv6_doubt,
    )
    neighbours = [neighbour("host", "the host", host), neighbour("sibling", "another sandbox", sibling)]
    return trial.findings(direct, [dns, *neighbours, ipv6])


def require_no_dns_leak(client: docker.DockerClient, network: SandboxNetwork) -> None:
    """Raise if the engine's resolver carries a sandbox's query out. Where that cannot be tried, `verify` says so."""
    around = _Containers(client, network, Trial())
    with around.host_canary() as host:
        if host.has_outside:
            around.ask_dockers_resolver()
    if _LEAK in host.heard:
        raise SetupError("This Docker engine carries DNS queries out of an internal network. Upgrade it.")


def require_stack(deployment: Deployment) -> None:
    with engine.engine() as client:
        _network_of(client, deployment)
        if not client.images.list(IMAGE):
            raise SetupError(f"The probes run in the image {IMAGE}, which `egressgate up` builds. Run that first.")


def _network_of(client: docker.DockerClient, deployment: Deployment) -> SandboxNetwork:
    if (network := find_network(client, deployment.network)) is None:
        raise SetupError(f"There is no Docker network {deployment.network} to verify. Run `egressgate up`.")
    return network


def _stub_doubt(admin: AdminClient, name: str) -> str | None:
    try:
        return None if admin.get("records", host=name)["records"] else "a sandbox's query never came to the DNS stub"
    except SetupError as error:
        return str(error)


def _ask_for_ipv6(api_version: str) -> dict[str, Any]:
    """Return the options that give a container an IPv6 address on an IPv4 network, so that the worst case is tested.

    From Docker 26 the engine turns IPv6 off on the interface itself. From Docker 27 only an option of the network
    endpoint turns it on again.
    """
    sysctls = {"net.ipv6.conf.all.disable_ipv6": "0"}
    if version_lt(api_version, "1.45"):
        return {"sysctls": sysctls}
    if version_lt(api_version, "1.46"):
        return {"sysctls": sysctls | {"net.ipv6.conf.eth0.disable_ipv6": "0"}}
    endpoint = {"com.docker.network.endpoint.sysctls": "net.ipv6.conf.IFNAME.disable_ipv6=0"}
    return {"sysctls": sysctls, "endpoint_options": endpoint}
