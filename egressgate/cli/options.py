"""Options that several commands share. Those that `serve` also has come from the settings' one declaration."""

from typing import Annotated, Any

import typer

from proxy.settings import SPECS, Settings, flag, variable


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


Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
PolicyFile = Annotated[str | None, setting("policy")]
MaxPolicySize = Annotated[str | None, setting("max_policy_size")]
MaxPolicyValues = Annotated[str | None, setting("max_policy_values")]
StateFolder = Annotated[str | None, setting("state_dir")]
AuditLogFile = Annotated[str | None, setting("audit_log")]
AuditKeyFile = Annotated[str | None, setting("audit_key_file")]


def read_settings(**given: str | None) -> Settings:
    return Settings.read(given)
