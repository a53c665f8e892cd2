"""`learn` and `import`: drafting rules. The draft goes to standard output, and nothing is changed."""

import sys
import time
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from egressgate.cli.logs import given_logs, reading
from egressgate.cli.options import Json, OnlyAgent, PolicyFile, Since, optional_policy, parsed, takes
from egressgate.cli.output import say_json
from egressgate.proxy.audit.tail import Filter, parse_since
from egressgate.proxy.common.text import plural
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.review import learn as learning
from egressgate.proxy.review.draft import Draft
from egressgate.proxy.review.imports.formats import Format, import_file


@takes(given_logs)
def learn(
    logs: list[Path],
    agent: OnlyAgent = None,
    since: Since = None,
    wildcards: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Merge N or more names below one domain into a wildcard.")
    ] = None,
    per_agent: Annotated[bool, typer.Option("--per-agent", help="Confine each rule to the agents that asked.")] = False,
    policy: PolicyFile = None,
    as_json: Json = False,
) -> None:
    """Draft the narrowest rules that cover what was refused, or would have been."""
    current, wanted = optional_policy(policy), Filter(agent, since=parsed("--since", parse_since, since) or "")
    with reading(logs) as traffic:
        draft = learning.learn(
            traffic.attempts(wanted), current or Policy((), ()), time.time(), wildcards=wildcards, per_agent=per_agent
        )
    _show(draft, "set aside", as_json)


def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Another tool's allowlist, or a lock file.")],
    kind: Annotated[Format | None, typer.Option("--format", help="Default: told from the contents.")] = None,
    deny: Annotated[bool, typer.Option("--deny", help="The file is a list of hosts to forbid.")] = False,
    as_json: Json = False,
) -> None:
    """Draft rules from another tool's file, and report each entry that was narrowed or dropped."""
    _show(import_file(file, kind, deny=deny), "narrowed or dropped", as_json)


def _show(draft: Draft, outcome: str, as_json: bool) -> None:
    if as_json:
        return say_json(msgspec.to_builtins(draft))
    print(draft, end="")
    rules = plural(len(draft.allow) + len(draft.deny_explicit), "rule")
    more = f" {len(draft.asides)} {outcome}: the draft's last lines say which." if draft.asides else ""
    return print(f"Drafted {rules}.{more}", file=sys.stderr)
