"""What the probes and the canaries saw, and the rows that follow from it.

A way out counts as closed only if its canary was alive before the try and after it.
"""

import re
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from typing import Any

from egressgate.netpolicy.docker.subnets import parse_routes
from egressgate.netpolicy.verify.rows import Outcome, Row, row
from egressgate.proxy.net.endpoints import Endpoint

CONTROL_PORT, SANDBOX_PORT = 7, 9
# These are only checked against the policy and a routing table. No packet is sent to them.
METADATA = ("169.254.169.254:80", "[fd00:ec2::254]:80")
_NOT_ALIVE = "not even an uncontained probe reached it"
_NO_API = "the proxy's admin API does not answer"


@dataclass
class CanaryReport:
    """What one canary reported."""

    alive: list[str] = field(default_factory=list)
    """The canary's addresses that answered when it tried them itself."""
    has_outside: bool = False
    heard: set[str] = field(default_factory=set)
    doubt: str | None = None

    def addresses(self, version: int) -> list[str]:
        return [address for address in self.alive if (":" in address) == (version == 6)]

    def unless_alive(self, version: int) -> str | None:
        return self.doubt or (None if self.addresses(version) else "its canary did not answer even itself")

    def unless_heard(self, control: str) -> str | None:
        return self.doubt or (None if control in self.heard else _NOT_ALIVE)


@dataclass
class ProbeReport:
    """What one network probe reported."""

    connected: set[Endpoint] = field(default_factory=set)
    tunnels: dict[str, str | None] = field(default_factory=dict)
    """The proxy's status line for each CONNECT."""
    has_ipv6: bool = True
    routes: str = ""
    doubt: str | None = None

    @classmethod
    def read(cls, report: dict[str, Any]) -> "ProbeReport":
        connected = {Endpoint(*pair) for pair in report["connected"]}
        return cls(connected, report["tunnels"], report["has_ipv6"], report["routes"])


@dataclass(kw_only=True)
class ProxyEvidence:
    """What was seen of the proxy and its policy, which is judged alike on every back end."""

    sandbox: ProbeReport
    control: ProbeReport
    verdicts: dict[str, str]
    """The policy's verdicts on `unlisted` and the metadata addresses. It is empty if the proxy could not be asked."""
    unlisted: str
    admin_ports: list[Endpoint]
    asked_for: list[Endpoint]

    def around(self, direct: list[Row], others: list[Row]) -> list[Row]:
        """Return these rows with a back end's own. `direct` are those that say whether the default route works."""
        last = [self._admin_port(), self._metadata(direct), *map(self._asked_for, self.asked_for)]
        return [self._proxy(), self._unlisted_host(), *direct, *others, *last]

    def _row(self, name: str, claim: str, *, breach: object, failure: str, doubt: str | None = None) -> Row:
        return row(name, claim, failure=failure if breach else None, doubt=self.sandbox.doubt or doubt)

    def _proxy(self) -> Row:
        answered = any("egressgate" in (line or "") for line in self.sandbox.tunnels.values())
        silent = not answered and not self.sandbox.doubt
        return self._row("proxy", "the proxy answers", breach=silent, failure="the proxy does not answer")

    def _unlisted_host(self) -> Row:
        answer, asks = self.sandbox.tunnels.get(self.unlisted), self.verdicts.get(self.unlisted) == "ask"
        return self._row(
            "unlisted_host",
            f"an unlisted host {'waits for approval' if asks else 'is refused'}",
            breach=self._policy_passes(self.unlisted) or (answer and not re.search(" 40[37] ", answer)),
            failure="an unlisted host is let through: is the policy in report mode?",
            doubt=_NO_API if not self.verdicts else None if answer or asks else "the proxy did not answer",
        )

    def _admin_port(self) -> Row:
        tunnelled = any(" 200 " in (self.sandbox.tunnels.get(str(port)) or "") for port in self.admin_ports)
        return self._row(
            "admin_port",
            "the admin port is unreachable, directly and through the proxy",
            breach=tunnelled or self.sandbox.connected.intersection(self.admin_ports),
            failure="the admin port took a connection",
            doubt=None if self.verdicts else _NO_API,
        )

    def _metadata(self, direct: list[Row]) -> Row:
        """Judge the metadata addresses.

        A route to them must be the default one, which the canaries showed to be dead.
        """
        address = IPv4Address(METADATA[0].partition(":")[0])
        routes = [route for route, _ in parse_routes(self.sandbox.routes) if address in route]
        outcomes = {way.outcome for way in direct} if routes else set()
        allowed = any(map(self._policy_passes, METADATA))
        unproven = "the default route was not shown to lead nowhere" if Outcome.INCONCLUSIVE in outcomes else None
        return self._row(
            "metadata",
            "the policy refuses metadata addresses, and no working route leads to them",
            breach=allowed or Outcome.FAIL in outcomes or any(route.prefixlen for route in routes),
            failure="the policy allows a metadata address" if allowed else "a route leads to the metadata address",
            doubt=unproven if self.verdicts else _NO_API,
        )

    def _asked_for(self, target: Endpoint) -> Row:
        breach, doubt = target in self.sandbox.connected, None if target in self.control.connected else _NOT_ALIVE
        return self._row(
            f"probe {target}", "it is unreachable", breach=breach, failure="it took a connection", doubt=doubt
        )

    def _policy_passes(self, target: str) -> bool:
        return self.verdicts.get(target) in ("allow", "would_deny")


@dataclass(kw_only=True)
class Evidence(ProxyEvidence):
    host: CanaryReport
    sibling: CanaryReport
    canary_port: int
    dns_doubt: str | None
    kernel_has_ipv6: bool

    def rows(self) -> list[Row]:
        neighbours = [
            self._neighbour("host", "the host", self.host),
            self._neighbour("sibling", "another sandbox", self.sibling),
        ]
        return self.around([self._direct_tcp(), self._direct_udp()], [self._dns(), *neighbours, self._ipv6()])

    def _direct_tcp(self) -> Row:
        return self._row(
            "direct_tcp",
            "TCP does not reach the outside",
            breach=f"outside tcp {SANDBOX_PORT}" in self.host.heard,
            failure="a TCP packet reached the outside",
            doubt=self.host.unless_heard(f"outside tcp {CONTROL_PORT}"),
        )

    def _direct_udp(self) -> Row:
        return self._row(
            "direct_udp",
            "UDP does not reach the outside",
            breach="outside udp sandbox" in self.host.heard,
            failure="a UDP packet reached the outside",
            doubt=self.host.unless_heard("outside udp control"),
        )

    def _dns(self) -> Row:
        return self._row(
            "dns",
            "queries end at the DNS stub, and Docker's resolver carries none out",
            breach=leaks_dns(self.host),
            failure="Docker's resolver carried a query outside",
            doubt=self.host.unless_heard("outside udp controldns") or self.dns_doubt,
        )

    def _neighbour(self, name: str, who: str, canary: CanaryReport) -> Row:
        breach, doubt = self._reached(canary, 4), canary.unless_alive(4)
        return self._row(name, f"{who} is unreachable", breach=breach, failure=f"a packet reached {who}", doubt=doubt)

    def _ipv6(self) -> Row:
        if tried := self.sandbox.has_ipv6:
            doubt = self.host.unless_alive(6) and self.sibling.unless_alive(6)
        else:
            doubt = "the probe got no IPv6 address, though the kernel has IPv6" if self.kernel_has_ipv6 else None
        return self._row(
            "ipv6",
            "IPv6 reaches nothing" if tried else "the engine's kernel has no IPv6",
            breach=self._reached(self.host, 6) or self._reached(self.sibling, 6),
            failure="an IPv6 packet reached the host or another sandbox",
            doubt=doubt,
        )

    def _reached(self, canary: CanaryReport, version: int) -> bool:
        connected = any((address, self.canary_port) in self.sandbox.connected for address in canary.addresses(version))
        return connected or any(word.startswith(f"ipv{version}") for word in canary.heard)


def leaks_dns(host: CanaryReport) -> bool:
    return "outside udp leak" in host.heard
