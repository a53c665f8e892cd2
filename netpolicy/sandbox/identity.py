"""Giving a sandbox a token of its own while it runs, and the files that it needs to use the proxy."""

import getpass
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address
from pathlib import Path, PurePath

from docker.types import Mount

from egressgate.netpolicy.admin_client import AdminClient, Conflict, Unsupported
from egressgate.netpolicy.clients.kit import APT_FILE, APT_MOUNT_POINT, MOUNT_POINT, Kit, ask_needs
from egressgate.netpolicy.docker.network import Network
from egressgate.netpolicy.sandbox.backends.docker.container import AddressTaken
from egressgate.netpolicy.sandbox.backends.docker.hardening import HOME
from egressgate.netpolicy.sandbox.reaper import if_orphaned
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import write_public
from egressgate.proxy.net.endpoints import parse_endpoint

_PASSWD = "root:x:0:0::/root:/bin/sh\nsandbox:x:{user}::{home}:/bin/sh\n"
_TIME_TO_START_AND_STOP = 120


def default_principal() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):
        return "unknown"


@contextmanager
def identity(
    admin: AdminClient,
    network: Network,
    address: IPv4Address,
    *,
    agent: str,
    principal: str,
    container: str,
    seconds: float,
) -> Iterator[Kit]:
    """Issue a token, yield its kit, and then revoke it. It is bound to the address too, for clients with no login."""
    asked = {"agent": agent, "principal": principal, "address": str(address), "container": container}
    ttl = {"ttl": seconds + _TIME_TO_START_AND_STOP}
    try:
        issued = admin.call("POST", "tokens", asked | ttl)
    except Unsupported:  # A proxy with a shared store binds no address.
        issued = admin.call("POST", "tokens", asked | ttl | {"address": None})
    except Conflict as error:
        raise AddressTaken(str(error)) from None
    try:
        with if_orphaned(release, str(admin.endpoint), str(admin.token_file.absolute()), issued["id"]):
            yield Kit(network.proxy, ask_needs(admin, agent), (agent, issued["token"]))
    finally:
        with suppress(SetupError):  # With the proxy down, the token ends by its own time limit.
            release(str(admin.endpoint), str(admin.token_file), issued["id"])


def kit_mounts(kit: Kit, user: str, private: Path) -> list[Mount]:
    """Write the kit into a private folder, and return the mounts that give it to a sandbox."""
    kit.write(folder := private / "client")
    passwd = private / "passwd"  # ssh will not run for a user who has no name.
    write_public(passwd, _PASSWD.format(user=user, home=HOME).encode())
    places = {MOUNT_POINT: folder, APT_MOUNT_POINT: folder / APT_FILE, PurePath("/etc/passwd"): passwd}
    return [Mount(str(target), str(source), "bind", read_only=True) for target, source in places.items()]


def release(endpoint: str, token_file: str, token_id: str) -> None:
    admin = AdminClient(parse_endpoint(endpoint), Path(token_file))
    admin.call("POST", "tokens/revoke", {"token": token_id, "release": True})
