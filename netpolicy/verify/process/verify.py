"""Running every check of `verify` where there is no stack: on the process back end, Podman or rootless Docker."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox.backends.process import bubblewrap
from egressgate.netpolicy.sandbox.backends.process.own_proxy import a_proxy
from egressgate.netpolicy.verify.process.confinement import check_confinement, check_time
from egressgate.netpolicy.verify.process.host import check_host, check_terminal
from egressgate.netpolicy.verify.process.launch import Kind, sandbox
from egressgate.netpolicy.verify.process.network import check_decisions, check_network
from egressgate.netpolicy.verify.rows import Row
from egressgate.netpolicy.verify.workspace import check_workspace
from egressgate.proxy.net.endpoints import Endpoint


def verify(deployment: Deployment, kind: Kind, extra: Sequence[Endpoint] = ()) -> list[Row]:
    """Return the result of every check. If this folder's proxy is not running, one runs meanwhile."""
    if kind.backend == "process":
        bubblewrap.check()
    with ThreadPoolExecutor(7) as pool:
        decisions, confinement = pool.submit(check_decisions, kind), pool.submit(check_confinement, deployment, kind)
        with a_proxy(deployment) as running, sandbox(running, kind) as inside:
            network, host = pool.submit(check_network, running, inside, extra), pool.submit(check_host, running, inside)
            terminal, time = pool.submit(check_terminal, inside), pool.submit(check_time, inside)
            workspace = pool.submit(check_workspace, kind.backend, running, kind.image, kind.runtime)
            checks = (decisions, network, host, terminal, confinement, time, workspace)
            return [row for check in checks for row in check.result()]
