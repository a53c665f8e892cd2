"""Giving a sandbox a token of its own while it runs, and the files that it needs to use the proxy."""

import getpass
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from egressgate.netpolicy.admin_client import AdminClient, Conflict, Unsupported
from egressgate.netpolicy.clients.kit import Kit, ask_needs
from egressgate.netpolicy.sandbox.kept_taints import Custody
from egressgate.netpolicy.sandbox.private import if_orphaned
from egressgate.netpolicy.sandbox.refusals import RefusalLog
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.endpoints import Endpoint, parse_endpoint

_TIME_TO_START_AND_STOP = 600


class AddressTaken(SetupError):
    """Another container or token already has this IP address."""


class Applicant(Struct, frozen=True):
    """What a sandbox's token is to say."""

    agent: str
    principal: str
    container: str
    seconds: float
    only_hosts: Sequence[str]
    custody: Custody


class Identity(Struct, frozen=True):
    """A running sandbox, as the proxy knows it."""

    admin: AdminClient
    agent: str
    client: str
    """The address in its records."""
    token_id: str
    kit: Kit
    log: RefusalLog


def default_principal() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):
        return "unknown"


@contextmanager
def identity(admin: AdminClient, proxy: Endpoint, address: str, who: Applicant) -> Iterator[Identity]:
    """Issue a token, and revoke it when the block ends. It is bound to the address too, for clients with no login.

    `proxy` is where the sandbox finds the proxy.
    """
    admin.require_current_version()
    agent, custody, ttl = who.agent, who.custody, who.seconds + _TIME_TO_START_AND_STOP
    asked: dict[str, object] = {
        "agent": agent,
        "principal": who.principal,
        "address": address,
        "container": who.container,
        "ttl": ttl,
    }
    asked |= {"only_hosts": who.only_hosts or None, "taints": custody.declared, **custody.folders_for_the_proxy()}
    before = time.time()
    try:
        issued = admin.call("POST", "tokens", asked)
    except Unsupported:  # A proxy with a shared store binds no address.
        issued = admin.call("POST", "tokens", asked | {"address": None})
    except Conflict as error:
        raise AddressTaken(str(error)) from None
    after = time.time()
    where = str(admin.endpoint), str(admin.token_file.absolute())
    try:
        with if_orphaned(release, *where, issued["id"]):
            if "warning" in issued:
                raise SetupError(f"This proxy cannot keep the sandbox to its own hosts. {issued['warning']}")
            kit = Kit(proxy, ask_needs(admin, agent), (agent, issued["token"]))
            theirs = issued["now"]  # A proxy in a virtual machine has a clock of its own.
            ahead = 0 if before <= theirs <= after else theirs - after
            urls = {name: url for name, url in kit.variables.items() if url == kit.url}
            log = RefusalLog(*where, agent, address, ahead, urls, issued["id"])
            with custody.under(admin, kit.needs.taints):
                yield Identity(admin, agent, address, issued["id"], kit, log)
    finally:
        with suppress(SetupError):  # With the proxy down, the token ends by its own time limit.
            release(*where, issued["id"])


def release(endpoint: str, token_file: str, token_id: str) -> None:
    admin = AdminClient(parse_endpoint(endpoint), Path(token_file))
    admin.call("POST", "tokens/revoke", {"token": token_id, "release": True})
