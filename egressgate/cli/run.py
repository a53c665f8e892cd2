"""`run`: one command in a sandbox. It exits as the command does, 124 on timeout, and 125 for a failure of its own."""

import io
import locale
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, BinaryIO, TextIO

import typer

from egressgate.cli import options
from egressgate.cli.options import parsed
from egressgate.netpolicy.sandbox.backends.docker.hardening import ResourceLimits
from egressgate.netpolicy.sandbox.output import Output
from egressgate.netpolicy.sandbox.sandbox import DEFAULT_IMAGE, OutputLost, Sandbox, SandboxResult
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.common.units import format_size, parse_duration

OWN_FAILURE = 125
_DEFAULTS = ResourceLimits()


def run(
    command: Annotated[list[str], typer.Argument(metavar="CMD", help="The command, after --.")],
    image: Annotated[
        str, typer.Option("--image", metavar="IMAGE", envvar="EGRESSGATE_IMAGE", show_envvar=False)
    ] = DEFAULT_IMAGE,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Its identity. Default: a new name.")] = None,
    principal: Annotated[str | None, typer.Option(metavar="WHO", help="Whom it acts for. Default: you.")] = None,
    env: Annotated[
        list[str] | None, typer.Option("--env", "-e", metavar="K=V", help="None of the host's is passed on.")
    ] = None,
    workspace: Annotated[
        str | None, typer.Option(metavar="DIR[:rw]", help="Mounted at /workspace, read-only unless :rw.")
    ] = None,
    hide: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="A path in the workspace to show as empty.")
    ] = None,
    output: Annotated[str | None, typer.Option(metavar="DIR", help="Mounted at /output, writable.")] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME")] = f"{_DEFAULTS.seconds / 60:g}m",
    cpus: Annotated[float, typer.Option(metavar="N")] = _DEFAULTS.cpus,
    memory: Annotated[str, typer.Option(metavar="SIZE")] = format_size(_DEFAULTS.memory),
    pids: Annotated[int, typer.Option(metavar="N", help="Processes and threads.")] = _DEFAULTS.pids,
    runtime: options.Runtime = None,
    network: options.NetworkName = None,
    policy: options.PolicyFile = None,
    state_dir: options.StateFolder = None,
    admin: options.Admin = None,
    admin_token_file: options.AdminTokenFile = None,
) -> None:
    """Run a command in a hardened container that can reach only the proxy, or with --network none, nothing."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # Exit through the clean-up code.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    stdout, stderr = _binary(sys.stdout), _binary(sys.stderr)
    deadline = time.monotonic()
    try:
        sandbox = Sandbox(
            image,
            agent=agent,
            principal=principal,
            env=dict(map(_assignment, env or ())),
            workspace=workspace and workspace.removesuffix(":rw").removesuffix(":ro"),
            writable_workspace=bool(workspace and workspace.endswith(":rw")),
            hide=hide or (),
            output=output,
            timeout=parsed("--timeout", parse_duration, timeout) or 0,
            cpus=cpus,
            memory=memory,
            pids=pids,
            network=network,
            runtime=runtime,
            policy=policy,
            state_dir=state_dir,
            admin=admin,
            admin_token_file=admin_token_file,
        )
        result = sandbox.run(command, stdin=_standard_input(), stdout=stdout, stderr=stderr)
        status, lines = result.exit_code, list(_summary_lines(result, timeout, memory))
        deadline += sandbox.timeout
    except OutputLost as lost:
        status, lines = OWN_FAILURE, list(_summary_lines(lost.result, timeout, memory))
        if not isinstance(lost.loss.cause, BrokenPipeError):  # A closed pipe, as with `| head`, is expected.
            lines.append(f"egressgate: {lost}")
    except EgressError as error:
        status, lines = OWN_FAILURE, str(error).splitlines()
    raise ChildStatus(status if _say(lines, stderr, deadline - time.monotonic()) else OWN_FAILURE)


class ChildStatus(SystemExit):
    """The command's own exit status, which is passed on whatever it is."""


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise SetupError('--env takes NAME=VALUE. To pass one of your own variables, write NAME="$NAME".')
    return name, value


def _binary(stream: TextIO | None) -> BinaryIO:
    """Return the stream's binary file.

    If it was closed at the start, return one that fails, as its descriptor may be reused.
    """
    return stream.buffer if stream else io.FileIO(os.open(os.devnull, os.O_RDONLY), "w")


def _say(lines: Iterable[str], stderr: BinaryIO, seconds: float) -> bool:
    """Write the lines, and return whether that finished in time. `print` could wait for ever."""
    text = "".join(f"{escape_controls(line)}\n" for line in lines)
    output = Output()
    if text:
        output.write("standard error", stderr, text.encode(locale.getpreferredencoding(), "backslashreplace"))
    return output.finish(seconds) is None


def _standard_input() -> Iterator[bytes]:
    with suppress(OSError):
        while sys.stdin and (data := os.read(0, 2**16)):
            yield data


def _summary_lines(result: SandboxResult, timeout: str, memory: str) -> Iterator[str]:
    if result.timed_out:
        yield f"egressgate: the command was killed after {timeout}. See --timeout."
    if result.out_of_memory:
        yield f"egressgate: a process was killed for using more than {memory}. See --memory."
    if result.warning:
        yield f"egressgate: {result.warning}"
    for refusal in result.refused:
        times = f", {refusal.count} times" * (refusal.count > 1)
        yield f"egressgate: refused {refusal.target or 'a request'} ({refusal.reason}){times}"
        if refusal.suggestion:
            yield f"  To allow it, add under `allow` in the policy:  - {refusal.suggestion}"
        elif refusal.detail:
            yield f"  {refusal.detail}"
