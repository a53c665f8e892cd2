"""The keys that an agent's presets use: which of them the user has, and their entries in the secrets file.

No key is ever written anywhere. An entry names its variable, and is pinned to the hosts of the shipped preset, so a
policy that came with a repository cannot send the key elsewhere.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml
from msgspec import Struct

from egressgate.proxy.access.secrets.sources import Source, load_sources
from egressgate.proxy.common.errors import EgressError, SetupError
from egressgate.proxy.common.state import StateDir, write_public
from egressgate.proxy.policy.load.files import Edited
from egressgate.proxy.server.settings import variable
from egressgate.review.presets.models import PRESETS

_NEW_FILE = "# Where the proxy gets each secret, and the only hosts that it may go to.\nsecrets:\n"
_SECTION = re.compile(r"^secrets:[^\n{]*?(?P<newline>\r?\n)(?=(?:[ \t\r]*(?:#.*)?\n)*(?P<indent> *))", re.MULTILINE)


class AgentKey(Struct, frozen=True):
    preset: str
    secret: str
    variable: str
    """The variable that usually holds the key. In a sandbox it holds the placeholder."""

    @property
    def hosts(self) -> list[str]:
        rules = (yaml.safe_load(text)[0] for text in PRESETS[self.preset].rules)
        return sorted({rule["host"] for rule in rules if rule.get("credential", {}).get("secret") == self.secret})

    @property
    def entry(self) -> str:
        return f"{self.secret}: {{env: {self.variable}, hosts: [{', '.join(self.hosts)}]}}"

    def require_for_its_provider(self) -> None:
        """People keep a gateway's key, or another provider's, in the same variable. That must not go to this one."""
        for name in (self.variable.replace("API_KEY", ending) for ending in ("BASE_URL", "API_BASE")):
            url = os.environ.get(name, "").strip()
            if url and not any(f"{url}/".startswith(f"https://{host}/") for host in self.hosts):
                raise SetupError(
                    f"{name} names another server, so {self.variable} may not be meant for {', '.join(self.hosts)}. "
                    "Unset one of the two. To use that server, give it a rule with a `credential`, and a --profile."
                )


def keys_of(presets: Sequence[str]) -> list[AgentKey]:
    return [AgentKey(name, *secret) for name in presets for secret in PRESETS[name].secrets]


class SecretsFile:
    """The file that this project's proxy reads. It need not exist."""

    def __init__(self, state: StateDir) -> None:
        self._state = state
        self.path = Path(os.environ.get(variable("secrets")) or state.secrets)
        self._sources: Mapping[str, Source] = load_sources(self.path, optional=True)

    def lists(self, key: AgentKey) -> bool:
        return key.secret in self._sources

    def variable_of(self, key: AgentKey) -> str | None:
        """Return the variable that the key comes from, or None if the user keeps it elsewhere, as in a vault."""
        return self._sources[key.secret].env if self.lists(key) else key.variable

    def can_supply(self, key: AgentKey) -> bool:
        name = self.variable_of(key)
        return name is None or bool(os.environ.get(name, "").strip())

    def add(self, key: AgentKey) -> None:
        """Add the key's entry, and leave all else as it is. A file that other projects may share is not written."""
        by_hand = SetupError(f"{self.path} is left as it is. Add this under its `secrets`:  {key.entry}")
        if self.path != self._state.secrets or self.path.is_symlink():
            raise by_hand
        self._state.create()
        before = self.path.read_bytes() if self.path.exists() else _NEW_FILE.encode()
        text = before.decode(encoding := json.detect_encoding(before))
        text = _SECTION.sub(lambda at: f"{at[0]}{at['indent'] or '  '}{key.entry}{at['newline']}", text, count=1)
        after = text.encode(encoding)
        try:
            sources = load_sources(self.path, Edited(self.path, after))
        except EgressError:
            raise by_hand from None
        if key.secret not in sources or not self._sources.items() <= sources.items():
            raise by_hand
        write_public(self.path, after, mode=self.path.stat().st_mode & 0o777 if self.path.exists() else 0o600)
        self._sources = sources
