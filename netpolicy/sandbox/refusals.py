"""What a sandbox was refused, and the rule that would allow it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.proxy.net.endpoints import parse_endpoint
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.policy.suggestion import explanation, suggestion

_PAGE = 1000


class Refusal(Struct, frozen=True):
    host: str
    port: int | None
    reason: str
    count: int
    suggestion: str | None
    """An entry for `allow`, if one would help."""
    detail: str
    team: str | None = None
    """The agent's team, in whose file the suggestion belongs."""
    owner: str | None = None
    """Whom to ask about it."""

    @property
    def target(self) -> str:
        return join_authority(self.host, self.port)

    @property
    def where_to_allow(self) -> str:
        """Name the file in which the suggestion belongs, and whom to ask."""
        place = f"team {self.team}'s file" if self.team else "the policy"
        if self.team and self.reason == Reason.PRIVATE_ADDRESS:
            place += ", once the team is granted that address"
        return f"{place} (ask {self.owner})" if self.owner else place


class RefusalLog(Struct, frozen=True):
    """Where one sandbox's refusals are on record, and how to tell those of its commands apart."""

    admin: str
    token_file: str
    agent: str
    client: str
    clock_ahead: float
    """How far the proxy's clock is ahead of ours, in seconds."""
    proxy_urls: dict[str, str]
    """The variables that hold the sandbox's login."""

    def labelled(self, label: str) -> dict[str, str]:
        """Return the variables that put this label in the records of a command's traffic."""
        return {name: url.replace("@", f".{label}@") for name, url in self.proxy_urls.items()}

    def since(self, moment: float, label: str | None = None) -> list[Refusal]:
        """Return the refusals since a Unix time. With a label, leave out those that carry another."""
        admin = AdminClient(parse_endpoint(self.admin), Path(self.token_file))
        since = datetime.fromtimestamp(moment + self.clock_ahead, UTC).isoformat()
        # A client that rejects the proxy's certificate was allowed, but to its user it is one more refusal.
        kinds = ({"verdict": "deny"}, {"reason": Reason.CA_NOT_TRUSTED})
        records = (record for kind in kinds for record in self._search(admin, since=since, **kind))
        return summarise(record for record in records if label is None or record.get("label", label) == label)

    def _search(self, admin: AdminClient, **filters: str) -> Iterator[Mapping[str, Any]]:
        """Yield every record of this sandbox that matches, page by page, so that no flood hides an earlier refusal."""
        while True:
            page = admin.get("records", agent=self.agent, client=self.client, limit=_PAGE, **filters)
            yield from page["records"]
            if page["next"] is None:
                return
            filters["cursor"] = page["next"]


def summarise(records: Iterable[Mapping[str, Any]]) -> list[Refusal]:
    """Return one refusal for each destination and reason, in the order in which they first occurred."""
    first: dict[tuple[str, int | None, str], Mapping[str, Any]] = {}
    counts: Counter[tuple[str, int | None, str]] = Counter()
    for record in records:
        key = (record["host"], record["port"], record["reason"])
        if key not in first or record["seq"] < first[key]["seq"]:
            first[key] = record
        counts[key] += record.get("count", 1)
    return [
        Refusal(*key, counts[key], suggestion(record), explanation(record), record.get("team"), record.get("owner"))
        for key, record in sorted(first.items(), key=lambda item: item[1]["seq"])
    ]
