"""`allow`: writing rules into the policy."""

import errno
import os
import time
from typing import Annotated

import typer

from egressgate.cli import options
from egressgate.cli.options import takes
from egressgate.cli.output import say
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy.load.files import Files
from egressgate.proxy.policy.load.loader import load_policy
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.review import editing, presets
from egressgate.proxy.review.lint import lint
from egressgate.proxy.server.settings import Settings


@takes(options.policy_settings)
def allow(
    settings: Settings,
    target: Annotated[str | None, typer.Argument(metavar="HOST", help="HOST[:PORT], or a preset's OWNER/REPO.")] = None,
    purpose: Annotated[str | None, typer.Option(metavar="TEXT", help="Why the host is needed.")] = None,
    preset: Annotated[str | None, typer.Option(metavar="NAME", help=f"{', '.join(presets.PRESETS)}.")] = None,
) -> None:
    """Add a rule, or a preset's rules and tests, to the policy. Its comments and layout stay."""
    if preset and not purpose:
        addition = presets.preset(preset, target)
    elif target and purpose and not preset:
        addition = presets.one_host(target, purpose)
    else:
        raise SetupError("Write `allow HOST --purpose TEXT`, or `allow --preset NAME`.")
    path, now = settings.policy, time.time()

    def load(files: Files) -> Policy:
        return load_policy(path, max_size=settings.max_policy_size, max_values=settings.max_policy_values, files=files)

    settings.load_policy()
    try:
        # It is saved in place, since replacing it would end its protection in a running sandbox.
        with path.open("r+b", buffering=0) as file:
            edit = editing.add(addition, path, before := file.read(), load, now)
            _overwrite(file.fileno(), before, edit.data)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
    if not edit.rules:
        say(f"{path} already has that, and is left as it is.")
        return
    added = {rule.id for rule in edit.rules}
    say(f"Added to {path}: {', '.join(rule.id for rule in edit.rules)}.")
    policy = settings.load_policy()
    sources = {rule.source for rule in policy.allows if rule.id in added}
    for finding in lint(policy, str(path), now):
        if f"{finding.problem.file}:{finding.problem.line}" in sources:
            say(("warning ", "yellow"), str(finding.problem))
    for name, variable in addition.secrets:
        say(f"The proxy adds the secret `{name}`, so sandboxes need no key. If the secrets file lacks it, add:")
        say("  secrets:")
        say(f"    {name}: {{env: {variable}}}")


def _overwrite(descriptor: int, before: bytes, after: bytes) -> None:
    """Save with one write. If the disk takes only a part of that, put back what was there."""
    if after != before and os.pwrite(descriptor, after, 0) < len(after):
        os.pwrite(descriptor, before, 0)
        os.ftruncate(descriptor, len(before))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
