"""A list of rules, with what is derived from it."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from egressgate.proxy.policy.rules import Rule, RuleIndex
from egressgate.proxy.policy.stripping import fold_name

DIGEST_ENCODER = msgspec.json.Encoder(enc_hook=str)


class RuleSet(tuple[Rule, ...]):
    """The allows or the denies of the top level, or of one team, in the order in which they were written.

    A reload keeps the lists of the teams that did not change, so its cost does not grow with their rules.
    """

    @classmethod
    def of(cls, rules: Iterable[Rule]) -> "RuleSet":
        return rules if isinstance(rules, cls) else cls(rules)

    @cached_property
    def by_host(self) -> RuleIndex:
        return RuleIndex(self)

    @cached_property
    def by_secret(self) -> dict[str, list[Rule]]:
        found: dict[str, list[Rule]] = {}
        for rule in self:
            for credential in rule.credentials:
                found.setdefault(credential.secret, []).append(rule)
        return found

    @cached_property
    def tolerant(self) -> list[Rule]:
        """The rules that some tainted agent may use."""
        return [rule for rule in self if rule.taint or rule.tolerates]

    @cached_property
    def expiries(self) -> list[float]:
        """The Unix times at which rules end, in order."""
        return sorted({rule.expires.timestamp() for rule in self if rule.expires})

    @cached_property
    def meaning(self) -> bytes:
        """The rules as the policy's digest sees them."""
        return b"".join(DIGEST_ENCODER.encode(_for_digest(rule)) for rule in self)

    def prepare(self) -> None:
        """Derive everything now, so that neither a reload nor a client waits for it."""
        _ = self.by_host, self.by_secret, self.tolerant, self.expiries, self.meaning


def _for_digest(rule: Rule) -> Rule:
    """Return the rule as the digest sees it."""
    credential = _without_unused(rule.credential, "keep", "query", "sigv4")
    if credential and "keep" in credential:
        credential["keep"] = sorted(set(map(fold_name, credential.pop("keep"))))
    limits, scan = _without_unused(rule.limits, "tokens"), _without_unused(rule.scan, "redacts")
    if rule.content and not rule.written_requests:
        rule = replace(rule, requests=rule.content.requests_in_digest())
    content = _without_unused(rule.content, "shared_ids", "own", "deny")
    return replace(rule, source="", accept=(), credential=credential, limits=limits, scan=scan, content=content)


def _without_unused(part: msgspec.Struct | None, *keys: str) -> dict[str, Any] | None:
    """Leave out these keys where they are not used, so that a policy from before they existed keeps its digest."""
    fields = msgspec.to_builtins(part, enc_hook=str) if part else {}
    return {key: value for key, value in fields.items() if value or key not in keys} or None
