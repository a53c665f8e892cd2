"""Preparing the state folder for Prometheus and Grafana, and checking that they are up."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, FILES, read_services
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.package_data import data_path
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.local_http import call_directly
from egressgate.proxy.common.state import StateDir, ensure_secret
from egressgate.proxy.net.endpoints import Endpoint

PROMETHEUS = "egressgate-prometheus"
GRAFANA = "egressgate-grafana"
SERVICES = (PROMETHEUS, GRAFANA)
IF_PORT_IS_TAKEN = "If a port is taken, choose another with EGRESSGATE_PROMETHEUS_PORT or EGRESSGATE_GRAFANA_PORT."
_READY_PATHS = {PROMETHEUS: "/-/ready", GRAFANA: "/api/health"}
_SHIPPED = data_path("compose/monitoring")
_CONFIG = "monitoring/config"
_ORIGINAL = "monitoring/original"
_MIN_PASSWORD_LENGTH = 16


def require_services(deployment: Deployment) -> None:
    """Raise if the project's own compose file lacks the monitoring services, since `up` does not add them."""
    own, stack = Path(COMPOSE_FILE), deployment.stack
    if stack and deployment.has_own_compose_file and not read_services(own).keys() >= set(SERVICES):
        raise SetupError(
            f"{own} lacks Prometheus and Grafana. "
            f"Move {', '.join(FILES)} away, run `egressgate init --compose --network {stack.network} "
            f"--subnet {stack.subnet} --admin {stack.admin}`, and copy any edits of yours to the new files."
        )


def password_file(state: StateDir) -> Path:
    return state.path / "grafana-password"


def prepare_data(state: StateDir, user: User) -> None:
    """Create what outlives the containers: Grafana's password, and a data folder for each service."""
    password = password_file(state)
    if len(ensure_secret(password, lambda: f"{secrets.token_urlsafe(24)}\n".encode()).strip()) < _MIN_PASSWORD_LENGTH:
        raise SetupError(
            f"The password in {password} must have at least {_MIN_PASSWORD_LENGTH} characters. "
            "Delete the file to have one made."
        )
    folders = [state.path / name for name in ("monitoring", "monitoring/prometheus", "monitoring/grafana")]
    with _as_setup_error():
        for folder in folders:
            folder.mkdir(exist_ok=True)
        _chown_if_root([password, *folders], user)


def is_configured(state: StateDir) -> bool:
    """Return whether the state folder has this release's configuration, with or without the user's edits."""
    with _as_setup_error():
        shipped = _contents(_SHIPPED)
        return _contents(state.path / _ORIGINAL) == shipped and _contents(state.path / _CONFIG).keys() >= shipped.keys()


def configure(state: StateDir, user: User) -> None:
    """Copy the configuration into the state folder, since the containers may not be able to read the installation.

    A file that the user has edited or added stays as it is.
    """
    config, original = state.path / _CONFIG, state.path / _ORIGINAL
    with _as_setup_error():
        before, shipped = _contents(original), _contents(_SHIPPED)
        # With no original to compare, a shipped file is taken to be unedited.
        edited = {
            name
            for name, data in _contents(config).items()
            if data != before.get(name, data if name in shipped else None)
        }
        for name in before.keys() - edited:
            (config / name).unlink(missing_ok=True)
        if original.exists():
            shutil.rmtree(original)
        for folder, names in ((config, shipped.keys() - edited), (original, shipped.keys())):
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(shipped[name])
            _chown_if_root([folder, *folder.rglob("*")], user)


def published(container: Any) -> Endpoint | None:
    bindings = (binding for port in container.ports.values() for binding in port or ())
    return next((Endpoint(binding["HostIp"], int(binding["HostPort"])) for binding in bindings), None)


def answers(container: Any, service: str) -> bool:
    """Return whether the service is ready. Asking from the host tests its port too, and needs no tool in the image."""
    if (endpoint := published(container)) is None:
        return False
    try:
        return call_directly(str(endpoint), "GET", _READY_PATHS[service], timeout=2)[0] == 200
    except OSError:
        return False


def _contents(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _chown_if_root(paths: Iterable[Path], user: User) -> None:
    if os.geteuid() == 0:
        for path in paths:
            os.chown(path, *user, follow_symlinks=False)


@contextmanager
def _as_setup_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot prepare the state folder for Prometheus and Grafana: {error}.") from None
