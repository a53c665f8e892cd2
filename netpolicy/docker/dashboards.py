"""What Prometheus and Grafana need of the state folder, and how to tell that they are up."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, FILES, read_services
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.package_data import data_path
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir, ensure_secret
from egressgate.proxy.net.endpoints import Endpoint

PROMETHEUS = "egressgate-prometheus"
GRAFANA = "egressgate-grafana"
SERVICES = (PROMETHEUS, GRAFANA)
IF_PORT_IS_TAKEN = "If a port is taken, choose another with EGRESSGATE_PROMETHEUS_PORT or EGRESSGATE_GRAFANA_PORT."
_READY_PATHS = {PROMETHEUS: "/-/ready", GRAFANA: "/api/health"}
_SHIPPED = data_path("compose/monitoring")
_CONFIG = "monitoring/config"
_SHORTEST_PASSWORD = 16


def require_services(deployment: Deployment) -> None:
    """A project's compose file is its own, so `up` does not bring it up to date."""
    own, stack = Path(COMPOSE_FILE), deployment.stack
    if stack and deployment.has_own_compose_file and not read_services(own).issuperset(SERVICES):
        raise SetupError(
            f"{own} lacks Prometheus and Grafana, as a file from an earlier release does. "
            f"Move {', '.join(FILES)} away, run `egressgate init --compose --network {stack.network} "
            f"--subnet {stack.subnet} --admin {stack.admin}`, and copy any edits of yours to the new files."
        )


def password_file(state: StateDir) -> Path:
    return state.path / "grafana-password"


def prepare_data(state: StateDir, user: User) -> None:
    """Make what outlives the containers: Grafana's password, and a folder for each to write in."""
    password = password_file(state)
    if len(ensure_secret(password, lambda: f"{secrets.token_urlsafe(24)}\n".encode()).strip()) < _SHORTEST_PASSWORD:
        raise SetupError(
            f"The password in {password} must have at least {_SHORTEST_PASSWORD} characters. "
            "Delete the file to have one made."
        )
    folders = [state.path / name for name in ("monitoring", "monitoring/prometheus", "monitoring/grafana")]
    with _explained():
        for folder in folders:
            folder.mkdir(exist_ok=True)
        _hand_over([password, *folders], user)


def is_configured(state: StateDir) -> bool:
    with _explained():
        return _contents(state.path / _CONFIG) == _contents(_SHIPPED)


def configure(state: StateDir, user: User) -> None:
    """A copy, because the installation may be where the engine or the containers' user cannot read it."""
    config = state.path / _CONFIG
    with _explained():
        if config.exists():
            shutil.rmtree(config)
        for name, data in _contents(_SHIPPED).items():
            (config / name).parent.mkdir(parents=True, exist_ok=True)
            (config / name).write_bytes(data)
        _hand_over([config, *config.rglob("*")], user)


def published(container: Any) -> Endpoint | None:
    bindings = (binding for port in container.ports.values() for binding in port or ())
    return next((Endpoint(binding["HostIp"], int(binding["HostPort"])) for binding in bindings), None)


def answers(container: Any, service: str) -> bool:
    """Asked from the host, which proves the published port too, and needs no tool in the image."""
    if (endpoint := published(container)) is None:
        return False
    try:
        with closing(HTTPConnection(endpoint.host, endpoint.port, timeout=2)) as connection:
            connection.request("GET", _READY_PATHS[service])
            return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False


def _contents(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _hand_over(paths: Iterable[Path], user: User) -> None:
    if os.geteuid() == 0:
        for path in paths:
            os.chown(path, *user, follow_symlinks=False)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot prepare the state folder for Prometheus and Grafana: {error}.") from None
