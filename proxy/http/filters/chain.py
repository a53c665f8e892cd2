"""Which filters an admitted request gets. It passes them in this order, and its response in the opposite one."""

from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.filters.credential import AddCredentials, SignAgain, ThroughUpstream
from egressgate.proxy.http.filters.framing import GuardBody, HopByHop
from egressgate.proxy.http.filters.model import ModelFilter
from egressgate.proxy.http.filters.packages import PackagesFilter
from egressgate.proxy.http.filters.protocols import GitFilter, McpFilter
from egressgate.proxy.http.filters.ranges import WidenRanges
from egressgate.proxy.http.filters.redaction import Redact
from egressgate.proxy.http.filters.scan import with_scan
from egressgate.proxy.http.indexes import Indexes
from egressgate.proxy.http.messages import Request
from egressgate.proxy.policy.content_rules import GitRule, GraphqlRule, McpRule, ModelRule
from egressgate.proxy.policy.packages import PackagesRule
from egressgate.proxy.policy.rules import Rule


def filters_for(permit: RequestPermit, request: Request, indexes: Indexes, first: Filter | None = None) -> list[Filter]:
    """`first` may change a request, so all that judges content comes after it."""
    filters: list[Filter] = [first, HopByHop(permit)] if first else [HopByHop(permit)]
    if rule := permit.decision.matched:
        if rule.content or rule.scan:
            filters += with_scan(permit, rule, [_for_content(permit, rule, indexes)] if rule.content else [])
        if rule.credential:
            add = SignAgain if rule.signs_for else AddCredentials
            filters += (WidenRanges(permit), add(permit, rule.credentials), Redact(permit, rule))
    if permit.route.upstream and permit.attempt.plain_http:
        filters.append(ThroughUpstream(permit))
    if request.has_body or first:
        filters.append(GuardBody(permit))
    return filters


def _for_content(permit: RequestPermit, rule: Rule, indexes: Indexes) -> Filter:
    if isinstance(rule.content, PackagesRule):
        return PackagesFilter(permit, rule.content, indexes)
    if isinstance(rule.content, ModelRule):
        return ModelFilter(permit, rule.content.api, has_budget=rule.counts_tokens)
    if isinstance(rule.content, GraphqlRule):
        from egressgate.proxy.http.filters.graphql import GraphqlFilter  # Its library would slow every proxy's start.

        return GraphqlFilter(permit, rule.content)
    assert isinstance(rule.content, GitRule | McpRule)
    return GitFilter(permit) if isinstance(rule.content, GitRule) else McpFilter(permit)
