"""What an agent's sandbox needs in order to work under a policy."""

from typing import TYPE_CHECKING

from msgspec import Struct, field

from egressgate.proxy.policy.shortcuts import Service, git_hosts_of, services_of

if TYPE_CHECKING:
    from egressgate.proxy.policy.policy import Policy


class ClientNeeds(Struct, frozen=True):
    placeholders: dict[str, str] = field(default_factory=dict)
    """Variables with dummy values, because an SDK will not start without its key's variable."""
    ca_bundle: str | None = None
    """The roots to trust, if the public ones are not enough. The proxy's CA is among them only if a rule inspects, or
    under `default: ask`, where the answer "read-only" adds such a rule while the sandbox runs."""
    services: list[Service] = field(default_factory=list)
    git_hosts: dict[str, int] = field(default_factory=dict)
    """The hosts whose SSH remotes are to be used through HTTPS, each with its port."""


def needs_of(policy: "Policy", agent: str | None, ca_bundle: str, origin_roots: str | None = None) -> ClientNeeds:
    """Return what an agent needs. `ca_bundle` has the proxy's CA; `origin_roots` has only what origins need."""
    rules = [rule for rule in policy.allows if rule.inspect and rule.is_for(agent)]
    variables = (pair for rule in rules for credential in rule.credentials for pair in credential.variables.items())
    roots = ca_bundle if rules or policy.asks_by_default else origin_roots
    return ClientNeeds(dict(sorted(variables)), roots, services_of(policy, agent), git_hosts_of(policy, agent))
