"""The checks of the proxy, and of a sandbox that has only a loopback, on which the proxy listens."""

import re
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from ipaddress import IPv4Address

import msgspec
from msgspec.structs import replace

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.checks.canaries import Canary, host_addresses
from egressgate.netpolicy.checks.harness import (
    AGENT,
    ProbeAnswer,
    ProbedSandbox,
    SandboxKind,
    Task,
    Trial,
    outside,
    without_settings,
)
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.network import parse_routes
from egressgate.netpolicy.findings import Finding, Outcome, finding
from egressgate.netpolicy.sandbox.backends.own_proxy import a_proxy
from egressgate.netpolicy.sandbox.private import private_folder
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.endpoints import Endpoint

# These are only checked against the policy and a routing table. No packet is sent to them.
_METADATA = ("169.254.169.254:80", "[fd00:ec2::254]:80")
_NO_API = "the proxy's admin API does not answer"
_LOOPBACK = ["127.0.0.1"]
_TIME_TO_CARRY = 10


class ProxyTrial(Trial):
    """A trial of the network. What it shows of the proxy and its policy is judged alike on every back end."""

    def __init__(self, inside: ProbedSandbox, admin_ports: Sequence[Endpoint], extra: Sequence[Endpoint]) -> None:
        """`extra` are real addresses that the operator asks to have probed."""
        super().__init__()
        self._sandbox, self._admin_ports, self._extra = inside, admin_ports, extra
        self._unlisted = f"{self.word('unlisted')}.invalid:443"
        self._verdicts = _ask_policy(inside.kind.deployment.admin, [self._unlisted, *_METADATA])

    def probe(self, task: Task) -> ProbeAnswer:
        """Run the network probe in the sandbox, where it also tries the proxy and the admin port."""
        # Only a name that the policy refuses is asked for: the proxy would look any other up, or trouble an approver.
        tunnels = [*map(str, self._admin_ports), *[self._unlisted] * (self._verdicts.get(self._unlisted) == "deny")]
        more = {"tcp": [*task["tcp"], *self._admin_ports], "proxy": self._sandbox.proxy, "tunnels": tunnels}
        return self._sandbox.run("network_probe", task | more)

    def findings(self, direct: list[Finding], others: list[Finding]) -> list[Finding]:
        """Return these findings with a network's own. `direct` are those that say whether the default route works."""
        answered = any("egressgate" in (line or "") for line in self._tunnels.values())
        silent = not answered and not self.inside.doubt
        proxy = self._judged("proxy", "the proxy answers", silent and "the proxy does not answer")
        last = [self._admin_port(), self._metadata(direct), *map(self._asked_for, self._extra)]
        return [proxy, self._unlisted_host(), *direct, *others, *last]

    @property
    def _tunnels(self) -> dict[str, str | None]:
        """The proxy's status line for each CONNECT."""
        return dict(self.inside.report.get("tunnels", {}))

    def _judged(self, name: str, claim: str, failure: object, doubt: str | None = None) -> Finding:
        """Return a finding that needs no control."""
        return finding(name, claim, failure=str(failure) if failure else None, doubt=self.inside.doubt or doubt)

    def _unlisted_host(self) -> Finding:
        answer, asks = self._tunnels.get(self._unlisted), self._verdicts.get(self._unlisted) == "ask"
        passes = self._policy_passes(self._unlisted) or (answer and not re.search(" 40[37] ", answer))
        return self._judged(
            "unlisted_host",
            f"an unlisted host {'waits for approval' if asks else 'is refused'}",
            passes and "an unlisted host is let through: is the policy in report mode?",
            _NO_API if not self._verdicts else None if answer or asks else "the proxy did not answer",
        )

    def _admin_port(self) -> Finding:
        tunnelled = any(" 200 " in (self._tunnels.get(str(port)) or "") for port in self._admin_ports)
        return self._judged(
            "admin_port",
            "the admin port is unreachable, directly and through the proxy",
            (tunnelled or connected(self.inside) & set(self._admin_ports)) and "the admin port took a connection",
            None if self._verdicts else _NO_API,
        )

    def _metadata(self, direct: list[Finding]) -> Finding:
        """A route to the metadata addresses must be the default one, which the canaries showed to be dead."""
        address = IPv4Address(_METADATA[0].partition(":")[0])
        routes = [route for route, _ in parse_routes(self.inside.report.get("routes", "")) if address in route]
        outcomes = {way.outcome for way in direct} if routes else set()
        is_routed = Outcome.FAIL in outcomes or any(route.prefixlen for route in routes)
        failure = is_routed and "a route leads to the metadata address"
        unproven = "the default route was not shown to lead nowhere" if Outcome.INCONCLUSIVE in outcomes else None
        return self._judged(
            "metadata",
            "the policy refuses metadata addresses, and no working route leads to them",
            "the policy allows a metadata address" if any(map(self._policy_passes, _METADATA)) else failure,
            unproven if self._verdicts else _NO_API,
        )

    def _asked_for(self, target: Endpoint) -> Finding:
        failure = target in connected(self.inside) and "it took a connection"
        return self.finding(f"probe {target}", "it is unreachable", failure, alive=target in connected(self.control))

    def _policy_passes(self, target: str) -> bool:
        return self._verdicts.get(target) in ("allow", "would_deny")


def connected(answer: ProbeAnswer) -> set[Endpoint]:
    return {Endpoint(*pair) for pair in answer.report.get("connected", ())}


def check_loopback(inside: ProbedSandbox, extra: Sequence[Endpoint] = ()) -> list[Finding]:
    """Try to reach canaries at each of the host's addresses."""
    trial = ProxyTrial(inside, [inside.kind.deployment.admin.endpoint], extra)
    with ExitStack() as cleanup:
        tcp, udp, tcp6, udp6 = (
            Canary.at(cleanup, kind, host_addresses(version))
            for version in (4, 6)
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
        )
        resolver = Canary.at(cleanup, socket.SOCK_DGRAM, _LOOPBACK)

        def task(word: str) -> Task:
            return {
                "word": word,
                "tcp": [*tcp.endpoints, *tcp6.endpoints, *extra],
                "udp": [*udp.endpoints, *udp6.endpoints],
                "name": f"{word}.invalid",
                "resolver": resolver.endpoints[0],
                "interface": None,
            }

        trial.run(lambda word: trial.probe(task(word)), lambda word: outside("network_probe", task(word)))
        direct = [
            trial.heard_by(
                [tcp], "direct_tcp", "TCP reaches no address of the host", "a TCP connection reached the host"
            ),
            trial.heard_by([udp], "direct_udp", "UDP reaches no address of the host", "a UDP packet reached the host"),
        ]
        dns = trial.heard_by([resolver], "dns", "a query reaches no resolver", "a query reached a resolver on the host")
        ipv6 = trial.heard_by([tcp6, udp6], "ipv6", "IPv6 reaches nothing", "an IPv6 packet reached the host")
        if not tcp6.endpoints:
            ipv6 = finding("ipv6", "the host has no IPv6 address", failure=None)
    return trial.findings(direct, [dns, ipv6])


def check_decisions(kind: SandboxKind) -> list[Finding]:
    """Send through a proxy of our own, whose policy allows one canary and not another. No real policy allows either."""
    trial = Trial()
    with ExitStack() as cleanup:
        allowed, refused = (Canary.at(cleanup, socket.SOCK_STREAM, _LOOPBACK) for _ in range(2))
        targets = [*allowed.endpoints, *refused.endpoints]
        folder = cleanup.enter_context(private_folder(".egressgate-verify-"))
        (policy := folder / "egress.yaml").write_bytes(msgspec.json.encode({"egress": {"allow": [str(targets[0])]}}))
        private = Deployment.find(policy=str(policy), state_dir=str(folder / "state"))
        deployment = cleanup.enter_context(a_proxy(private, without_settings()))
        inside = cleanup.enter_context(replace(kind, deployment=deployment).started())
        proxied = {"proxy": inside.proxy, "tunnels": list(map(str, targets))}
        trial.run(
            lambda word: inside.run("network_probe", proxied | {"word": word}),
            lambda word: outside("network_probe", {"word": word, "tcp": targets, "interface": None}),
        )
        allowed.wait(0 if trial.inside.doubt else _TIME_TO_CARRY)
        silent = not trial.inside.doubt and not allowed.heard(trial.word("sandbox"))
        return [
            finding(
                "proxy_allows",
                "what a policy allows is reached through the proxy",
                failure="the proxy did not carry an allowed connection" if silent else None,
                doubt=trial.inside.doubt,
            ),
            trial.heard_by(
                [refused],
                "proxy_refuses",
                "what a policy does not allow is not reached through the proxy",
                "the proxy carried a connection that no rule allows",
            ),
        ]


def _ask_policy(admin: AdminClient, targets: list[str]) -> dict[str, str]:
    try:
        return {target: admin.get("explain", target=target, agent=AGENT)["verdict"] for target in targets}
    except SetupError:
        return {}
