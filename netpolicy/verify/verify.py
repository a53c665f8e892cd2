"""The whole proof."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from netpolicy import engine
from netpolicy.deployment import Deployment
from netpolicy.members import sandbox_drift
from netpolicy.network import find_network
from netpolicy.status import network_drift
from netpolicy.verify.confinement import check_confinement
from netpolicy.verify.reach import check_reach
from netpolicy.verify.rows import Row, row
from proxy.errors import SetupError
from proxy.settings import Endpoint


def verify(deployment: Deployment, runtime: str | None = None, extra: Sequence[Endpoint] = ()) -> list[Row]:
    """`extra` are real addresses that the operator asks to have probed."""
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
        return [status, *check_reach(client, network, deployment.admin, runtime, extra), *confinement.result()]
