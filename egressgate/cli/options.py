"""Options that several commands share. Those that `serve` also has come from the settings' one declaration."""

from collections.abc import Callable
from enum import StrEnum, auto
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.server.settings import SPECS, Settings, flag, variable

FOLDERS, LIMITS, IDENTITY, PROXY = "Folders", "Limits", "Identity", "Finding the proxy"
"""The headings under which --help puts what a newcomer does not need."""


def under(panel: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel=panel, **settings)


def setting(name: str, panel: str | None = None) -> Any:
    spec = SPECS[name]
    return typer.Option(
        flag(name),
        envvar=variable(name),
        show_envvar=False,
        metavar=spec.metavar or None,
        help=spec.help,
        show_default=spec.default if spec.metavar and spec.default else False,
        rich_help_panel=panel,
    )


class BackendName(StrEnum):
    DOCKER = auto()
    PROCESS = auto()


Backend = Annotated[
    BackendName,
    typer.Option("--backend", envvar="EGRESSGATE_BACKEND", help="Docker, or a process under bubblewrap on Linux."),
]
OnlyHosts = Annotated[
    list[str] | None,
    typer.Option("--only-host", metavar="PATTERN", help="Only these of the allowed hosts.", rich_help_panel=IDENTITY),
]
Taints = Annotated[
    list[str] | None,
    typer.Option("--taint", metavar="NAME", help="Start the agent with this taint.", rich_help_panel=IDENTITY),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
PolicyFile = Annotated[str | None, setting("policy")]
MaxPolicySize = Annotated[str | None, setting("max_policy_size", LIMITS)]
MaxPolicyValues = Annotated[str | None, setting("max_policy_values", LIMITS)]
StateFolder = Annotated[str | None, setting("state_dir", PROXY)]
Admin = Annotated[str | None, setting("admin", PROXY)]
AdminTokenFile = Annotated[str | None, setting("admin_token_file", PROXY)]
NetworkName = Annotated[
    str | None,
    typer.Option(
        "--network",
        metavar="NAME",
        envvar="EGRESSGATE_NETWORK",
        show_envvar=False,
        help="The sandboxes' Docker network. Default: this folder's, or egressgate.",
        rich_help_panel=PROXY,
    ),
]
Subnet = Annotated[str | None, typer.Option("--subnet", metavar="CIDR", help="For a new network. Default: a free /22.")]
Runtime = Annotated[
    str | None, typer.Option("--runtime", metavar="NAME", help="A Docker runtime, such as runsc (gVisor) or kata.")
]
AuditLogFile = Annotated[str | None, setting("audit_log")]
AuditKeyFile = Annotated[str | None, setting("audit_key_file")]


def read_settings(**given: str | None) -> Settings:
    return Settings.read(given)


def policy_settings(
    policy: PolicyFile = None, max_policy_size: MaxPolicySize = None, max_policy_values: MaxPolicyValues = None
) -> Settings:
    return read_settings(policy=policy, max_policy_size=max_policy_size, max_policy_values=max_policy_values)


def parsed[T](flag: str, parse: Callable[[str], T], text: str | None) -> T | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise SetupError(f"Bad value for {flag}: {error}.") from None


def takes(factory: Callable[..., object]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command the options of `factory`, and pass it what `factory` makes of them as its first argument."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        shared, (_, *own) = signature(factory).parameters, signature(command).parameters.values()

        def with_options(**given: object) -> Any:
            return command(factory(**{name: given.pop(name) for name in shared}), **given)

        parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in (*own, *shared.values())]
        with_options.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        with_options.__name__, with_options.__doc__ = command.__name__, command.__doc__
        return with_options

    return decorate


def deployment(
    network: NetworkName = None,
    policy: PolicyFile = None,
    state_dir: StateFolder = None,
    admin: Admin = None,
    admin_token_file: AdminTokenFile = None,
) -> Deployment:
    return Deployment.find(network, policy=policy, state_dir=state_dir, admin=admin, admin_token_file=admin_token_file)


def proxy(
    policy: PolicyFile = None,
    state_dir: StateFolder = None,
    admin: Admin = None,
    admin_token_file: AdminTokenFile = None,
) -> Deployment:
    """The same, for a command that has no use for Docker's network."""
    return deployment(None, policy, state_dir, admin, admin_token_file)
