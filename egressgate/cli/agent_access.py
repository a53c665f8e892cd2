"""Giving an agent its way to its model: a key or a subscription, the rules in the policy, and the secrets entry.

Nothing is written until the user has accepted the policy that is there, and is known to have a way to sign in.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import typer
from msgspec import Struct
from msgspec.structs import replace

from egressgate.agents.keys import AgentKey, SecretsFile, keys_of
from egressgate.agents.profile import Launch, Profile, name_for
from egressgate.cli import acceptance, foreground, terminal
from egressgate.cli.allow import allow_packages, extend_policy
from egressgate.cli.policy import start_policy
from egressgate.indexes.clients import lock_file_of
from egressgate.netpolicy.admin_client import AdminClient, NoAnswer
from egressgate.netpolicy.clients.kit import ask_needs
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox.workspace.storage import key_of
from egressgate.proxy.common.errors import EgressError, SetupError, trying_to
from egressgate.proxy.common.state import write_public
from egressgate.proxy.common.trust import make_record_folder, users_state_folder
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.policy.needs import has_public_rule, indexes_of
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.server.state_folder import open_trusted_state
from egressgate.review.editing import rules_in
from egressgate.review.presets.models import PRESETS

_TIME_TO_RELOAD = 15
_TIME_TO_ANSWER = 60
_IS_IT_PRIVATE = (
    "The policy lets the agent read the public web, and any request there can carry data out. If the project is "
    "private, the agent starts tainted, which closes the web. Does this project hold anything private?"
)


class Access(Struct, frozen=True):
    name: str
    """The name of the agent's home, and of its identity unless the user gave one."""
    launch: Launch
    keys: Sequence[AgentKey]
    """The keys that the proxy adds for it."""
    is_subscription: bool
    policy: Policy | None = None
    """None for a proxy that was named, whose policy is its operator's."""
    has_public_rule: bool = False


class AccessSetup(Struct, frozen=True):
    profile: Profile
    project: Path
    deployment: Deployment
    given_agent: str | None
    is_shipped: bool
    yes: bool

    def ask_named_proxy(self) -> Access:
        """Use the keys that the proxy's policy adds, and write nothing."""
        agent = self.given_agent or name_for(self.profile.name, self.project, subscription=False)
        needs, wanted = ask_needs(self.deployment.admin, agent), keys_of(self.profile.presets)
        fix = f"Ask the proxy's operator for the preset {' or '.join(key.preset for key in wanted)}."
        access = self._choose([key for key in wanted if key.variable in needs.placeholders], fix)
        return replace(access, has_public_rule=needs.has_public_rule)

    def prepare_project(self) -> Access:
        """Write what this project lacks, and return once any proxy that it has running has loaded that."""
        settings, wanted = self.deployment.settings, keys_of(self.profile.presets)
        secrets = SecretsFile(open_trusted_state(settings))
        fix = f"Set {' or '.join(str(secrets.variable_of(key)) for key in wanted)}, and run this again."
        access = self._choose([key for key in wanted if secrets.can_supply(key)], fix)
        for key in access.keys:
            if secrets.variable_of(key) == key.variable:
                key.require_for_its_provider()
        policy = None
        if os.path.lexists(settings.policy):
            policy = acceptance.require_accepted(settings, yes=self.yes)
        ids = {rule.id for rule in policy.allows} if policy else set()
        useless = {key.preset for key in wanted if key not in access.keys and not access.is_subscription}
        presets = [name for name in self.profile.presets if name not in ids | useless]
        unlisted = [key for key in access.keys if not secrets.lists(key)]
        if not self.is_shipped and (presets or unlisted):
            self._confirm(presets, unlisted)
        if policy is None:
            start_policy(settings)
            foreground.note(f"wrote {settings.policy}, which lists what sandboxes may reach.")
        added = [name for name in presets if _add_preset(settings, name)]
        if added:
            foreground.note(f"added to {settings.policy}: the preset{'s' * (len(added) > 1)} {', '.join(added)}.")
        if policy is None or added:
            policy = acceptance.require_accepted(settings, yes=self.yes, watch=policy is None)
        if self._offer_packages(policy, self.given_agent or access.name):
            policy = acceptance.require_accepted(settings, yes=self.yes, watch=False)
        for key in unlisted:
            secrets.add(key)
            foreground.note(f"added to {secrets.path}: {key.entry}")
        self._require_rules_for_given_agent(policy, access.name)
        with suppress(NoAnswer):  # It has just ended, and the sandbox will start another.
            if admin := self.deployment.own_admin():
                admin.require_current_version()
                for key in access.keys:
                    _require_key_at(admin, key)
        agent = self.given_agent or access.name
        return replace(access, policy=policy, has_public_rule=has_public_rule(policy, agent))

    def is_private(self, access: Access, given: bool | None) -> bool:
        """Return whether the agent is to start tainted, since no proxy sees it read the project's files.

        The user is asked once, if the agent has a public rule. Until they answer, the project counts as private.
        """
        if given is None and not access.has_public_rule:
            return False
        answer = users_state_folder() / "projects-private" / key_of(self.project)  # No repository can bring one.
        if given is None and answer.exists():
            return answer.read_text() != "no"
        if given is None and not self.yes and terminal.has_person() and not terminal.is_occupied():
            with suppress(terminal.NoReply):
                given = terminal.ask(_IS_IT_PRIVATE, ("yes", "no"), "yes", _TIME_TO_ANSWER) == "yes"
        if given is None:
            foreground.note("this project counts as private, which closes the public web. If not, add --no-private.")
            return True
        with trying_to(f"record the answer in {answer.parent}"):
            make_record_folder(answer.parent)
        write_public(answer, b"yes" if given else b"no")
        return given

    def _choose(self, keys: Sequence[AgentKey], fix: str) -> Access:
        """A key wins over a subscription, as it does in the agents themselves."""
        profile = self.profile
        is_subscription = bool(keys_of(profile.presets) and not keys)
        launch = profile.with_subscription if is_subscription else profile.with_key
        if launch is None:
            raise SetupError(f"{profile.name} needs a key for its model. {fix}")
        name = name_for(profile.name, self.project, subscription=is_subscription)
        return Access(name, launch, keys, is_subscription)

    def _confirm(self, presets: Sequence[str], keys: Sequence[AgentKey]) -> None:
        """Ask first, since a repository or an earlier sandbox may have written the profile."""
        wishes = [f"add the preset {name} to the policy" for name in presets]
        wishes += (f"let sandboxes use your {key.variable}" for key in keys)
        question = f"The profile {self.profile.name} would {', and '.join(wishes)}."
        if not self.yes and not os.isatty(0):
            raise SetupError(f"{question} To agree, add --yes.")
        if not self.yes and not typer.confirm(f"{question} Go on?", err=True):
            raise SetupError("Nothing is changed.")

    def _offer_packages(self, policy: Policy, agent: str) -> bool:
        """Offer a rule for each ecosystem that has a lock file here, once. Return whether any was wanted."""
        if self.yes or not terminal.has_person() or terminal.is_occupied():
            return False
        settings, state, is_wanted = self.deployment.settings, self.deployment.state, False
        for ecosystem in Ecosystem:
            lock_file, asked = lock_file_of(ecosystem, self.project), state.path / f"offered-{ecosystem}"
            if not lock_file or asked.exists() or ecosystem in indexes_of(policy, agent):
                continue
            question = f"This project has {lock_file}. Let sandboxes install {ecosystem} packages from your own index?"
            try:
                answer = terminal.ask(question, ("yes", "no"), "no", _TIME_TO_ANSWER)
            except terminal.NoReply:
                break
            state.create()
            write_public(asked, b"")
            if answer == "yes":
                is_wanted = True
                try:
                    allow_packages(settings, ecosystem, writable=[str(self.project)])
                    continue
                except EgressError as error:
                    foreground.tell(str(error).splitlines())
            foreground.note(f"to allow that later, run `egressgate allow --packages {ecosystem}`.")
        return is_wanted

    def _require_rules_for_given_agent(self, policy: Policy, own_name: str) -> None:
        for rule in policy.allows if self.given_agent else ():
            if rule.is_for(own_name) and not rule.is_for(self.given_agent):
                raise SetupError(
                    f"{self.profile.name} needs the rule {rule.id} at {rule.source}, which is not for the agent "
                    f"{self.given_agent}. Add that name to the rule's `agents`, or remove --agent."
                )


def _add_preset(settings: Settings, name: str) -> bool:
    """Add a preset, and return whether anything was new. A rule whose id is taken stays as the user has it."""
    preset, existing = PRESETS[name], settings.load_policy().allows
    wanted = [rule for text in preset.rules for rule in rules_in(text, None)]
    read_hosts = {rule.host for rule in wanted if rule.scan}
    for rule in existing:
        if rule.host in read_hosts and rule.fits(443) and not (rule.inspect or rule.restricted or rule.agents):
            raise SetupError(
                f"The rule at {rule.source} allows all of {rule.host}, unread, which would cancel the rules of the "
                f"preset {name} and keep the proxy from adding a key. Delete it, and run this again."
            )
    if {rule.id for rule in existing} & {rule.id for rule in wanted}:
        preset = preset._replace(tests=[])  # A test that the user has since deleted must not stop the start.
    return bool(extend_policy(settings, preset).rules)


def _require_key_at(admin: AdminClient, key: AgentKey) -> None:
    """Wait until a running proxy can add the key. It has the variables of whoever started it, which may lack that."""
    deadline = time.monotonic() + _TIME_TO_RELOAD
    while problem := admin.get(f"secrets/{key.secret}")["problem"]:
        if time.monotonic() > deadline:
            raise SetupError(
                f"This project's proxy is already running, and cannot add the secret {key.secret}: {problem}. If it "
                f"was started without {key.variable}, end what uses it and start that again with the variable set. "
                "Or give this agent a proxy of its own, with --state-dir DIR."
            )
        time.sleep(0.05)
