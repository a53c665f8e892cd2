"""Sharing the host's folders with a sandbox for as long as it runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from egressgate.netpolicy.docker.users import User
from egressgate.netpolicy.sandbox.workspace.mounts import Mount, SharedFolder, mounts_for
from egressgate.netpolicy.sandbox.workspace.protection import Protection


@dataclass
class Sharing:
    mounts: list[Mount]
    """What a back end must mount, in this order."""
    variables: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """Sentences for the user. More may be added when the sharing ends."""


@contextmanager
def shared(
    folders: Sequence[SharedFolder], user: User, protection: Protection, stop: Callable[[str], None]
) -> Iterator[Sharing]:
    """Check the folders and yield their mounts. The block ends after the sandbox has.

    `stop` may be called from any thread, with the reason. It kills the sandbox, and returns once that is dead.
    """
    yield Sharing([mount for folder in folders for mount in mounts_for(folder, user, protection)])
