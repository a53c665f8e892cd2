"""The rows on the network: nothing on the host can be reached but through the proxy, which allows and refuses."""

import json
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox.backends.process.own_proxy import a_proxy
from egressgate.netpolicy.sandbox.private import private_folder
from egressgate.netpolicy.verify.evidence import METADATA, ProbeReport, ProxyEvidence
from egressgate.netpolicy.verify.process.canaries import Canary, host_addresses
from egressgate.netpolicy.verify.process.launch import Answer, Kind, ProbedSandbox, outside, sandbox, without_settings
from egressgate.netpolicy.verify.process.trial import Trial
from egressgate.netpolicy.verify.reachability import ask_policy
from egressgate.netpolicy.verify.rows import Row, row
from egressgate.proxy.net.endpoints import Endpoint

_LOOPBACK = ["127.0.0.1"]
_TIME_TO_CARRY = 10


def check_network(deployment: Deployment, inside: ProbedSandbox, extra: Sequence[Endpoint]) -> list[Row]:
    trial, admin = Trial(), deployment.admin
    unlisted = f"{trial.word('unlisted')}.invalid:443"
    verdicts = ask_policy(admin, [unlisted, *METADATA])  # This is also the control for the admin port.
    # Only a name that the policy refuses is asked for: the proxy would look any other up, or trouble an approver.
    tunnels = [str(admin.endpoint), *([unlisted] if verdicts.get(unlisted) == "deny" else [])]
    with ExitStack() as cleanup:
        tcp, udp, tcp6, udp6 = (
            Canary.at(cleanup, kind, host_addresses(version))
            for version in (4, 6)
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
        )
        resolver = Canary.at(cleanup, socket.SOCK_DGRAM, _LOOPBACK)

        def task(word: str, *more: Endpoint) -> dict[str, Any]:
            return {
                "word": word,
                "tcp": [*tcp.endpoints, *tcp6.endpoints, *extra, *more],
                "udp": [*udp.endpoints, *udp6.endpoints],
                "name": f"{word}.invalid",
                "resolver": resolver.endpoints[0],
                "interface": None,
            }

        proxied = {"proxy": _proxy_of(inside), "tunnels": tunnels}
        trial.run(
            lambda word: inside.run("network_probe", task(word, admin.endpoint) | proxied),
            lambda word: outside("network_probe", task(word)),
        )
        direct = [
            trial.heard_by(
                [tcp], "direct_tcp", "TCP reaches no address of the host", "a TCP connection reached the host"
            ),
            trial.heard_by([udp], "direct_udp", "UDP reaches no address of the host", "a UDP packet reached the host"),
        ]
        dns = trial.heard_by([resolver], "dns", "a query reaches no resolver", "a query reached a resolver on the host")
        ipv6 = trial.heard_by([tcp6, udp6], "ipv6", "IPv6 reaches nothing", "an IPv6 packet reached the host")
        if not tcp6.endpoints:
            ipv6 = row("ipv6", "the host has no IPv6 address", failure=None)
    evidence = ProxyEvidence(
        sandbox=_report(trial.inside),
        control=_report(trial.control),
        verdicts=verdicts,
        unlisted=unlisted,
        admin_ports=[admin.endpoint],
        asked_for=list(extra),
    )
    return evidence.around(direct, [dns, ipv6])


def check_decisions(kind: Kind) -> list[Row]:
    """Send through a proxy of our own, whose policy allows one canary and not another. No real policy allows either."""
    trial = Trial()
    with ExitStack() as cleanup:
        allowed, refused = (Canary.at(cleanup, socket.SOCK_STREAM, _LOOPBACK) for _ in range(2))
        targets = [*allowed.endpoints, *refused.endpoints]
        folder = cleanup.enter_context(private_folder(".egressgate-verify-"))
        (policy := folder / "egress.yaml").write_text(json.dumps({"egress": {"allow": [str(targets[0])]}}))
        private = Deployment.find(policy=str(policy), state_dir=str(folder / "state"))
        deployment = cleanup.enter_context(a_proxy(private, without_settings()))
        inside = cleanup.enter_context(sandbox(deployment, kind))
        proxied = {"proxy": _proxy_of(inside), "tunnels": list(map(str, targets))}
        trial.run(
            lambda word: inside.run("network_probe", proxied | {"word": word}),
            lambda word: outside("network_probe", {"word": word, "tcp": targets, "interface": None}),
        )
        allowed.wait(0 if trial.inside.doubt else _TIME_TO_CARRY)
        silent = not trial.inside.doubt and not allowed.heard(trial.word("sandbox"))
        return [
            row(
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


def _proxy_of(inside: ProbedSandbox) -> Endpoint:
    assert inside.box.identity
    return inside.box.identity.kit.proxy


def _report(answer: Answer) -> ProbeReport:
    return ProbeReport(doubt=answer.doubt) if answer.doubt else ProbeReport.read(answer.report)
