"""`run`: one command in a sandbox of its own."""

from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from egressgate.cli import acceptance, foreground, sandbox_options, terminal
from egressgate.cli.options import takes
from egressgate.netpolicy.sandbox.sandbox import Sandbox, one_command
from egressgate.proxy.common.units import format_size


@takes(sandbox_options.sandbox)
def run(
    sandbox: Sandbox,
    command: foreground.Words,
    tty: foreground.Terminal = False,
    fail_on_refusal: foreground.FailOnRefusal = False,
    refusals: foreground.RefusalsFile = None,
    yes: acceptance.Yes = False,
) -> None:
    """Run a command in a sandbox that can reach only the proxy, or with --network none, nothing."""
    acceptance.ask_if_at_terminal(sandbox, yes=yes)
    in_foreground(sandbox, command, tty, fail_on_refusal, refusals)


def in_foreground(
    sandbox: Sandbox, command: list[str], tty: bool, fail_on_refusal: bool, refusals: Path | None
) -> NoReturn:
    """Run the command with this process's streams, and exit as it does."""
    if tty:
        sandbox = replace(sandbox, env=terminal.variables() | dict(sandbox.env))
    foreground.Foreground(
        words=command,
        has_terminal=tty,
        fail_on_refusal=fail_on_refusal,
        refusals_file=refusals,
        timeout=str(sandbox.timeout),
        memory=sandbox.memory if isinstance(sandbox.memory, str) else format_size(sandbox.memory),
    ).run(
        lambda streams, starting: one_command(
            sandbox, command, streams, foreground.announce_ports, starting, foreground.note
        )
    )
