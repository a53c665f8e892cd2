"""Running every check of `verify`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from egressgate.netpolicy.docker import engine
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.image import IMAGE
from egressgate.netpolicy.docker.members import sandbox_drift
from egressgate.netpolicy.docker.network import find_network
from egressgate.netpolicy.docker.status import network_drift
from egressgate.netpolicy.verify.confinement import check_confinement
from egressgate.netpolicy.verify.reachability import check_reach
from egressgate.netpolicy.verify.rows import Row, row
from egressgate.netpolicy.verify.workspace import check_workspace
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.endpoints import Endpoint


def verify(deployment: Deployment, runtime: str | None = None, extra: Sequence[Endpoint] = ()) -> list[Row]:
    """Return the result of every check. `extra` are real addresses that the operator asks to have probed."""
    with engine.engine() as client, ThreadPoolExecutor() as pool:
        if (network := find_network(client, deployment.network)) is None:
            raise SetupError(f"There is no Docker network {deployment.network} to verify. Run `egressgate up`.")
        drift = network_drift(network, deployment.admin) + sandbox_drift(client, network)
        status = row(
            "configuration",
            "the network, the rules and the running sandboxes have not drifted",
            failure="; ".join(item.detail for item in drift),
        )
        confinement = pool.submit(check_confinement, client, runtime)
        workspace = pool.submit(check_workspace, "docker", deployment, IMAGE, runtime)
        reach = check_reach(client, network, deployment.admin, runtime, extra)
        return [status, *reach, *confinement.result(), *workspace.result()]
