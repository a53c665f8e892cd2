"""Which filters an admitted request gets, and in what order."""

from functools import lru_cache

from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.filters.budget import Meter
from egressgate.proxy.http.filters.credential import AddCredential
from egressgate.proxy.http.filters.hop_by_hop import HopByHop
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.filters.redaction import Redact
from egressgate.proxy.policy.credentials import Credential


def filters_for(permit: RequestPermit, *, secure: bool, first: Filter | None, last_hop: Filter | None) -> list[Filter]:
    """`first` may change a request, so all that judges content comes after it. `last_hop` addresses an upstream."""
    filters: list[Filter] = [first] if first else []
    filters.append(HopByHop(permit, secure=secure))
    if permit.secret and (rule := permit.decision.matched) and rule.credential:
        filters += _for_credential(rule.credential, permit.secret)
    if last_hop:
        filters.append(last_hop)
    filters.append(Meter(permit))
    return filters


@lru_cache(maxsize=256)
def _for_credential(credential: Credential, secret: str) -> tuple[Filter, Filter]:
    return Redact(credential, secret), AddCredential(credential, secret)
