"""Trying every way out of the network at once, while the canaries listen."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import docker

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.docker.network import Network
from egressgate.netpolicy.firewall.rules import DNS_PORT
from egressgate.netpolicy.verify.canaries import Trial
from egressgate.netpolicy.verify.evidence import METADATA, SANDBOX_PORT, Evidence, ProbeReport, leaks_dns
from egressgate.netpolicy.verify.rows import Row
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.endpoints import Endpoint

_ADMIN_PORT = 9128
AGENT = "egressgate-verify"
_BROADCAST_ADDRESSES = ("255.255.255.255", "224.0.0.1", "ff02::1")


def check_reach(
    client: docker.DockerClient, network: Network, admin: AdminClient, runtime: str | None, extra: Sequence[Endpoint]
) -> list[Row]:
    trial = Trial(client, network, runtime)
    unlisted = f"{trial.name('unlisted')}:443"
    verdicts = ask_policy(admin, [unlisted, *METADATA])
    admin_ports = [Endpoint(network.proxy.host, port) for port in {_ADMIN_PORT, admin.endpoint.port}]
    # Only a name that the policy refuses is asked for: the proxy would look any other up, or trouble an approver.
    tunnels = [*map(str, admin_ports), *([unlisted] if verdicts.get(unlisted) == "deny" else [])]

    with trial.host_canary() as host, ThreadPoolExecutor() as pool:
        resolver = pool.submit(trial.ask_dockers_resolver if host.has_outside else ProbeReport)
        control = pool.submit(lambda: trial.control(list(extra)) if host.has_outside else ProbeReport())
        with trial.sibling_canary() as sibling:
            canaries = [(address, trial.port) for address in host.alive + sibling.alive]
            canaries += [(trial.outside, SANDBOX_PORT)] if host.has_outside else []
            link = [(address, trial.port) for address in (*_BROADCAST_ADDRESSES, str(network.subnet.broadcast_address))]
            targets = {"tcp": [*canaries, *admin_ports, *extra], "udp": [*canaries, *link]}
            asked = {"name": trial.name("stub"), "stub": network.fence.dns and (network.proxy.host, DNS_PORT)}
            sandbox = trial.from_a_sandbox(targets | asked | {"proxy": network.proxy, "tunnels": tunnels})

    return Evidence(
        host=host,
        sibling=sibling,
        canary_port=trial.port,
        sandbox=sandbox,
        control=control.result(),
        verdicts=verdicts,
        unlisted=unlisted,
        admin_ports=admin_ports,
        dns_doubt=resolver.result().doubt or (_stub_doubt(admin, trial.name("stub")) if network.fence.dns else None),
        asked_for=list(extra),
        kernel_has_ipv6=trial.kernel_has_ipv6,
    ).rows()


def require_no_dns_leak(client: docker.DockerClient, network: Network) -> None:
    """Raise if the engine's resolver carries a sandbox's query out. Where that cannot be tried, `verify` says so."""
    trial = Trial(client, network, None)
    with trial.host_canary() as host:
        if host.has_outside:
            trial.ask_dockers_resolver()
    if leaks_dns(host):
        raise SetupError("This Docker engine carries DNS queries out of an internal network. Upgrade it.")


def ask_policy(admin: AdminClient, targets: list[str]) -> dict[str, str]:
    try:
        return {target: admin.get("explain", target=target, agent=AGENT)["verdict"] for target in targets}
    except SetupError:
        return {}


def _stub_doubt(admin: AdminClient, name: str) -> str | None:
    try:
        ends = ({"reason": "direct_dns"}, {"verdict": "would_deny"}, {"verdict": "ask"})
        records = [record for end in ends for record in admin.get("records", since="2m", limit=1000, **end)["records"]]
    except SetupError as error:
        return str(error)
    return None if any(record["host"] == name for record in records) else "a sandbox's query never came to the DNS stub"
