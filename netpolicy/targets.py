"""What the `net` commands act on: a Docker network with its bridge, or a bridge that Docker does not manage."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network

import docker

from egressgate.netpolicy.checks.bridge import require_no_dns_leak
from egressgate.netpolicy.docker import engine, installer, status
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.image import IMAGE
from egressgate.netpolicy.docker.network import SandboxNetwork, default_bridge, find_network, plan_network
from egressgate.netpolicy.docker.status import sandbox_drift
from egressgate.netpolicy.firewall import guests, tools
from egressgate.netpolicy.firewall.backend import RulesBackend, Tables, choose_backend
from egressgate.netpolicy.firewall.firewall import Firewall, remove_rules
from egressgate.netpolicy.firewall.guard import with_transparent_ports
from egressgate.netpolicy.firewall.rules import FirewallSpec, parse_bridge
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import Drift, DriftKind
from egressgate.proxy.net.endpoints import Endpoint
from egressgate.proxy.policy.destination import parse_address


class Target(ABC):
    def __init__(self, deployment: Deployment, tables: Tables, proxy: Endpoint | None) -> None:
        if proxy and (not proxy.port or parse_address(proxy.host).is_unspecified):
            raise SetupError("--proxy is the address and port that sandboxes connect to, such as 10.213.0.2:3128.")
        self.deployment = deployment
        self.tables = tables
        self._proxy = proxy

    @abstractmethod
    def fence(self) -> FirewallSpec: ...

    @abstractmethod
    def plan(self) -> list[str]: ...

    @abstractmethod
    def install(self, *, early: bool) -> None: ...

    @abstractmethod
    def drift(self) -> list[Drift]: ...

    @abstractmethod
    def remove(self) -> None: ...

    def sandbox_drift(self) -> list[Drift]:
        return []

    def backend(self) -> RulesBackend:
        return choose_backend(self.tables)

    def attach(self, tap: str, address: IPv4Address, owner: str | None) -> None:
        fence = self.fence()
        if drift := self._firewall(fence, self.backend()).survey().drift:
            raise SetupError(f"{fence.bridge} is not fenced: {drift[0].detail}. Run `egressgate net install` first.")
        guests.attach(fence, parse_bridge(tap), address, owner)

    def _firewall(self, fence: FirewallSpec, backend: RulesBackend) -> Firewall:
        return Firewall(with_transparent_ports(fence, self.deployment.admin), backend)

    def _changes(self, fence: FirewallSpec, network: SandboxNetwork | None) -> list[str]:
        if tools.is_privileged():
            survey = self._firewall(fence, self.backend()).survey()
            hidden = any(table.ports_hidden for table in survey.installed.values())
            if hidden and not status.firewall_drift(fence, self.deployment.admin, self.tables):
                return []
            return list(installer.changes(survey.fence, survey, network))
        if not status.firewall_drift(fence, self.deployment.admin):
            return []
        return list(installer.changes(fence, None, network))  # The installed rules cannot be read without root.


class BareBridge(Target):
    def __init__(
        self,
        deployment: Deployment,
        tables: Tables,
        proxy: Endpoint | None,
        bridge: str,
        dns: bool,
        transparent_ports: Iterable[int] = (),
    ) -> None:
        super().__init__(deployment, tables, proxy)
        self._bridge = parse_bridge(bridge)
        self._dns = dns
        self._transparent_ports = tuple(transparent_ports)

    def fence(self) -> FirewallSpec:
        if self._proxy is None:
            raise SetupError("--bridge needs --proxy ADDR:PORT. To name a Docker network's bridge, add --network.")
        return FirewallSpec(self._bridge, parse_address(self._proxy.host), self._proxy.port, self._dns).with_ports(
            self._transparent_ports
        )

    def plan(self) -> list[str]:
        return self._changes(self.fence(), None)

    def install(self, *, early: bool) -> None:
        fence, backend = self.fence(), self.backend()
        firewall = Firewall(fence, backend) if early else self._firewall(fence, backend)
        installer.install_rules(firewall, early=early)

    def drift(self) -> list[Drift]:
        drift = status.firewall_drift(self.fence(), self.deployment.admin, self.tables)
        return list(dict.fromkeys([*drift, *self.sandbox_drift()])) if tools.is_privileged() else drift

    def sandbox_drift(self) -> list[Drift]:
        return guests.guest_drift(self._bridge)

    def remove(self) -> None:
        remove_rules(self._bridge, self.backend())


class DockerNetwork(Target):
    def __init__(
        self,
        deployment: Deployment,
        tables: Tables,
        proxy: Endpoint | None,
        bridge: str | None,
        subnet: IPv4Network | None,
    ) -> None:
        super().__init__(deployment, tables, proxy)
        self._bridge = bridge
        self._subnet = subnet

    def fence(self) -> FirewallSpec:
        with engine.engine() as client:
            return self._existing(client).fence

    def plan(self) -> list[str]:
        with engine.engine() as client:
            network = self._planned(client)
        return self._changes(network.fence, network)

    def install(self, *, early: bool) -> None:
        if early:
            raise SetupError("--early is for use before Docker runs, so it needs --bridge and --proxy.")
        backend = self.backend()
        with engine.engine() as client:
            network = self._planned(client)

            def prove() -> None:
                if client.images.list(IMAGE):  # The canary needs something to run in.
                    require_no_dns_leak(client, network)

            installer.install_network(client, network, self._firewall(network.fence, backend), prove)

    def drift(self) -> list[Drift]:
        with engine.engine() as client:
            if (network := find_network(client, self.deployment.network, self._proxy)) is None:
                return [Drift(DriftKind.BRIDGE_MISSING, f"there is no Docker network {self.deployment.network}")]
            return status.network_drift(network, self.deployment.admin, self.tables) + sandbox_drift(client, network)

    def sandbox_drift(self) -> list[Drift]:
        with engine.engine() as client:
            network = self._existing(client)
            return network.drift + sandbox_drift(client, network)

    def remove(self) -> None:
        backend = self.backend()
        with engine.engine() as client:
            if network := find_network(client, self.deployment.network):
                installer.remove_network(client, network, backend)
            else:  # Someone removed the network, and left the rules.
                remove_rules(parse_bridge(self._bridge or default_bridge(self.deployment.network)), backend)

    def _planned(self, client: docker.DockerClient) -> SandboxNetwork:
        return plan_network(client, self.deployment.network, self._subnet, self._bridge, self._proxy)

    def _existing(self, client: docker.DockerClient) -> SandboxNetwork:
        if network := find_network(client, self.deployment.network, self._proxy):
            return network
        raise SetupError(f"There is no Docker network {self.deployment.network}. Run `egressgate net install` first.")
