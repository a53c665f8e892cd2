"""The routes that search the audit log, sum it up and export it."""

from collections.abc import AsyncIterator

import msgspec
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from egressgate.proxy.access import scopes
from egressgate.proxy.admin import auth
from egressgate.proxy.admin.actions import checked, read_limit
from egressgate.proxy.audit import spreadsheet
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.audit.filter import NAMES, BadFilter, RecordFilter, parse_filter
from egressgate.proxy.audit.index.queries import (
    AGENTS,
    MOST_ROWS,
    OPERATIONS,
    UPLOADERS,
    USE,
    Answer,
    Format,
    Query,
    Ranking,
    Search,
    Summarise,
    Unanswered,
)
from egressgate.proxy.audit.index.searcher import Searcher
from egressgate.proxy.common.text import printable
from egressgate.proxy.common.units import parse_count, parse_switch

_EXPORT_PAGE = 5000
_MEDIA_TYPES = {Format.JSON: "application/json", Format.CSV: "text/csv"}
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
RANKINGS = {
    "agents": AGENTS,
    "uploaders": UPLOADERS,
    "destinations": Ranking(("host", "port", "rule"), USE),
    "refusals": Ranking(("host", "port", "rule", "verdict", "reason"), ("count",)),
    "credentials": Ranking(("credential", "host"), ("passed",), needs="credential"),
}


class RecordRoutes:
    def __init__(self, searcher: Searcher, instance: str, *, has_replicas: bool) -> None:
        self._searcher = searcher
        self._instance, self._has_replicas = instance, has_replicas
        self.routes = [
            Route("/records", self.records),
            Route("/records/export", self.export),
            Route("/records/summary", self.summary),
            Route("/decisions", self.decisions),
        ]

    async def records(self, request: Request) -> Response:
        query = request.query_params
        # Whoever starts a sandbox reads its refusals here, with a scope that only issues the agent's tokens.
        needed = (scopes.READ, scopes.ISSUE) if "agent" in query else (scopes.READ,)
        wanted, format = _read_filter(request, needed, "limit", "cursor", "format", "folded"), _read_format(request)
        if "cursor" in query:
            wanted = replace(wanted, before=checked("cursor", _parse_cursor, query["cursor"]))
        folded = checked("folded", parse_switch, query.get("folded", "false"))
        answer = await self.ask(Search(wanted, read_limit(request), format, folded=folded))
        next = None if answer.next is None else str(answer.next)
        if format is Format.CSV:
            headers = _HEADERS | ({"X-Next-Cursor": next} if next else {})
            return Response(spreadsheet.HEADER + answer.body, headers=headers, media_type=_MEDIA_TYPES[format])
        return _json({"records": msgspec.Raw(f"[{answer.body}]"), "next": next, "covers": self._covers(answer)})

    async def summary(self, request: Request) -> Response:
        wanted = _read_filter(request, (scopes.READ,), "top")
        top = min(checked("top", parse_count, request.query_params.get("top", "10")), MOST_ROWS)
        rankings = RANKINGS | {"operations": OPERATIONS} if wanted.agent else RANKINGS
        summary = await self.summarise(Summarise(wanted, top, rankings, USE, with_new_destinations=True))
        for row in summary["credentials"]:
            row["count"] = row.pop("passed")
        return _json(summary)

    async def decisions(self, request: Request) -> Response:
        wanted = RecordFilter(event="decision", reach=auth.reach(request, scopes.READ).patterns)
        answer = await self.ask(Search(wanted, read_limit(request)))
        return _json({"decisions": msgspec.Raw(f"[{answer.body}]")})

    async def summarise(self, query: Summarise) -> Record:
        answer = await self.ask(query)
        return {"covers": self._covers(answer), **msgspec.json.decode(answer.body)}

    async def export(self, request: Request) -> Response:
        search = Search(_read_filter(request, (scopes.READ,), "format"), _EXPORT_PAGE, _read_format(request), after=0)
        first = await self.ask(search)
        return StreamingResponse(
            self._download(request, search, first),
            headers=_HEADERS | {"Content-Disposition": f'attachment; filename="egressgate-records.{search.format}"'},
            media_type=_MEDIA_TYPES[search.format],
        )

    async def _download(self, request: Request, search: Search, page: Answer) -> AsyncIterator[str]:
        """Yield the matches among the records that there were at the start.

        An error cuts the connection, so that no client takes part of an export for the whole.
        """
        is_json, covers = search.format is Format.JSON, msgspec.json.encode(self._covers(page)).decode()
        yield (f'{{"covers":{covers},"records":[' if is_json else spreadsheet.HEADER) + page.body
        wanted = replace(search.wanted, before=page.newest + 1)
        while (cursor := page.next) is not None:
            wanted = replace(wanted, reach=auth.reach(request, scopes.READ).patterns)
            page = await self.ask(replace(search, wanted=wanted, after=cursor))
            if page.oldest > cursor + 1:
                raise HTTPException(503, "Rotation deleted records before the download reached them.")
            yield "," * (is_json and page.body != "") + page.body
        yield "]}\n" * is_json

    async def ask(self, query: Query) -> Answer:
        try:
            return await self._searcher.ask(query)
        except Unanswered as error:
            raise HTTPException(503, str(error)) from None

    def _covers(self, answer: Answer) -> dict[str, object]:
        span = {"from": answer.first, "to": answer.last}
        return {"instance": self._instance, "others": self._has_replicas, **span, "complete": answer.complete}


def _read_filter(request: Request, needed: tuple[str, ...], *more: str) -> RecordFilter:
    """Return the request's filters, narrowed to the caller's reach. `more` names the route's other parameters."""
    query = request.query_params
    if (agent := query.get("agent")) and "*" not in agent:
        auth.require(request, *needed, agent=agent)
    reach = auth.reach(request, *needed)
    for name in query:
        if name not in (known := (*NAMES, *more)):
            raise HTTPException(400, f"There is no parameter `{printable(name, 40)}`. Use {', '.join(known)}.")
        if len(query.getlist(name)) > 1:
            raise HTTPException(400, f"`{name}` is given more than once. Give it one value.")
    given = {name: query.get(name) for name in NAMES}
    if "since" not in query and "until" not in query:
        given["since"] = "1h"
    try:
        return parse_filter(given, reach.patterns)
    except BadFilter as error:
        raise HTTPException(400, f"Bad `{error.name}`: {error}.") from None


def _read_format(request: Request) -> Format:
    if (text := request.query_params.get("format", Format.JSON)) not in Format:
        raise HTTPException(400, f"Bad `format`: write {' or '.join(Format)}.")
    return Format(text)


def _parse_cursor(text: str) -> int:
    try:
        return parse_count(text)
    except ValueError:
        raise ValueError("give the `next` of the page before, or leave it out for the newest page") from None


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), headers=_HEADERS, media_type=_MEDIA_TYPES[Format.JSON])
