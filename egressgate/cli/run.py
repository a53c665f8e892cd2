"""`run`: one command in a sandbox of its own."""

from dataclasses import replace

from egressgate.cli import foreground, sandbox_options, terminal
from egressgate.cli.options import takes
from egressgate.netpolicy.sandbox.sandbox import Sandbox, one_command


@takes(sandbox_options.sandbox)
def run(
    sandbox: Sandbox,
    command: foreground.Words,
    tty: foreground.Terminal = False,
    fail_on_refusal: foreground.FailOnRefusal = False,
    refusals: foreground.RefusalsFile = None,
) -> None:
    """Run a command in a sandbox that can reach only the proxy, or with --network none, nothing."""
    if tty:
        sandbox = replace(sandbox, env=terminal.variables() | dict(sandbox.env))
    foreground.Foreground(
        has_terminal=tty,
        fail_on_refusal=fail_on_refusal,
        refusals_file=refusals,
        timeout=str(sandbox.timeout),
        memory=sandbox.memory if isinstance(sandbox.memory, str) else sandbox_options.DEFAULT_MEMORY,
    ).run(
        lambda streams, starting: one_command(
            sandbox, command, streams, foreground.announce_ports, starting, foreground.note
        )
    )
