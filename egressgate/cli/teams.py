"""The `--team` option of the commands that work on a policy's files."""

import os
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import typer
from msgspec import Struct

from egressgate.cli.options import parsed, read_settings
from egressgate.proxy.access.secrets.sources import Source, load_sources
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.text import escape_controls
from egressgate.proxy.policy.load.files import ON_DISK, Files
from egressgate.proxy.policy.load.loader import PolicyLoader
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.teams import Team
from egressgate.proxy.server.settings import Settings, variable
from egressgate.proxy.server.state_folder import open_state
from egressgate.review.files import load_for_team, owner_of


def team_option(help: str) -> object:
    return typer.Option("--team", metavar="NAME", help=help)


class ChosenTeam(Struct, dict=True):
    """A policy, and the team in it that a command is about, if any."""

    settings: Settings
    name: str | None

    @classmethod
    def of(cls, settings: Settings, name: str | None, file: Path | None = None) -> "ChosenTeam":
        """Select `file`, or else --policy. A team's file selects that team in the policy that lists it.

        Read by itself, a team's file would be judged without its grants and without the top-level rules.
        """
        path = file or settings.policy
        if not (found := owner_of(path, settings.policy if file else read_settings().policy)):
            return cls(replace(settings, policy=path), name)
        policy, team = Path(os.path.relpath(found[0])), found[1]
        if name not in (None, team):
            raise SetupError(f"{path} is the file of team {team}. Leave out either the file or --team.")
        note(f"{path} is the file of team {team}, so this is read as --policy {policy} --team {team}.")
        return cls(replace(settings, policy=policy), team)

    def load(self, files: Files = ON_DISK) -> Policy:
        """Load the policy, whatever the files of other teams hold."""
        return load_for_team(self._loader, self.name, files)

    def team_in(self, policy: Policy) -> Team | None:
        return parsed("--team", policy.team, self.name)

    @cached_property
    def _loader(self) -> PolicyLoader:
        return self.settings.policy_loader()


def secrets_of_teams(policy: Policy, state_dir: str | None) -> dict[str, Source]:
    """Read the secrets file that `serve` would, if a team's rule uses a secret. Nothing is fetched or run."""
    if not any(team.allows.by_secret for team in policy.teams.values()):
        return {}
    settings = read_settings(secrets=os.environ.get(variable("secrets")), state_dir=state_dir)
    try:
        return load_sources(settings.secrets or open_state(settings).secrets, optional=settings.secrets is None)
    except EgressError as error:  # Whoever keeps a team's file may well be unable to read it.
        note(f"Whether the teams' secrets have `hosts` is not checked. {error}")
        return {}


def note(text: str) -> None:
    print(escape_controls(text), file=sys.stderr)
