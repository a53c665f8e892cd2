"""The command line. It exits 0 for yes, 1 for no, and 2 for bad input or usage."""

import atexit
import gc
import io
import os
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from egressgate import __version__
from egressgate.netpolicy.sandbox.delegation import OWN_FAILURE
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.paths import search_path

# --help describes the commands of the first group, and only names the others.
GROUPS = {
    "Start here": {
        "agent": "agent:agent",
        "run": "run:run",
        "init": "policy:init",
        "allow": "allow:allow",
        "changes": "changes:app",
        "console": "access:console",
        "doctor": "checks:doctor",
    },
    "Policy": {
        "check": "check:check",
        "explain": "policy:explain",
        "diff": "diff:diff",
        "learn": "drafts:learn",
        "import": "drafts:import_",
        "schema": "check:schema",
        "trust": "trust:trust",
    },
    "Sandboxes": {
        "sandbox": "sandbox:app",
        "homes": "homes:app",
        "up": "stack:up",
        "down": "stack:down",
        "verify": "checks:verify",
        "net": "net:app",
    },
    "The proxy": {
        "serve": "serve:serve",
        "env": "env:env",
        "backup": "backup:backup",
        "restore": "backup:restore",
        "alerts": "serve:alerts",
        "new-ca": "serve:new_ca",
        "addon-path": "serve:addon_path",
    },
    "Access and records": {
        "token": "access:token_app",
        "approvals": "access:approvals_app",
        "halt": "access:halt",
        "taint": "taints:app",
        "admin": "access:admin_app",
        "audit": "audit:app",
    },
}
(_, _FIRST), *_OTHERS = GROUPS.items()
_EPILOG = "\n\n".join(
    [*(f"{heading}: {', '.join(group)}" for heading, group in _OTHERS), "To learn about one: egressgate COMMAND --help"]
)
_CONTEXT_SETTINGS = {"run": {"allow_interspersed_args": False}}
_PORTABLE = ("check", "explain", "diff", "learn", "import", "schema", "audit")
"""These only read files."""
_START_SANDBOXES = (["agent"], ["run"], ["sandbox", "start"])


class LazyCommands(Mapping[str, Any]):
    """Click commands by name. `groups` has each heading of --help, with the `module:attribute` of its commands."""

    def __init__(self, groups: Mapping[str, Mapping[str, str]], context_settings: Mapping[str, dict[str, Any]]) -> None:
        self._places = {name: (heading, place) for heading, group in groups.items() for name, place in group.items()}
        self._context_settings = context_settings

    def __getitem__(self, name: str) -> Any:
        heading, place = self._places[name]
        found = resolve_name(f"{__package__}.{place}")
        parent = typer.Typer()
        if isinstance(found, typer.Typer):
            parent.add_typer(found, name=name, rich_help_panel=heading)
        else:
            parent.command(name, context_settings=self._context_settings.get(name), rich_help_panel=heading)(found)
        return typer.main.get_group(parent).commands[name]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class _Root(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # A ChainMap writes only to its first mapping, which holds what `app.command` adds.
        self.commands = ChainMap(self.commands, LazyCommands(GROUPS, _CONTEXT_SETTINGS))  # type: ignore[arg-type]

    def list_commands(self, ctx: Any) -> list[str]:
        """A shell's completion gets them all."""
        return list(self.commands if ctx.resilient_parsing else _FIRST)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        for command in _START_SANDBOXES:
            if args[: len(command)] == command and not ctx.resilient_parsing:
                from egressgate.cli.config import standing_flags

                args = [*command, *standing_flags(command[0]), *args[len(command) :]]
        return super().resolve_command(ctx, args)


app = typer.Typer(cls=_Root, no_args_is_help=True, epilog=_EPILOG, pretty_exceptions_enable=False)


def _show_version(context: typer.Context, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        print(f"egressgate {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """An egress-allowlist proxy for sandboxes that run AI agents' code."""
    if sys.platform != "linux" and context.invoked_subcommand not in _PORTABLE:
        raise SetupError(f"`egressgate {context.invoked_subcommand}` needs Linux. Run it in a Linux virtual machine.")


def main() -> None:
    # Most of a short command's objects are modules, which stay. Collecting among them would cost a sixth of its time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    os.environ["PATH"] = search_path()  # Docker's library and the secrets' commands look programs up too.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A purpose may be in any language, the terminal in any.
    try:
        app(prog_name="egressgate")
    except EgressError as error:
        _complain(error)
        sys.exit(_bad_input_status(error))
    except SystemExit as exit:
        sys.exit(_bad_input_status(exit) if exit.code == 2 else exit.code)
    except BrokenPipeError:  # As in `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _complain(error: EgressError) -> None:
    try:
        print(error, file=sys.stderr)
    except OSError:  # Python would try again at exit, and then replace the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _bad_input_status(cause: BaseException) -> int:
    """Return the exit status for bad input. Those that run a command have their own, since 2 could be its status."""
    if sys.argv[1:2] not in (["agent"], ["run"]) and sys.argv[1:3] != ["sandbox", "exec"]:
        return 2
    from egressgate.cli import foreground

    return 2 if isinstance(cause, foreground.ChildStatus) else OWN_FAILURE
