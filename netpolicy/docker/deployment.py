"""Finding the proxy and the network that belong to this folder, so that commands need no flags."""

import os
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from msgspec import Struct

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.netpolicy.docker.compose_files import COMPOSE_FILE, Stack, find_compose_file, read_stack
from egressgate.netpolicy.docker.network import DEFAULT_NAME
from egressgate.netpolicy.docker.project_files import require_ordinary_stack
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir, is_locked
from egressgate.proxy.common.trust import Project
from egressgate.proxy.net.endpoints import Endpoint, parse_endpoint
from egressgate.proxy.policy.destination import parse_address
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.server.state_folder import is_trusted, open_state

STACK_PROXY = "com.docker.compose.service=egressgate-proxy"
"""The label of a stack's proxy."""
_TIME_TO_ANNOUNCE = 15


class Deployment(Struct, frozen=True, dict=True):
    """Where this folder's proxy and network are.

    Flags come first, then what `serve` or `up` left in the state folder, and then the defaults.
    """

    settings: Settings
    given_admin: Endpoint | None = None
    given_network: str | None = None

    @classmethod
    def find(cls, network: str | None = None, **given: str | None) -> "Deployment":
        settings = Settings.read(given)
        return cls(settings, settings.admin if given.get("admin") else None, network)

    @cached_property
    def state(self) -> StateDir:
        return open_state(self.settings)

    @cached_property
    def compose_file(self) -> Path | None:
        return find_compose_file(self.settings.project, self.state.path)

    @property
    def has_own_compose_file(self) -> bool:
        """Whether the compose file is the project's, from `init --compose`, and not one that `up` writes afresh.

        Compose reads that with the other files of the current folder, so this raises in a subfolder.
        """
        if self._has_projects_file and self.settings.project != Path():
            raise SetupError(f"This project's stack is in {self.compose_file}. Run the command in that file's folder.")
        return self._has_projects_file

    @cached_property
    def stack(self) -> Stack | None:
        if not self.compose_file:
            return None
        stack = read_stack(self.compose_file)
        if not self._trusts_compose_file:
            require_ordinary_stack(self.compose_file, stack)
        return stack

    @property
    def network(self) -> str:
        return self.given_network or (self.stack.network if self.stack else DEFAULT_NAME)

    @cached_property
    def admin(self) -> AdminClient:
        return self._new_admin()

    def own_admin(self) -> AdminClient | None:
        """Return a client for the proxy that was named, or that runs with this state folder now, if there is one.

        Otherwise whatever listens at the usual address, or where this folder's proxy once did, is another project's,
        and must not be sent the token.
        """
        is_named = self.given_admin or self.settings.admin_token_file
        return self._new_admin() if is_named or self._has_proxy() else None

    @property
    def reporter(self) -> AdminClient:
        """Return the admin client for a guard. Unless a token file was given, its token can only send reports."""
        if self.settings.admin_token_file:
            return self.admin
        return AdminClient(self.admin.endpoint, self.state.guard_token)

    @property
    def _has_projects_file(self) -> bool:
        return self.compose_file == self.settings.project / COMPOSE_FILE

    @property
    def _trusts_compose_file(self) -> bool:
        return Project(self.settings.project).is_reviewed if self._has_projects_file else is_trusted(self.settings)

    def _has_proxy(self) -> bool:
        folder, deadline = self.state.path, time.monotonic() + _TIME_TO_ANNOUNCE
        if os.path.lexists(folder) and not os.access(folder, os.R_OK | os.X_OK):
            raise SetupError(f"Cannot tell whether a proxy uses {folder}, which you may not read. See --admin.")
        while is_locked(folder):
            if self.state.runtime_info():
                return True
            if time.monotonic() > deadline:
                raise SetupError(f"A proxy uses {folder}, but does not say where it listens. Name it with --admin.")
            time.sleep(0.02)  # It is starting, or ending.
        return bool(self.state.runtime_info() and self.compose_file) and _is_in_a_running_stack(folder)

    def _new_admin(self) -> AdminClient:
        token_file = self.settings.admin_token_file or self.state.admin_token
        return AdminClient(self.given_admin or self._find_admin(), token_file)

    def _find_admin(self) -> Endpoint:
        """Return where to send the admin token. A stranger's files must not choose that."""
        running = self.state.runtime_info() if is_trusted(self.settings) else None
        announced = parse_endpoint(running.admin) if running else None
        if announced and not parse_address(announced.host).is_unspecified:
            return announced
        # The proxy in a container does not know where its port is published.
        if (announced or self._trusts_compose_file) and self.stack:
            return parse_endpoint(self.stack.admin)
        if self.compose_file:
            read_stack(self.compose_file)  # If it is damaged, that is what to say, and not that no proxy answers.
        return Endpoint("127.0.0.1", announced.port) if announced else self.settings.admin


def binds_of(container: Any) -> dict[PurePath, Path]:
    """Map each place in a container to the host's path for it."""
    return {
        PurePath(mount["Destination"]): Path(mount["Source"])
        for mount in container.attrs["Mounts"]
        if mount["Type"] == "bind"
    }


def _is_in_a_running_stack(state: Path) -> bool:
    """Ask the engine, since the lock of a proxy in a virtual machine is not seen here."""
    from egressgate.netpolicy.docker import engine

    with suppress(SetupError), engine.engine() as client:
        running = client.containers.list(filters={"label": STACK_PROXY}, ignore_removed=True)
        return any(source.resolve() == state.resolve() for each in running for source in binds_of(each).values())
    return False
