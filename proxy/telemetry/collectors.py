"""Metrics that are worked out when they are scraped, so that the traffic pays little or nothing for them."""

import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from operator import itemgetter

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from egressgate.proxy.policy.policy import Policy

_SECONDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)
_NAMED_EXPIRIES = 20
_WEEK = 7 * 24 * 3600


class Tally(Collector):
    """A counter for one thread. The library's own looks up its labels and takes a lock each time."""

    def __init__(self, name: str, help: str, *labels: str) -> None:
        self._about = (f"egress_{name}", help)
        self._labels = labels
        self.counts: defaultdict[tuple[str, ...], int] = defaultdict(int, {} if labels else {(): 0})

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(*self._about, labels=self._labels)
        for values, count in list(self.counts.items()):
            family.add_metric(list(map(str, values)), count)
        yield family


class Timing(Collector):
    """A histogram of seconds, for one thread."""

    def __init__(self, name: str, help: str) -> None:
        self._about = (f"egress_{name}", help)
        self._counts = [0] * (len(_SECONDS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        buckets = zip([*map(str, _SECONDS), "+Inf"], accumulate(self._counts), strict=True)
        yield HistogramMetricFamily(*self._about, buckets=list(buckets), sum_value=self._sum)


class AuditDisk(Collector):
    """Measured at each scrape. A disk that cannot be measured has no samples, because 0 would mean that it is full."""

    def __init__(self) -> None:
        self.measure: Callable[[], tuple[int, int, int]] | None = None
        """Returns the total, used and free bytes."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        free = GaugeMetricFamily("egress_audit_disk_free_bytes", "Room left on the audit log's file system.")
        size = GaugeMetricFamily("egress_audit_disk_size_bytes", "Size of the audit log's file system.")
        if self.measure:
            with suppress(OSError):
                total, _, room = self.measure()
                free.add_metric([], room)
                size.add_metric([], total)
        yield from (free, size)


class Expiries(Collector):
    """Only the next few rules to expire are named, so a scrape costs the same for a policy of any size."""

    def __init__(self) -> None:
        self._ends: list[tuple[float, str]] = []

    def follow(self, policy: Policy) -> None:
        self._ends = sorted((rule.expires.timestamp(), rule.id) for rule in policy.allows if rule.expires)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = time.time()
        past, soon = (bisect_right(self._ends, moment, key=itemgetter(0)) for moment in (now, now + _WEEK))
        yield GaugeMetricFamily("egress_policy_expired_rules", "Allow rules that have expired.", past)
        yield GaugeMetricFamily("egress_policy_expiring_rules", "Allow rules that expire within 7 days.", soon - past)
        named = GaugeMetricFamily(
            "egress_policy_rule_expiry_timestamp_seconds", "When each of the next rules expires.", labels=["rule"]
        )
        for moment, rule in dict.fromkeys(self._ends[past : past + _NAMED_EXPIRIES]):  # Equal twins share an id.
            named.add_metric([rule], moment)
        yield named
