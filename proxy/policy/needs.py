"""What an agent's sandbox needs in order to work under a policy."""

from typing import TYPE_CHECKING

from msgspec import Struct, field

from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.shortcuts import Service, git_hosts_of, services_of
from egressgate.proxy.policy.taints import Taint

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
    indexes: dict[str, str] = field(default_factory=dict)
    """The package index that clients are to use, by ecosystem."""
    taints: list[Taint] = field(default_factory=list)
    """The taints that the agent's rules could give it."""
    has_public_rule: bool = False


def needs_of(policy: "Policy", agent: str | None, ca_bundle: str, origin_roots: str | None = None) -> ClientNeeds:
    """Return what an agent needs. `ca_bundle` has the proxy's CA; `origin_roots` has only what origins need."""
    rules = [rule for rule in policy.allows if rule.inspect and rule.is_for(agent)]
    variables = (pair for rule in rules for credential in rule.credentials for pair in credential.variables.items())
    roots = ca_bundle if rules or policy.asks_by_default else origin_roots
    services, git_hosts = services_of(policy, agent), git_hosts_of(policy, agent)
    indexes, taints = indexes_of(policy, agent), policy.taints_for(agent)
    placeholders = dict(sorted(variables))
    return ClientNeeds(placeholders, roots, services, git_hosts, indexes, taints, has_public_rule(policy, agent))


def has_public_rule(policy: "Policy", agent: str | None) -> bool:
    return any(rule.public and rule.is_for(agent) for rule in policy.allows)


def indexes_of(policy: "Policy", agent: str | None) -> dict[str, str]:
    """Map each ecosystem to the index of the agent's first rule that allows every name, or else of its first rule."""
    rules = (rule.content for rule in policy.allows if isinstance(rule.content, PackagesRule) and rule.is_for(agent))
    indexes: dict[str, str] = {}
    for rule in sorted(rules, key=lambda each: "*" not in each.names):
        indexes.setdefault(rule.ecosystem.value, rule.index)
    return indexes
