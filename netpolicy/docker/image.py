"""Building the image for the proxy, the guard and the probes of `verify`, from the installed code."""

import io
import tarfile
import warnings
from collections import deque
from collections.abc import Callable

import docker
import docker.errors
from docker import auth
from docker.credentials import StoreError

from egressgate.netpolicy.package_data import PACKAGE, data_path
from egressgate.proxy.common.errors import SetupError

IMAGE = "egressgate:local"
DEFAULT_BASE = "python:3.13-slim"
_AT_ROOT = ("netpolicy", "proxy")
"""The subpackages that the repository has at its root."""


def build_image(client: docker.DockerClient, base: str, on_step: Callable[[str], None]) -> None:
    output: deque[str] = deque(maxlen=15)
    no_login = _log_in_only_for(client, base)
    # The Docker client's own proxy settings, if it has any, reach the build's pip and apt.
    events = client.api.build(
        fileobj=_context(), custom_context=True, tag=IMAGE, buildargs={"BASE": base}, forcerm=True, decode=True
    )
    for event in events:
        if "error" in event:
            raise SetupError(
                f"{''.join(output)}The image could not be built from {base}: {event['error']}. See --base-image."
                + (f" {no_login}" if no_login else "")
            )
        output.append(text := event.get("stream", ""))
        if text.startswith("Step ") and " RUN " in text:
            on_step(text.partition(" :")[0].lower())


def _log_in_only_for(client: docker.DockerClient, base: str) -> str | None:
    """Give the build the login for the base image's registry, and no other. Return why there is none, if that failed.

    Left to itself the library asks every credential helper for every login, and fails if one of them is broken.
    """
    login, failure = None, None
    try:
        registry, _ = auth.resolve_repository_name(base)
    except docker.errors.InvalidRepository as error:
        raise SetupError(f"Bad value for --base-image: {error}.") from None
    if not client.images.list(base):
        try:
            with warnings.catch_warnings(action="ignore"):  # It warns of a missing helper, and then raises too.
                login = auth.load_config().resolve_authconfig(registry)
        except (docker.errors.DockerException, StoreError, OSError, ValueError, KeyError) as error:
            failure = f"No login was sent, because Docker's credential helper for {registry} failed: {error}"
    # The library has no public way to choose the logins of a build.
    client.api._auth_configs = auth.AuthConfig({"auths": {registry: login or {}}})
    return failure


def _context() -> io.BytesIO:
    """Return the build context as a tar archive. It is laid out like the repository, so one Dockerfile serves both."""
    context = io.BytesIO()
    # Some installers fill an environment with links into their cache, which would lead nowhere in the image.
    with tarfile.open(fileobj=context, mode="w", dereference=True) as archive:
        archive.add(PACKAGE, "egressgate", recursive=False, filter=_world_readable)
        archive.add(data_path("compose/Dockerfile"), "Dockerfile", filter=_world_readable)
        archive.add(data_path("requirements/runtime.lock"), "requirements/runtime.lock", filter=_world_readable)
        for entry in sorted(PACKAGE.iterdir()):
            archive.add(
                entry, entry.name if entry.name in _AT_ROOT else f"egressgate/{entry.name}", filter=_world_readable
            )
    context.seek(0)
    return context


def _world_readable(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Make an entry readable by the image's user, whatever the checkout's owner and umask. Leave out bytecode."""
    if "__pycache__" in entry.name:
        return None
    return entry.replace(uid=0, gid=0, uname="", gname="", mode=0o755 if entry.isdir() else 0o644, deep=False)
