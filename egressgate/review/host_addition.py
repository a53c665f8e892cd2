"""Working out what `allow HOST` adds. It opens what was asked for and no more, whatever rules the host already has.

A new request gets a rule of its own, after the host's others and with their conditions. Put into their `requests`, it
would carry their secret, or pass a content rule unread.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy.addresses import AddressKind, classify
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.load.document import Node, ValueCounter, decode_text, parse_document
from egressgate.proxy.policy.load.entries import read_allows
from egressgate.proxy.policy.load.files import MAX_SIZE, MAX_VALUES, Files
from egressgate.proxy.policy.load.values import read_list
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.patterns import RangePattern, only_host
from egressgate.proxy.policy.policy import Policy
from egressgate.proxy.policy.rules import Rule, default_id
from egressgate.proxy.policy.teams import Team
from egressgate.review.editing import Addition, free_ids, is_allowed, rules_in

READ_ONLY = "GET,HEAD /**"
_LOOPBACK = ("127.0.0.1", "::1")
_CONDITIONS = ("agents", "resolves_to", "expires", "approval", "limits", "scan", "scan_except", "owner", "taint")

type _Entry = dict[str, Any]


class Wish(Struct, frozen=True):
    """What the user asks for."""

    target: str
    requests: Sequence[str] = ()
    resolves_to: Sequence[str] = ()
    purpose: str | None = None
    agent: str | None = None
    with_credential: bool = False


def addition_for(wish: Wish, policy: Policy, files: Files, now: float, team: Team | None) -> Addition:
    """Return what grants the wish, in the file of `team` or else in the top-level one. `files` are the policy's."""
    entry: _Entry = {"host": wish.target}
    wanted = _rule_of(entry, team)
    addresses = list(wish.resolves_to or (_LOOPBACK if str(wanted.host) == "localhost" else ()))
    more = {"purpose": wish.purpose, "agents": wish.agent and [wish.agent], "requests": list(wish.requests)}
    entry |= {key: value for key, value in (more | {"resolves_to": addresses}).items() if value}
    wanted = _rule_of(entry, team)
    _require_possible(wanted)
    rules = _rules_now(wanted, wish.agent, policy, now, team)
    if rules and rules[0].public and (wish.resolves_to or not wish.requests):
        rules = []  # The whole host is wanted, or an address that no public rule reaches.
    if wish.with_credential and not (wish.requests and any(rule.credential for rule in rules)):
        raise SetupError("--with-credential is for a --request to a host whose rule has a `credential`. Remove it.")
    if not rules:
        is_taken = wish.requests and any(rule.id == wanted.id for rule in policy.allows)
        return Addition([_text({"id": next(_numbered_ids(wanted, policy))} | entry if is_taken else entry)], [])
    lacking = [rule for rule in rules if _lacks_addresses(rule, wanted)]
    has_requests = all(is_allowed(pattern, rules) for pattern in wanted.requests)
    if not (wish.requests or wish.resolves_to):
        _require_no_restriction(rules, wanted)
    if has_requests and not lacking:
        _require_granted(wish, wanted, rules)
        return Addition([], [], existing=tuple(rules))
    is_own = rules[0].host == wanted.host
    if has_requests and is_own:
        return Addition([], [], addresses=tuple(addresses), existing=tuple(lacking))
    ids, written = _numbered_ids(wanted, policy), [_entry_of(rule, files) for rule in rules]
    if not wish.agent and len({rule.agents for rule in rules}) > 1:
        raise SetupError(f"{wish.target} has different rules for different agents. Say whose with --agent NAME.")
    # A rule for one name hides the wildcard's rules from that name, so it needs a copy of each.
    entries = [] if is_own else [_without(each, "host", "hosts", "port", "ports", "id", "public") for each in written]
    if rules[0].public:  # Once the name has a rule, the public one leaves it alone on every port.
        for each, rule in zip(entries, rules, strict=True):
            each |= {"host": str(wanted.host), "ports": rule.ports}
    if not has_requests:
        entries.append(_conditions(written, wish.with_credential) | _without(entry, "resolves_to"))
    for each in entries if addresses else ():
        each["resolves_to"] = list(dict.fromkeys([*_listed(each.get("resolves_to")), *addresses]))
    texts = [_text({"id": next(ids), "host": wish.target} | each) for each in entries]
    return Addition(texts, [], existing=tuple(rules))


def _rule_of(entry: _Entry, team: Team | None) -> Rule:
    return rules_in(_text(entry), team)[0]


def _require_possible(wanted: Rule) -> None:
    networks = [wanted.host.network] if isinstance(wanted.host, RangePattern) else wanted.resolves_to
    for network in networks:
        if network.num_addresses == 1 and classify(network.network_address) is AddressKind.METADATA:
            raise SetupError(f"{network.network_address} is a link-local or metadata address. No rule can allow it.")


def _rules_now(wanted: Rule, agent: str | None, policy: Policy, now: float, team: Team | None) -> list[Rule]:
    """Return the rules that decide on the destination today, and that a new rule would stand beside or hide."""
    assert wanted.ports
    if (host := only_host(wanted.host)) is None:
        found = [rule for rule in policy.allows if rule.host == wanted.host and rule.fits(wanted.ports[0])]
    else:
        found = policy.governing(Destination(host, wanted.ports[0]), (agent or team.example_agent) if team else None)
    rules = [rule for rule in found if rule.team == wanted.team and not rule.expired(now)]
    if agent:
        return [rule for rule in rules if rule.is_for(agent)]
    for_all = [rule for rule in rules if rule.agents == wanted.agents]
    # Asking for the whole host is asking for every agent. A rule for only some matters if that would undo it.
    asks_for_part = wanted.requests or wanted.resolves_to
    return for_all or (rules if asks_for_part or all(rule.requests for rule in rules) else [])


def _require_no_restriction(rules: Sequence[Rule], wanted: Rule) -> None:
    if all(rule.requests for rule in rules):
        rule = rules[0]
        raise SetupError(
            f"Rule {rule.id} at {rule.source} allows only some requests to {wanted.host}, and a rule for the whole "
            'host would undo that. Add --read-only or --request "METHOD /path", or edit that rule.'
        )


def _require_granted(wish: Wish, wanted: Rule, rules: Sequence[Rule]) -> None:
    """Raise if the rules allow what is asked for only on other terms, which a rule after them could not change."""
    if all(rule.approval for rule in rules):
        raise SetupError(f"Rule {rules[0].id} at {rules[0].source} asks each time. To stop it, remove its `approval`.")
    for pattern in wanted.requests:
        rule = next((rule for rule in rules if is_allowed(pattern, [rule])), None)
        if rule and isinstance(rule.content, PackagesRule):
            raise SetupError(
                f"Rule {rule.id} at {rule.source} decides on {pattern}, and allows only a registry's reads. "
                "For another address, write a rule with `requests` and an `id` above that one."
            )
        if rule and wish.with_credential and not rule.credential:
            raise SetupError(f"Rule {rule.id} at {rule.source} sends {pattern} with no secret. Remove it first.")


def _lacks_addresses(rule: Rule, wanted: Rule) -> bool:
    is_listed = all(rule.names(each.network_address) and rule.names(each[-1]) for each in wanted.resolves_to)
    return not is_listed or wanted.host_gateway > rule.host_gateway


def _conditions(entries: Sequence[_Entry], with_credential: bool) -> _Entry:
    """Return each condition of the first entry that has it. Only a `model` rule can count tokens."""
    keys = (*_CONDITIONS, *["credential"] * with_credential)
    found = {key: entry[key] for key in keys for entry in reversed(entries) if key in entry}
    if limits := _without(found.pop("limits", None) or {}, "tokens"):
        found["limits"] = limits
    return found


def _entry_of(rule: Rule, files: Files) -> _Entry:
    """Return the entry as it was written, with its aliases expanded and the agents that its include is for."""
    file = rule.source.rpartition(":")[0]
    document: Any = parse_document(decode_text(files.read(Path(file), MAX_SIZE)), ValueCounter(MAX_VALUES)).value
    section = document["egress"].node.value if "egress" in document else document
    for node in read_list(section["allow"].node):
        for each in read_allows(node, file):
            if (each.source, each.host, each.ports) == (rule.source, rule.host, rule.ports) and rule.id.endswith(
                each.id
            ):
                entry = _plain(node) if isinstance(node.value, dict) else {}
                narrowed = rule.agents[bool(rule.team) :]
                if len(narrowed) > 1:  # One entry cannot say both.
                    why = "is limited to some agents by its include too, so no copy of it would be as narrow"
                    raise SetupError(f"Rule {rule.id} at {rule.source} {why}. Add the rule to that file.")
                return entry | {"agents": list(narrowed[0])} if narrowed else entry
    raise SetupError(f"Rule {rule.id} is no longer at {rule.source}. Try again.")


def _plain(node: Node) -> Any:
    if isinstance(node.value, dict):
        return {key: _plain(entry.node) for key, entry in node.value.items()}
    if isinstance(node.value, list):
        return [_plain(item) for item in read_list(node)]
    return node.value


def _numbered_ids(wanted: Rule, policy: Policy) -> Iterator[str]:
    stem = default_id(wanted.host, wanted.ports)[:120]
    return (name for name in free_ids(stem, policy) if name != stem)


def _text(entry: _Entry) -> str:
    """Write an entry. Every value is in quotes, since a sandbox may have chosen it."""
    return "- " + "  ".join(f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in entry.items())


def _without(entry: _Entry, *keys: str) -> _Entry:
    return {key: value for key, value in entry.items() if key not in keys}


def _listed(value: list[str] | str | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []
