"""A sandbox's mounts, as Docker takes them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import docker.errors
import docker.types

from egressgate.netpolicy.sandbox.workspace.mounts import Mount
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.trust import users_state_folder


def for_docker(mount: Mount) -> docker.types.Mount:
    if mount.source is None:
        # An empty volume belongs to root, so it cannot be written. A tmpfs would keep the hidden folder's mode.
        return docker.types.Mount(mount.target, None, "volume", no_copy=True)
    bind = docker.types.Mount(mount.target, str(mount.source), "bind", read_only=not mount.writable)
    bind["BindOptions"] = {"NonRecursive": True}  # What is mounted below would come along, and be writable.
    return bind


def require_plain_paths(mounts: Sequence[docker.types.Mount]) -> None:
    """Podman joins a mount's fields with commas and parses them again, so a repository's names could add fields."""
    for path in (mount[field] or "" for mount in mounts for field in ("Source", "Target")):
        if set(path) & set(',"\r\n'):
            raise SetupError(
                f"Podman cannot mount {escape_controls(path)}, which has a comma, a quote or a line break. Rename it."
            )


@contextmanager
def explaining_unshared(mounts: Sequence[Mount]) -> Iterator[None]:
    """Say why the engine does not find a folder that we found."""
    try:
        yield
    except docker.errors.APIError as error:
        missing = str(error.explanation).partition("bind source path does not exist: ")[2]
        if missing not in (str(mount.source) for mount in mounts):
            raise
        if Path(missing).is_relative_to(state := users_state_folder().resolve()):
            raise SetupError(
                f"The Docker engine cannot see {state}, where sandboxes' copies and homes are kept. Share that "
                "folder with the engine, or set XDG_STATE_HOME to a folder of yours that it shares."
            ) from None
        raise SetupError(
            f"The Docker engine cannot see {missing}. An engine in a virtual machine sees only the folders that are "
            "shared with it, often just your home. Use a folder there, or share this one."
        ) from None
