"""A sandbox's own identity, for as long as it runs, and what it needs to work under the policy's credentials."""

import getpass
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from docker.types import Mount
from msgspec import Struct

from netpolicy.admin import AdminClient, Conflict
from netpolicy.network import Network
from netpolicy.sandbox.container import AddressTaken
from netpolicy.sandbox.hardening import proxy_variables
from netpolicy.sandbox.reaper import if_orphaned
from proxy.errors import SetupError
from proxy.settings import parse_endpoint

_BUNDLE = "/etc/egressgate/ca-bundle.pem"
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
)
_TIME_TO_START_AND_STOP = 120


class Identity(Struct, frozen=True):
    environment: dict[str, str]
    mounts: list[Any]


def usual_principal() -> str:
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
) -> Iterator[Identity]:
    """The token is bound to the address too, for clients that cannot send a password."""
    asked = {"agent": agent, "principal": principal, "address": str(address), "container": container}
    try:
        issued = admin.call("POST", "tokens", asked | {"ttl": seconds + _TIME_TO_START_AND_STOP})
    except Conflict as error:
        raise AddressTaken(str(error)) from None
    try:
        needs = admin.get("sandbox", agent=agent)
        environment = needs["placeholders"] | proxy_variables(f"http://{agent}:{issued['token']}@{network.proxy}")
        with tempfile.TemporaryDirectory(prefix="egressgate-") as folder:
            mounts = []
            if needs["ca_bundle"]:
                (bundle := Path(folder) / "ca-bundle.pem").write_text(needs["ca_bundle"])
                bundle.chmod(0o644)
                mounts.append(Mount(_BUNDLE, str(bundle), "bind", read_only=True))
                environment |= dict.fromkeys(_BUNDLE_VARIABLES, _BUNDLE)
            with if_orphaned(release, str(admin.endpoint), str(admin.token_file.absolute()), issued["id"]):
                yield Identity(environment, mounts)
    finally:
        with suppress(SetupError):  # With the proxy down, the token ends by its own time limit.
            release(str(admin.endpoint), str(admin.token_file), issued["id"])


def release(endpoint: str, token_file: str, token_id: str) -> None:
    admin = AdminClient(parse_endpoint(endpoint), Path(token_file))
    admin.call("POST", "tokens/revoke", {"token": token_id, "release": True})
