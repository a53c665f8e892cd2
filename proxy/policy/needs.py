"""What an agent's sandbox needs in order to work under a policy.

None of this allows anything. Each connection is still judged by the policy that is in force when it is made.
"""

import zlib
from collections.abc import Iterator
from ipaddress import IPv4Address
from typing import TYPE_CHECKING

from msgspec import Struct, field

from egressgate.proxy.policy.content_rules import GitRule
from egressgate.proxy.policy.destination import Destination, Host
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.patterns import RangePattern, only_host
from egressgate.proxy.policy.rules import Rule
from egressgate.proxy.policy.taints import Taint

if TYPE_CHECKING:
    from egressgate.proxy.policy.policy import Policy

_LOOPBACK = IPv4Address("127.0.0.1")
_NAMED, _ROOM_FOR_NAMES = IPv4Address("127.128.0.0"), 2**22
_SSH_PORT = 22


class Service(Struct, frozen=True):
    """A port on a sandbox's own loopback that leads to one destination."""

    address: str
    port: int
    destination: str
    name: str | None = None
    """A host name that should mean this address in the sandbox."""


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


def services_of(policy: "Policy", agent: str | None) -> list[Service]:
    """Return a service for each allowed port of the host's loopback, and for each `listen` port."""
    services = [service for rule in policy.allows if rule.is_for(agent) for service in _services(rule)]
    found: dict[tuple[str, int], Service] = {}
    # A rule for the address comes first, since one for the name allows nothing without `resolves_to`.
    for service in sorted(services, key=lambda each: each.destination.startswith("localhost:")):
        found.setdefault((service.address, service.port), service)
    return list(found.values())


def git_hosts_of(policy: "Policy", agent: str | None) -> dict[str, int]:
    """Map each host that has a `git` rule to its HTTPS port, unless the agent may use SSH there too."""
    hosts: dict[str, int] = {}
    for rule in policy.allows:
        host = only_host(rule.host) if isinstance(rule.content, GitRule) and rule.is_for(agent) else None
        if isinstance(host, str) and rule.ports and not _allows_ssh(policy, host, agent):
            hosts.setdefault(host, 443 if 443 in rule.ports else rule.ports[0])
    return hosts


def _services(rule: Rule) -> Iterator[Service]:
    host = only_host(rule.host)
    if isinstance(rule.host, RangePattern) and rule.host.network.is_loopback and rule.names(_LOOPBACK):
        host = _LOOPBACK
    address = _loopback_address(host)
    if host and address:
        yield from (Service(address, port, str(Destination(host, port))) for port in rule.ports or ())
    if rule.listen and (destination := rule.only_destination):
        yield Service(str(_LOOPBACK), rule.listen, str(destination))
        if isinstance(host, str) and not address:
            # Each name has an address of its own, the same under any policy, so two databases can both be at 5432.
            own = str(_NAMED + zlib.crc32(host.encode()) % _ROOM_FOR_NAMES)
            yield from (Service(own, port, str(destination), host) for port in (destination.port, rule.listen))


def _loopback_address(host: Host | None) -> str | None:
    if host == "localhost":
        return str(_LOOPBACK)
    return str(host) if host and not isinstance(host, str) and host.is_loopback else None


def _allows_ssh(policy: "Policy", host: str, agent: str | None) -> bool:
    return any(rule.is_for(agent) for rule in policy.governing(Destination(host, _SSH_PORT), agent))
