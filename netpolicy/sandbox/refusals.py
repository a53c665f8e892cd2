"""What a sandbox was refused, and the command or the rule that would allow it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import Struct, convert

from egressgate.netpolicy.admin_client import AdminClient
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import MOST_ROUTES, RefusedRoute, Traffic
from egressgate.proxy.net.endpoints import parse_endpoint
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.destination import join_authority
from egressgate.proxy.policy.suggestion import command_for, explanation, route_flags, suggestion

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
    requests: tuple[str, ...] = ()
    """The method and path of the first few requests, if a rule refused them."""
    command: str | None = None
    """The `egressgate allow` command that would allow just this, if there is one. It is safe to give to a shell."""
    packages: str | None = None
    """The ecosystem, if `command` is for a package index. Only the command line finds that out."""
    index: str | None = None
    """That index, if it is not the one that the user's own client uses."""

    @property
    def target(self) -> str:
        return join_authority(self.host, self.port)

    @property
    def lacked_only_a_rule(self) -> bool:
        """Whether `command` allows the whole destination, and not a route of it or an address that is not public."""
        return bool(self.command) and not self.requests and self.reason != Reason.PRIVATE_ADDRESS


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
    token_id: str = ""

    def labelled(self, label: str) -> dict[str, str]:
        """Return the variables that put this label in the records of a command's traffic."""
        return {name: url.replace("@", f".{label}@") for name, url in self.proxy_urls.items()}

    def since(self, moment: float, label: str | None = None) -> list[Refusal]:
        """Return the refusals since a Unix time. With a label, leave out those that carry another."""
        moment += self.clock_ahead
        since = datetime.fromtimestamp(moment, UTC).isoformat()
        # A client that rejects the proxy's certificate was allowed, but to its user it is one more refusal.
        kinds = ({"verdict": "deny"}, {"reason": Reason.CA_NOT_TRUSTED})
        records = (record for kind in kinds for record in self._search(since=since, **kind))

        def is_wanted(their_label: str | None) -> bool:
            return label is None or their_label in (None, label)

        def routes() -> list[RefusedRoute]:
            return [each for each in self.traffic().refused_routes if each.last >= moment and is_wanted(each.label)]

        return summarise((record for record in records if is_wanted(record.get("label"))), routes)

    def traffic(self, label: str = "") -> Traffic:
        """Return what the proxy remembers of the sandbox's traffic, or one command's. It is nothing if that fails."""
        try:
            return convert(self._admin().get(f"tokens/{self.token_id}/traffic", label=label), Traffic)
        except SetupError:
            return Traffic()

    def _admin(self) -> AdminClient:
        return AdminClient(parse_endpoint(self.admin), Path(self.token_file))

    def _search(self, **filters: str) -> Iterator[Mapping[str, Any]]:
        """Yield every record of this sandbox that matches, page by page, so that no flood hides an earlier refusal."""
        while True:
            page = self._admin().get("records", agent=self.agent, client=self.client, limit=_PAGE, **filters)
            yield from page["records"]
            if page["next"] is None:
                return
            filters["cursor"] = page["next"]


def summarise(records: Iterable[Mapping[str, Any]], routes: Callable[[], list[RefusedRoute]] = list) -> list[Refusal]:
    """Return one refusal for each destination and reason, in the order in which they first occurred.

    Those of a `quiet` rule are left out. `routes` is called only if a rule refused something.
    """
    first: dict[tuple[str, int | None, str], Mapping[str, Any]] = {}
    counts: Counter[tuple[str, int | None, str]] = Counter()
    for record in (record for record in records if not record.get("quiet")):
        key = (record["host"], record["port"], record["reason"])
        if key not in first or record["seq"] < first[key]["seq"]:
            first[key] = record
        counts[key] += record.get("count", 1)
    known = routes() if any(record.get("rule") for record in first.values()) else []
    return [
        _refusal(record, counts[key], [each for each in known if (each.host, each.port, each.reason) == key])
        for key, record in sorted(first.items(), key=lambda item: item[1]["seq"])
    ]


def _refusal(record: Mapping[str, Any], count: int, routes: Sequence[RefusedRoute]) -> Refusal:
    shown = dict(list({each.route: each for each in routes}.items())[:MOST_ROUTES])
    allowed = [route for route, each in shown.items() if each.may_be_allowed]
    flags = route_flags(allowed, with_credential=any(shown[route].has_credential for route in allowed))
    return Refusal(
        host=record["host"],
        port=record["port"],
        reason=record["reason"],
        count=count,
        suggestion=suggestion(record),
        detail=explanation(record),
        team=record.get("team"),
        owner=record.get("owner"),
        requests=tuple(shown),
        command=command_for(record, flags),
    )
