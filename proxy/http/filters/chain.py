"""Which filters an admitted request gets, and in what order."""

from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.filters.budget import Meter
from egressgate.proxy.http.filters.credential import AddCredentials, SignAgain
from egressgate.proxy.http.filters.decompression import Decompress
from egressgate.proxy.http.filters.git import GitFilter
from egressgate.proxy.http.filters.grpc import DecompressMessages
from egressgate.proxy.http.filters.hop_by_hop import HopByHop
from egressgate.proxy.http.filters.mcp import McpFilter
from egressgate.proxy.http.filters.model import ModelFilter
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.filters.ranges import WidenRanges
from egressgate.proxy.http.filters.redaction import DecompressToRedact, Redact
from egressgate.proxy.http.filters.scan import with_scan
from egressgate.proxy.http.filters.smuggling import GuardBody
from egressgate.proxy.policy.content_rules import ContentRule, GitRule, GraphqlRule, McpRule, ModelRule
from egressgate.proxy.policy.rules import Rule


def filters_for(
    permit: RequestPermit, *, secure: bool, has_body: bool, first: Filter | None, last_hop: Filter | None
) -> list[Filter]:
    """`first` may change a request, so all that judges content comes after it. `last_hop` addresses an upstream."""
    filters: list[Filter] = [first] if first else []
    filters.append(HopByHop(permit, secure=secure))
    if rule := permit.decision.matched:
        filters += _for_rule(permit, rule)
    if last_hop:
        filters.append(last_hop)
    if has_body or first:
        filters.append(GuardBody(permit))
    filters.append(Meter(permit))
    return filters


def _for_rule(permit: RequestPermit, rule: Rule) -> list[Filter]:
    counts_tokens = rule.limits is not None and rule.limits.tokens is not None
    filters = [_for_content(permit, rule.content, counts_tokens)] if rule.content else []
    filters = with_scan(permit, rule, filters)
    reads_response = counts_tokens or isinstance(rule.content, McpRule)
    if credentials := rule.credentials:
        add = SignAgain if rule.signs_for else AddCredentials
        decompress = Decompress(permit) if reads_response else DecompressToRedact(permit, credentials)
        filters += (WidenRanges(permit, credentials), add(permit, credentials))
        filters += (Redact(permit, credentials, decompress), DecompressMessages(permit), decompress)
    elif reads_response:
        filters.append(Decompress(permit))
    return filters


def _for_content(permit: RequestPermit, content: ContentRule, counts_tokens: bool) -> Filter:
    if isinstance(content, ModelRule):
        return ModelFilter(permit, content.api, has_budget=counts_tokens)
    if isinstance(content, GraphqlRule):
        from egressgate.proxy.http.filters.graphql import GraphqlFilter  # Its library would slow every proxy's start.

        return GraphqlFilter(permit)
    return GitFilter(permit) if isinstance(content, GitRule) else McpFilter(permit)
