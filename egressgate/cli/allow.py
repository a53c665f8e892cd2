"""`allow`: writing rules into the policy."""

import errno
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from egressgate.cli import options
from egressgate.cli.options import takes
from egressgate.cli.output import say
from egressgate.cli.teams import Selection, team_option
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.trust import Project
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.review import editing, presets
from egressgate.proxy.review.lint import Finding, lint
from egressgate.proxy.server.settings import Settings


@takes(options.policy_settings)
def allow(
    settings: Settings,
    target: Annotated[str | None, typer.Argument(metavar="HOST", help="HOST[:PORT], or a preset's OWNER/REPO.")] = None,
    purpose: Annotated[str | None, typer.Option(metavar="TEXT", help="Why the host is needed.")] = None,
    preset: Annotated[str | None, typer.Option(metavar="NAME", help=f"{', '.join(presets.PRESETS)}.")] = None,
    team_name: Annotated[str | None, team_option("Write into this team's file, within its grants.")] = None,
) -> None:
    """Add a rule, or a preset's rules and tests, to the policy. Its comments and layout stay."""
    if preset and not purpose:
        addition = presets.preset(preset, target)
    elif target and purpose and not preset:
        addition = presets.one_host(target, purpose)
    elif target and not preset:
        raise SetupError("Say why the host is needed: add --purpose TEXT.")
    else:
        raise SetupError("Write `allow HOST --purpose TEXT`, or `allow --preset NAME`.")
    selection, now = Selection.of(settings, team_name), time.time()
    team = selection.team_in(old := selection.load())
    path = Path(team.file) if team else selection.settings.policy
    if settings.policy is Settings.policy:
        _require_own_file(path)
    try:
        # It is saved in place, since replacing it would end its protection in a running sandbox.
        with path.open("r+b", buffering=0) as file:
            edit = editing.add(addition, path, before := file.read(), selection.load, now, team)
            _overwrite(file.fileno(), before, edit.data)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
    if not edit.rules:
        rule = edit.existing[0]
        holder = "The top-level policy" if team and not rule.team else path
        say(f"{holder} already has that, in rule {rule.id} at {rule.source}. Nothing is changed.")
        return
    say(f"Added to {path}: {', '.join(rule.id for rule in edit.rules)}.")
    earlier = _warnings(old, selection, now)
    for key, finding in _warnings(selection.load(), selection, now).items():
        if key not in earlier:
            say(("warning ", "yellow"), str(finding.problem))
    for name, variable in addition.secrets:
        say(f"The proxy adds the secret `{name}`, so sandboxes need no key. If the secrets file lacks it, add:")
        say("  secrets:")
        say(f"    {name}: {{env: {variable}}}")


def _require_own_file(path: Path) -> None:
    """Keep a stranger's link, or the path of a team's file, from putting the rule into another project's policy."""
    project = Project(Path())
    if project.leads_out(path) and not project.is_reviewed:
        raise SetupError(
            f"The rule would go into {escape_controls(str(path.resolve()))}, which is outside this folder. "
            "If you mean that, name the policy with --policy, or run `egressgate trust`."
        )


def _warnings(policy: Policy, selection: Selection, now: float) -> dict[object, Finding]:
    """Return the warnings about rules, each under a key that stays the same when lines move."""
    findings = lint(policy, str(selection.settings.policy), now, selection.name)
    return {(finding.code, finding.rule.key): finding for finding in findings if finding.rule}


def _overwrite(descriptor: int, before: bytes, after: bytes) -> None:
    """Save with one write. If the disk takes only a part of that, put back what was there."""
    if after != before and os.pwrite(descriptor, after, 0) < len(after):
        os.pwrite(descriptor, before, 0)
        os.ftruncate(descriptor, len(before))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
