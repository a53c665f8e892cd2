"""`sandbox`: a sandbox that lasts, from a shell."""

import json
import posixpath
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated

import typer
from msgspec.structs import asdict

from egressgate.cli import acceptance, foreground, options, run, terminal
from egressgate.cli.options import parsed, takes
from egressgate.netpolicy.sandbox import attachment
from egressgate.netpolicy.sandbox.attachment import SandboxEnding
from egressgate.netpolicy.sandbox.command import RunningCommand, Streams
from egressgate.netpolicy.sandbox.daemon import keep
from egressgate.netpolicy.sandbox.handle import STOPPED, Handle
from egressgate.netpolicy.sandbox.running import RunningSandbox
from egressgate.netpolicy.sandbox.sandbox import Sandbox
from egressgate.netpolicy.sandbox.transfer import MAX_COPY
from egressgate.netpolicy.sandbox.turns import in_a_thread
from egressgate.proxy.common.errors import SetupError, escaped_error
from egressgate.proxy.common.text import plural, some_of
from egressgate.proxy.common.units import format_size, format_time, parse_duration, parse_size

app = typer.Typer(help="A sandbox that lasts, for many commands.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="As `sandbox start` printed it.")]
_LONGEST_DELAY = 3


@app.command()
@takes(run.sandbox)
def start(
    sandbox: Sandbox,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Default: a new name.")] = None,
    yes: acceptance.Yes = False,
) -> None:
    """Start a sandbox that lasts until it is stopped or reaches its --timeout, and print its name."""
    acceptance.ask_if_at_terminal(sandbox, yes=yes, watch=False)
    box = RunningSandbox.attach(keep(sandbox, name, foreground.note, resolve_name("egressgate.cli:main")))
    foreground.announce_ports(box.ports)
    print(box.name)


@app.command("exec")
def exec_(
    name: Name,
    command: foreground.Words,
    tty: foreground.Terminal = False,
    env: run.Variables = None,
    cwd: Annotated[str | None, typer.Option(metavar="DIR", help="The command's folder in the sandbox.")] = None,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Default: the time that is left.")] = None,
    fail_on_refusal: foreground.FailOnRefusal = False,
    refusals: foreground.RefusalsFile = None,
) -> None:
    """Run a command in a sandbox, and exit as `run` does."""
    seconds = parsed("--timeout", parse_duration, timeout)
    variables = (terminal.variables() if tty else {}) | run.assignments(env or ())

    def spawn(streams: Streams, starting: Callable[[], object]) -> RunningCommand:
        box = RunningSandbox.attach(name)
        starting()
        return box.spawn(command, cwd=cwd, env=variables, timeout=seconds, **asdict(streams))

    foreground.Foreground(
        argv=command,
        has_terminal=tty,
        fail_on_refusal=fail_on_refusal,
        refusals_file=refusals,
        timeout=timeout or "the time that its sandbox had left",
        memory="the sandbox's memory",
    ).run(spawn)


@app.command()
def cp(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A path here, or NAME:PATH in a sandbox.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="If it is a folder, the copy goes inside it.")],
    limit: Annotated[str, typer.Option(metavar="SIZE", help="The most to copy out.")] = format_size(MAX_COPY),
) -> None:
    """Copy a file or a folder into or out of a sandbox. End a folder with /. to copy only its contents."""
    foreground.exit_on_signals()
    (source_box, source), (target_box, target) = _place(source), _place(target)
    try:
        if source_box and not target_box:
            _copy_out(source_box, source, target, parsed("--limit", parse_size, limit) or MAX_COPY)
        elif target_box and not source_box:
            is_folder = target_box.exec(["sh", "-c", '[ -d "$1" ]', "sh", target]).exit_code == 0
            target_box.copy_in(source, _inside(target, source) if is_folder else target)
        else:
            raise SetupError("Name a sandbox on exactly one side, as in `cp NAME:out.json .` or `cp job.py NAME:`.")
    except OSError as error:
        raise escaped_error(f"Cannot copy: {error.filename or target}: {error.strerror}.") from None


@app.command("list")
def list_(as_json: options.Json = False) -> None:
    """List your sandboxes from `sandbox start`, and say once what became of those that have ended."""
    daemons, ended = attachment.survey()
    running = [status.info for status in daemons.values() if status and not status.how_it_ended]
    running.sort(key=lambda info: info.started)
    for name, status in daemons.items():
        if not status:
            foreground.note(f"the sandbox {name} does not answer. It may still be starting.")
        elif status.how_it_ended:
            foreground.note(f"the sandbox {name} {status.how_it_ended}, and is being removed.")
    if as_json:
        shown = ("name", "backend", "agent", "ports")
        rows = [{key: getattr(info, key) for key in shown} | {"expires": format_time(info.expires)} for info in running]
        endings = [{"name": each.name, "how": each.reason, "warnings": each.warnings} for each in ended]
        print(json.dumps({"sandboxes": rows, "ended": endings}, indent=2))
        return
    for info in running:
        ports = "".join(f"  127.0.0.1:{host}->{inside}" for inside, host in info.ports.items())
        print(f"{info.name}  {info.backend}  agent {info.agent}  until {format_time(info.expires)}{ports}")
    if not running:
        print("There are no sandboxes.")
    _tell(ended)


@app.command()
def stop(name: Name) -> None:
    """Kill what runs in a sandbox, remove it, revoke its token, and list what it changed, reached and was refused."""
    kept = attachment.Attachment(name)
    try:
        handle = Handle(kept.info(), kept, kept.stop)
    except attachment.NoSuchSandbox:
        if not (ended := attachment.ended(name)):
            raise
        _tell(ended)
        return
    # A proxy that the sandbox started ends with it, so it is asked first. But no flood may put off the stop for long.
    asked = in_a_thread(lambda: (handle.traffic(), *handle.refusals_or_warning(handle.info.started)), daemon=True)
    futures.wait([asked], _LONGEST_DELAY)
    if ending := kept.stop():
        _tell([ending], is_expected=ending.how == STOPPED)
    else:
        _tell(attachment.ended(name))
    traffic, refused, unknown = asked.result()
    foreground.tell(
        [
            *(f"egressgate: {warning}" for warning in unknown),
            *foreground.refusal_lines(refused or (), handle.info.policy),
            *foreground.traffic_lines(traffic),
        ]
    )


def _tell(endings: Sequence[SandboxEnding], *, is_expected: bool = False) -> None:
    """Say how each sandbox ended, with its warnings and changes. What could be written is not kept any longer."""
    for ending in endings:
        heading = [] if is_expected else [f"the sandbox {ending.name} {ending.reason}."]
        lines = [f"egressgate: {line}" for line in (*heading, *ending.warnings)]
        if foreground.tell([*lines, *foreground.change_lines(ending.changes())]):
            ending.forget()


def _place(text: str) -> tuple[RunningSandbox | None, str]:
    name, colon, path = text.partition(":")
    return (RunningSandbox.attach(name), path or ".") if colon and attachment.is_name(name) else (None, text)


def _inside(folder: str, source: str) -> str:
    name = posixpath.basename(source.rstrip("/"))
    return folder if name in (".", "..") else posixpath.join(folder, name)


def _copy_out(box: RunningSandbox, source: str, target: str, limit: int) -> None:
    is_folder = target.endswith("/") or (Path(target).is_dir() and not Path(target).is_symlink())
    if left_out := box.copy_out(source, _inside(target, source) if is_folder else target, limit):
        kinds = "a device, a pipe, or a link that leads out of the copy"
        foreground.tell([f"egressgate: left out {plural(len(left_out), 'name')}, each {kinds}: {some_of(left_out)}"])
