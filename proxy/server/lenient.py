"""Loading a policy as a starting proxy does, for the commands that one team's broken file must not stop."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from egressgate.proxy.policy.load.files import ON_DISK, Files
from egressgate.proxy.server.settings import Settings

if TYPE_CHECKING:
    from egressgate.proxy.policy.policy import Policy


def load_leniently(
    settings: Settings, before_read: Callable[[Path], object] = lambda path: None, files: Files = ON_DISK
) -> "Policy":
    """Load the policy. A team whose file does not load comes with its `problems`, and no rules."""
    from egressgate.proxy.policy.load.loader import PolicyLoader  # Starting a sandbox does not wait for this.

    loader = PolicyLoader(settings.policy, settings.max_policy_size, settings.max_policy_values)
    return loader.load(files, before_read)
