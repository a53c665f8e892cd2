"""What each running sandbox has done, for the summary that its own user gets.

This is in memory only, since it has the paths of refused requests, which the log must not hold. Its size is fixed
however much a sandbox sends.
"""

import re
import time
from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.messages import MOST_HIDDEN, MOST_HOSTS, MOST_ROUTES, RefusedRoute, Traffic
from egressgate.proxy.common.text import printable
from egressgate.proxy.policy.decision import Decision
from egressgate.proxy.policy.request_rules import HttpRequest
from egressgate.proxy.policy.suggestion import MAX_ROUTE, may_allow_route

_MOST_COMMANDS = 64
_MOST_REFUSALS = 40
_MOST_SANDBOXES = 4096
_END_OF_PATH = re.compile(r"[?#]|(?<=;)")


class _Sums(Struct):
    hosts: dict[str, None] = {}
    tokens: int = 0
    tokens_estimated: bool = False
    redacted: set[str] = set()
    hidden: dict[str, str] = {}

    def add(self, record: Record) -> None:
        self.tokens += record.get("tokens", 0)
        self.tokens_estimated |= "tokens_estimated" in record
        if kinds := record.get("redacted"):
            self.redacted.update(kinds.split(", "))
        for release, reason in reversed(record.get("hidden", {}).items()):
            self.hidden.pop(release, None)
            self.hidden[release] = reason
            _made_room(self.hidden, MOST_HIDDEN)
        if (record["bytes_up"] or record["bytes_down"]) and len(self.hosts) < MOST_HOSTS:
            self.hosts[record["host"]] = None


class _Tally(_Sums):
    commands: dict[str, _Sums] = {}
    """The sums of the latest commands, by their labels."""
    routes: dict[tuple[object, ...], dict[str, RefusedRoute]] = {}


class Tallies:
    """One tally for each token that names a container, until the token is revoked."""

    def __init__(self) -> None:
        self._by_token: dict[str, _Tally] = {}

    def note(self, record: Record, line: bytes) -> None:
        """Count a record that was written."""
        if "container" not in record:
            return
        if record["event"] == "token" and record["action"] == "revoked":
            self._by_token.pop(record["token"], None)
        elif "bytes_up" in record:
            tally = self._tally_of(record)
            tally.add(record)
            if label := record.get("label"):
                _made_room(tally.commands, _MOST_COMMANDS).setdefault(label, _Sums()).add(record)

    def note_refusal(self, client: Record, decision: Decision, request: HttpRequest) -> None:
        """Keep the route of a request that a rule refused. With no rule, it was the host that was refused."""
        if "container" not in client or not decision.matched or decision.matched.quiet:
            return
        refusals, label = self._tally_of(client).routes, client.get("label")
        routes = _made_room(refusals, _MOST_REFUSALS).setdefault(
            (decision.host, decision.port, decision.reason, label), {}
        )
        route = f"{request.method} {_END_OF_PATH.split(request.target, maxsplit=1)[0]}"[: 2 * MAX_ROUTE]
        if route in routes:
            routes[route].last = time.time()
        elif len(routes) < MOST_ROUTES:
            routes[route] = RefusedRoute(
                host=decision.host,
                port=decision.port,
                reason=decision.reason,
                route=route,
                may_be_allowed=may_allow_route(decision, route),
                has_credential=bool(decision.matched.credential),
                label=label,
                last=time.time(),
            )

    def traffic(
        self, token_id: str, label: str | None, open_hosts: Iterable[str], conceal: Callable[[str], str]
    ) -> Traffic:
        """Sum up a token's traffic, or one command's. `open_hosts` have connections with no closing record yet."""
        tally, shown = self._by_token.get(token_id, _Tally()), []
        for each in (each for routes in tally.routes.values() for each in routes.values()):
            route = printable(" ".join(map(conceal, each.route.split(" ", 1))), MAX_ROUTE)
            shown.append(replace(each, route=route, may_be_allowed=each.may_be_allowed and route == each.route))
        sums = tally.commands.get(label, _Sums()) if label else tally
        hosts = list(sums.hosts | dict.fromkeys(open_hosts))[:MOST_HOSTS]
        return Traffic(
            hosts=hosts,
            tokens=sums.tokens,
            tokens_estimated=sums.tokens_estimated,
            redacted=sorted(sums.redacted),
            hidden=dict(reversed(sums.hidden.items())),
            refused_routes=shown,
        )

    def _tally_of(self, record: Record) -> _Tally:
        if (tally := self._by_token.get(record["token"])) is None:
            tally = _made_room(self._by_token, _MOST_SANDBOXES)[record["token"]] = _Tally()
        return tally


def _made_room[K, V](entries: dict[K, V], most: int) -> dict[K, V]:
    """Drop the oldest entry if there are too many."""
    if len(entries) > most:
        del entries[next(iter(entries))]
    return entries
