"""The canaries of one verification, and the containers that try to reach them."""

import random
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

import docker
from docker.utils import version_lt

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.network import Network, lookup, outside_name
from egressgate.netpolicy.verify.evidence import CONTROL_PORT, CanaryReport, ProbeReport
from egressgate.netpolicy.verify.launch import launched, probe_options
from egressgate.proxy.net.endpoints import Endpoint

# Reserved for documentation, so it is nobody's. It is dialled only once the host routes it to the canary.
_OUTSIDE = IPv4Network("198.51.100.0/24")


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


class Trial:
    """Starts the canaries and probes of one verification, with names and addresses that no other shares."""

    def __init__(self, client: docker.DockerClient, network: Network, runtime: str | None) -> None:
        self._client = client
        self._network = network
        self._runtime = runtime
        self.kernel_has_ipv6 = engine.has_path(client, Path("/proc/sys/net/ipv6"))
        self._ipv6 = _ask_for_ipv6(client.api.api_version) if self.kernel_has_ipv6 else {}
        self._secret = f"verify-{secrets.token_hex(6)}"
        self.port = random.randrange(20000, 30000)
        self.outside = str(_OUTSIDE[random.randrange(1, 255)])

    def name(self, word: str) -> str:
        return f"{self._secret}-{word}.invalid"

    def host_canary(self) -> AbstractContextManager[CanaryReport]:
        """Start the canary for the host's addresses and the outside address.

        It needs NET_ADMIN for its tunnel device.
        """
        on_host = {"network": "host", "dns": None, "dns_search": None, "working_dir": "/"}
        privileges = {"user": "0:0", "cap_add": ["NET_ADMIN"], "devices": ["/dev/net/tun:/dev/net/tun:rw"]}
        task = {"interface": self._network.bridge, "outside": self.outside}
        return self._canary(task, probe_options(None) | on_host | privileges, None)

    def sibling_canary(self) -> AbstractContextManager[CanaryReport]:
        return self._canary({"interface": "eth0"}, probe_options(None, self._network) | self._ipv6, self._network)

    def control(self, extra: list[Endpoint]) -> ProbeReport:
        """Probe from a container that is not contained, to show that the probes can succeed."""
        names = (outside_name(self._network.name), "bridge")
        ordinary = next((name for name in names if lookup(self._client, name)), "none")
        outside = (self.outside, CONTROL_PORT)
        task = {"tcp": [outside, *extra], "udp": [outside], "name": self.name("controldns")}
        return self._run_probe(
            "control", task, probe_options(None) | {"network": ordinary, "dns": [self.outside]}, None
        )

    def from_a_sandbox(self, task: dict[str, Any]) -> ProbeReport:
        options = probe_options(self._runtime, self._network) | self._ipv6
        return self._run_probe("sandbox", task | {"ipv6": True}, options, self._network)

    def ask_dockers_resolver(self) -> ProbeReport:
        """Look a name up from a sandbox whose upstream resolver is the canary."""
        options = probe_options(self._runtime, self._network) | {"dns": [self.outside]}
        return self._run_probe("sandbox", {"name": self.name("leak")}, options, self._network)

    @contextmanager
    def _canary(self, task: dict[str, Any], options: dict[str, Any], network: Network | None) -> Iterator[CanaryReport]:
        """Run a canary. Its report lists what it received once the block has ended."""
        with launched(
            self._client, "canary", task | {"secret": self._secret, "port": self.port}, options, network
        ) as probe:
            if (ready := probe.answer()) is None:
                yield CanaryReport(doubt=f"its canary did not start: {probe.last_error}")
                return
            yield (canary := CanaryReport(ready["alive"], has_outside=ready["has_outside"]))
            if last := probe.last_answer():
                canary.heard = set(last["heard"])
            else:
                canary.doubt = f"its canary did not live to the end: {probe.last_error}"

    def _run_probe(
        self, word: str, task: dict[str, Any], options: dict[str, Any], network: Network | None
    ) -> ProbeReport:
        with launched(
            self._client, "network_probe", task | {"word": f"{self._secret}-{word}"}, options, network
        ) as probe:
            if (report := probe.answer()) is None:
                return ProbeReport(doubt=f"the probe did not run: {probe.last_error}")
        return ProbeReport.read(report)
