"""`run`: one command in a sandbox of its own. `agent` and `sandbox start` share the flags that make a `Sandbox`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from egressgate.cli import acceptance, foreground, options, terminal
from egressgate.cli.options import FOLDERS, IDENTITY, LIMITS, takes, under
from egressgate.netpolicy.sandbox.backends.base import DEFAULT_IMAGE, ResourceLimits
from egressgate.netpolicy.sandbox.sandbox import Sandbox, one_command
from egressgate.netpolicy.sandbox.workspace.mounts import ShareMode, split_mode
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.units import format_size, parse_duration

_IMAGE_VARIABLE = "EGRESSGATE_IMAGE"
_DEFAULTS = ResourceLimits()
DEFAULT_MEMORY = format_size(_DEFAULTS.memory)

Variables = Annotated[
    list[str] | None, typer.Option("--env", "-e", metavar="K=V", help="None of the host's is passed on.")
]


def sandbox(
    backend: options.Backend = options.BackendName.DOCKER,
    image: Annotated[
        str, typer.Option("--image", metavar="IMAGE", envvar=_IMAGE_VARIABLE, help="Its entry point is not used.")
    ] = DEFAULT_IMAGE,
    workspace: Annotated[
        str | None, typer.Option(metavar="DIR[:MODE]", help="At /workspace: read-only, or :rw, :review or :direct.")
    ] = None,
    env: Variables = None,
    publish: Annotated[
        list[str] | None, typer.Option("--publish", "-p", metavar="[HOSTPORT:]PORT", help="Show a port on 127.0.0.1.")
    ] = None,
    output: Annotated[str | None, under(FOLDERS, metavar="DIR[:MODE]", help="At /output, as :rw by default.")] = None,
    mount: Annotated[list[str] | None, under(FOLDERS, metavar="DIR:TARGET[:MODE]", help="A further folder.")] = None,
    hide: Annotated[
        list[str] | None, under(FOLDERS, metavar="PATH", help="A path in a shared folder to leave out.")
    ] = None,
    harmless: Annotated[
        list[str] | None,
        under(FOLDERS, metavar="PATH", help="A path in a shared folder that only looks like a credential."),
    ] = None,
    home: Annotated[str | None, under(FOLDERS, metavar="NAME", help="A home folder that lasts.")] = None,
    host_tools: Annotated[
        bool, under(FOLDERS, "--host-tools", help="Your pyenv, uv, nvm, cargo and Go, read-only.")
    ] = False,
    timeout: Annotated[
        str, under(LIMITS, metavar="TIME", help="When the sandbox is killed.")
    ] = f"{_DEFAULTS.seconds / 60:g}m",
    cpus: Annotated[float | None, under(LIMITS, metavar="N", help="Cores.", show_default=str(_DEFAULTS.cpus))] = None,
    memory: Annotated[
        str | None, under(LIMITS, metavar="SIZE", help="Memory, with no swap.", show_default=DEFAULT_MEMORY)
    ] = None,
    pids: Annotated[
        int | None, under(LIMITS, metavar="N", help="Processes and threads.", show_default=str(_DEFAULTS.pids))
    ] = None,
    agent: Annotated[str | None, under(IDENTITY, metavar="NAME", help="Its identity. Default: a new name.")] = None,
    principal: Annotated[str | None, under(IDENTITY, metavar="WHO", help="Whom it acts for. Default: you.")] = None,
    only_host: options.OnlyHosts = None,
    taint: options.Taints = None,
    runtime: options.Runtime = None,
    network: options.NetworkName = None,
    policy: options.PolicyFile = None,
    state_dir: options.StateFolder = None,
    admin: options.Admin = None,
    admin_token_file: options.AdminTokenFile = None,
) -> Sandbox:
    options.parsed("--timeout", parse_duration, timeout)
    limits: dict[str, Any] = {"cpus": cpus, "memory": memory, "pids": pids}
    is_for_docker_only = backend is not options.BackendName.DOCKER and image == os.environ.get(_IMAGE_VARIABLE)
    folder, mode = split_mode(workspace or "", ShareMode.READ_ONLY)
    if workspace and not folder:
        raise SetupError(f"--workspace {workspace} names no folder. For this one, write .{workspace}")
    return Sandbox(
        DEFAULT_IMAGE if is_for_docker_only else image,
        backend=backend.value,
        agent=agent,
        principal=principal,
        only_hosts=only_host or None,
        taints=taint or (),
        env=assignments(env or ()),
        workspace=folder or None,
        workspace_mode=mode,
        hide=hide or (),
        harmless=harmless or (),
        output=output,
        mounts=mount or (),
        home=home,
        host_tools=host_tools,
        publish=publish or (),
        timeout=timeout,
        network=network,
        runtime=runtime,
        policy=policy,
        state_dir=state_dir,
        admin=admin,
        admin_token_file=admin_token_file,
        **{name: value for name, value in limits.items() if value is not None},
    )


def assignments(given: Iterable[str]) -> dict[str, str]:
    parts = [text.partition("=") for text in given]
    if not all(name and equals for name, equals, _ in parts):
        raise SetupError('--env takes NAME=VALUE. To pass one of your own variables, write NAME="$NAME".')
    return {name: value for name, _, value in parts}


@takes(sandbox)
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
        argv=command,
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
