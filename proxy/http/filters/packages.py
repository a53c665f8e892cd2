"""The `packages` rule. A download is judged by its own date, and an index is shown without what would be refused.

A package's name is judged before anything about it is asked of the registry. The date comes from the package's page in
the index, which the proxy fetches itself if no client has asked for it.
"""

import asyncio
import re
import time
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from heapq import nlargest
from urllib.parse import urljoin

from msgspec.structs import replace

from egressgate.proxy.advisories.lists import ListUnavailable
from egressgate.proxy.common.text import printable
from egressgate.proxy.common.units import format_size
from egressgate.proxy.common.version import __version__
from egressgate.proxy.content.errors import ContentTooLarge, Unreadable
from egressgate.proxy.content.packages import index_request, read_index
from egressgate.proxy.content.packages.index import Filtered, IndexPage
from egressgate.proxy.gate.connection import Via
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.ledger import Account
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.filters.base import QUICK_SIZE, ContentFilter, read_whole
from egressgate.proxy.http.indexes import Dates, Indexes, ListedFile, Page, PageFetch
from egressgate.proxy.http.messages import NO_BODY, Body, Headers, Request, Response
from egressgate.proxy.policy.decision import Decision, Reason, Refused, Verdict
from egressgate.proxy.policy.destination import Url, parse_url
from egressgate.proxy.policy.ecosystems import version_key
from egressgate.proxy.policy.operations import Operation, summarise
from egressgate.proxy.policy.package_routes import PackageRoute, RouteKind, route_of
from egressgate.proxy.policy.packages import Package, PackagesRule, judge_packages, package_operation
from egressgate.proxy.policy.request_rules import HttpRequest

MAX_INDEX = 2**27
"""npm lets a package's page grow to 100 MB."""
_PASSED_ON = frozenset(
    (
        *("host", "connection", "user-agent", "authorization", "accept", "accept-encoding", "cache-control"),
        *("range", "if-range", "if-none-match", "if-modified-since"),
    )
)
"""Others, such as X-Forwarded-Prefix, could let a sandbox choose where the registry's redirect leads."""
_CLIENT = re.compile(r"[A-Za-z-]{1,16}[/ ][0-9]{1,3}(?:\.[0-9]{1,3}){0,2}")
"""The start of a User-Agent. Python's index publishes the rest in its statistics, where anyone could read it."""
_OWN_AGENT = f"egressgate/{__version__}"
_REDIRECTS, _NO_SUCH_PACKAGE = (301, 302, 303, 307, 308), (404, 410, 451)
_MOST_REDIRECTS = 5
_TIMEOUT = 10
"""Seconds for which a request waits for another client's fetch of a page. That client may be stalling on purpose."""
_MOST_HIDDEN = 3
_QUICK_WEIGHT = 2**16


class PackagesFilter(ContentFilter):
    _route: PackageRoute
    _url: Url
    _accept: str | None = None
    """The client's own, if the answer is to be filtered."""
    _is_head = False
    _index: IndexPage | None = None
    _reading: PageFetch | None = None

    def __init__(self, permit: RequestPermit, rule: PackagesRule, indexes: Indexes) -> None:
        self.permit, self._rule, self._indexes = permit, rule, indexes
        self._client = (permit.connection.client, permit.connection.agent)

    async def judge(self, request: Request) -> None:
        permit, rule = self.permit, self._rule
        self._url = Url("https" if permit.attempt.secure else "http", permit.destination, request.target)
        http = request.for_rules()
        route, redirected = route_of(rule, permit.destination, http), self._redirected(http)
        if redirected and (route is None or route.must_be_listed):
            route = redirected
        if route is None:
            raise permit.refuse(Denial(Reason.REQUEST_NOT_ALLOWED, self._why_no_route(request)))
        self._route = route
        try:
            await permit.services.advisories.wait_for(rule)
            package = self._with_advisory(Package(route.name, route.version)) if route.name else None
        except ListUnavailable as error:
            raise permit.refuse(Denial(Reason.ADVISORIES_UNAVAILABLE, str(error))) from None
        is_lookup = permit.via is Via.LOOKUP
        if package and route.key and not is_lookup:
            package = await self._with_date(package, route.key)
        await self.authorize([self._operation(package, request)] if package else ())
        if route.kind is not RouteKind.AUDIT:
            request.headers = request.headers.without(request.headers.keys() - _PASSED_ON)
            client = _CLIENT.match(request.headers.get("user-agent", ""))
            request.headers = request.headers.replacing("User-Agent", client[0] if client else _OWN_AGENT)
        if package and route.kind is RouteKind.INDEX and not is_lookup and self._may_hide(package.name):
            await self._ask_for_page(request, package.name, is_redirected=redirected is not None)

    async def response(self, response: Response) -> None:
        if response.is_interim:
            return
        if url := _location(self._url, response):
            self._note_redirect(url)
        if self._accept is not None and (response.status < 300 or response.status == 304):
            await self._show_page(response, self._accept)
        self._end_reading(None)
        if self._is_head:  # The origin was sent a GET.
            response.body, response.has_body = NO_BODY, False

    def abandoned(self, reason: Reason) -> None:
        self._end_reading(None)

    def _with_advisory(self, package: Package) -> Package:
        advisory = self.permit.services.advisories.find(self._rule, package.name, package.version)
        return replace(package, advisory=advisory) if advisory else package

    def _operation(self, package: Package, request: Request) -> Operation:
        """Only a download or a refusal is on record under its version, so that a search finds who installed it."""
        operation = package_operation(package)
        is_download = self._route.kind is RouteKind.DOWNLOAD and request.method == "GET"
        if is_download or self._rule.judge(package, time.time()):
            return operation
        return replace(operation, name=package.name)

    def _why_no_route(self, request: Request) -> str:
        detail = f"Rule {self.permit.decision.rule} allows only {self._rule.scope}."
        if request.method not in ("GET", "HEAD"):
            return detail
        fix = "Check the rule's `index`, or allow the address in a rule with no `packages`."
        return f"{detail} This address does not show which package it is for. {fix}"

    # Redirects. The address that a request is sent on to is judged as that request was.

    def _note_redirect(self, url: Url) -> None:
        told, route = route_of(self._rule, url.destination, HttpRequest("GET", url.path.partition("?")[0])), self._route
        if route.kind is not RouteKind.AUDIT and (not told or (told.name, told.version) == (route.name, route.version)):
            self._indexes.note_redirect(self.permit.connection, self._rule.index, url, route)

    def _redirected(self, request: HttpRequest) -> PackageRoute | None:
        is_a_read = request.method in ("GET", "HEAD") and not (request.has_body or request.overrides)
        return self._indexes.redirected(self.permit.connection, self._rule.index, self._url) if is_a_read else None

    # A download's date.

    async def _with_date(self, package: Package, key: str) -> Package:
        """Add its date, if the decision turns on that. Raise `Refused` if its page cannot be had, or lacks it."""
        rule, route, now = self._rule, self._route, time.time()
        if rule.judge(replace(package, published=0), now):
            return package
        needs_date = rule.judge(package, now) is not None
        if not (needs_date or route.must_be_listed):
            return package
        try:
            listing = await self._listing(key, needs_date=needs_date)
        except Refused as refused:
            cause = refused.decision
            detail = f"The index at {cause.target} must be read first, and that failed. {cause.detail}"
            self._refuse(package, cause.reason, detail, cause.retry_after)
            return package
        if not listing.is_listed:
            what = "it may be another package's" if route.must_be_listed else "its age cannot be told"
            fix = "Check the rule's `index`. If the package is private, give the rule a `credential`."
            self._refuse(package, self._reason_if_unknown, f"The index does not list this file, so {what}. {fix}")
        return replace(package, published=listing.published)

    @property
    def _reason_if_unknown(self) -> Reason:
        return Reason.PACKAGE_NOT_ALLOWED if self._route.must_be_listed else Reason.PACKAGE_TOO_NEW

    def _refuse(self, package: Package, reason: Reason, why: str, retry_after: int | None = None) -> None:
        """Raise `Refused`. In report mode the request goes on instead, as a file with no date."""
        permit, operation = self.permit, summarise([package_operation(package)])
        refusal = permit.decision.overruled(reason, f"Rule {permit.decision.rule} cannot judge {operation}. {why}")
        refusal = replace(refusal, operation=operation, retry_after=retry_after)
        if not permit.only_reports:
            raise permit.refuse(refusal)
        if not self._rule.judge(package, time.time()):  # Or its own decision will report it.
            permit.report(replace(refusal, verdict=Verdict.WOULD_DENY))

    async def _listing(self, key: str, *, needs_date: bool) -> ListedFile:
        """What is kept is used only if this client could fetch the page now, so a halt or a deny holds for it too."""
        target, accept = index_request(self._rule, self._route)
        url = replace(self._rule.index_url, path=target)
        decision = self.permit.decide_on(url)
        if decision.verdict is Verdict.DENY or not decision.matched:
            raise Refused(decision)
        page = Page.under(decision.matched, self.permit.connection.agent, url, accept)
        kept = partial(self._indexes.listing, page, key, needs_date=needs_date)
        if listing := kept():
            return listing
        async with _holding_nothing(self.permit.account):
            await self._read_by_another(page)
            return kept() or ListedFile.of(key, await self._look_up(page))

    async def _look_up(self, page: Page) -> Dates:
        """Raise `Refused`, with a reason that makes clients try again only if that could help."""
        self._reading, url = self._indexes.begin_reading(page, self._client), page.url
        try:
            for _ in range(_MOST_REDIRECTS):
                read = partial(self._read_dates, page, url)
                answer = await self._indexes.fetch(self.permit.connection, url, _own_headers(url, page.accept), read)
                if answer in (401, 403):
                    why = f"It answered {answer}. If it needs a login, give the rule a `credential`."
                    raise _failure(url, self._reason_if_unknown, why)
                if isinstance(answer, int):
                    raise _failure(url, Reason.ORIGIN_ERROR, f"It answered {answer}.")
                if not isinstance(answer, Url):
                    return answer
                if not self._is_within_rule(answer) or (url.scheme, answer.scheme) == ("https", "http"):
                    why = f"It redirects to {answer.scheme}://{answer.destination}, which is not in the rule."
                    raise _failure(url, self._reason_if_unknown, f"{why} Check its `hosts` and its `index`.")
                url = answer
            raise _failure(url, self._reason_if_unknown, "It redirects again and again. Check the rule's `index`.")
        finally:
            self._end_reading(None)

    def _is_within_rule(self, url: Url) -> bool:
        """Each host has a rule of its own, so this is whether that is one for the same registry."""
        rule = self.permit.decide_on(url, self._rule.index).matched
        is_for_registry = bool(rule and rule.content and rule.content.protocol == self._rule.protocol)
        return is_for_registry or url.destination == self._rule.index_url.destination

    async def _read_dates(self, page: Page, url: Url, lookup: RequestPermit, response: Response) -> Dates | Url | int:
        """Return the dates that a look-up has brought, or where to look next, or else its status."""
        if location := _location(url, response):
            return location
        if response.status in _NO_SUCH_PACKAGE:
            self._indexes.keep(page, {})
            return {}
        if response.status != 200:
            return response.status
        index = await self._read_page(lookup.account, response)
        self._share(index)
        return index.dates

    # Reading a page, once for all who want it at the same time.

    async def _read_page(self, account: Account, response: Response) -> IndexPage:
        if response.status != 200:
            raise Unreadable(f"it has the status {response.status}, although the whole page was asked for")
        account.limit = MAX_INDEX
        try:
            body = await read_whole(account, response)
        except ContentTooLarge:
            raise ContentTooLarge(f"it is over {format_size(MAX_INDEX)}, the limit for a package's page") from None
        held = await account.adjust(len(body), 2 * len(body))
        read = partial(read_index, self._rule, self._route, response.headers.get("content-type", ""), body)
        index = await account.run(read, is_quick=len(body) <= QUICK_SIZE)
        await account.adjust(held, index.weight)
        return index

    def _share(self, index: IndexPage) -> None:
        if self._reading:
            self._indexes.keep(self._reading.page, index.dates)
        self._end_reading(index)

    def _end_reading(self, index: IndexPage | None) -> None:
        if self._reading:
            self._indexes.end_reading(self._reading, index)
            self._reading = None

    async def _read_by_another(self, page: Page) -> IndexPage | None:
        """Return the page, if another request is fetching it and succeeds."""
        deadline = time.monotonic() + _TIMEOUT
        while reading := self._indexes.readings.get(page):
            patience = None if reading.client == self._client else deadline - time.monotonic()
            if patience is not None and patience <= 0:
                break
            await asyncio.wait([reading.result], timeout=patience)
            if reading.result.done() and (index := reading.result.result()):
                return index
        return None

    async def _borrow(self, page: Page) -> IndexPage | None:
        """Return another request's page, once it is counted in this one's account. Until then it is not kept alive."""
        account = self.permit.account
        async with _holding_nothing(account):
            if (index := await self._read_by_another(page)) and not account.try_to_take(weight := index.weight):
                reference, index = weakref.ref(index), None
                await account.take(weight)
                if (index := reference()) is None:
                    account.give_back(weight)
        return index

    # The index, as a client sees it.

    def _may_hide(self, name: str) -> bool:
        rule, advisories = self._rule, self.permit.services.advisories
        judges_versions = rule.needs_date(name) or rule.lists_versions_of(name) or advisories.mentions(rule, name)
        return judges_versions and not self.permit.only_reports

    async def _ask_for_page(self, request: Request, name: str, *, is_redirected: bool) -> None:
        """Ask for the whole page. What a client has cached, filtered or not, may be wrong by now."""
        permit, rule = self.permit, self.permit.decision.matched
        assert rule
        self._accept, self._is_head = request.headers.get("accept", "*/*"), request.method == "HEAD"
        target, accept = index_request(self._rule, self._route)
        self._url = url = self._url if is_redirected else replace(self._url, path=target)
        login = None if rule.credential else request.headers.get("authorization")
        request.method, request.target, request.authority = "GET", url.path, ""
        request.headers = _own_headers(url, accept)
        if login:  # Then the page is for this sandbox alone.
            request.headers = request.headers.replacing("Authorization", login)
            return
        page = Page.under(rule, permit.connection.agent, url, accept)
        if page in self._indexes.readings:
            self._index = await self._borrow(page)
        if self._index:
            request.needs_origin = False
        else:
            self._reading = self._indexes.begin_reading(page, self._client)

    async def _show_page(self, response: Response, accept: str) -> None:
        permit, account = self.permit, self.permit.account
        index, self._index = self._index or await self._read_page(account, response), None
        self._share(index)
        try:
            hide = partial(self._hide, index, accept, time.time())
            filtered, refusals = await account.run(hide, is_quick=index.weight <= _QUICK_WEIGHT)
        except ListUnavailable as error:
            raise permit.refuse(Denial(Reason.ADVISORIES_UNAVAILABLE, str(error))) from None
        if filtered.is_gone and refusals:
            raise permit.refuse(next(iter(refusals.values())))
        if refusals:
            permit.note("hidden", {permit.recorder.conceal(name): str(why.reason) for name, why in refusals.items()})
        # With no validator, a client cannot be told later that its copy still holds.
        response.headers = Headers([("Content-Type", filtered.content_type), ("Cache-Control", "no-cache")])
        response.has_body, response.trailers = True, ()
        if filtered.is_gone:
            response.status, response.reason = 404, "Not Found"
        response.set_body(_pieces(account, index, filtered), filtered.length)

    def _hide(self, index: IndexPage, accept: str, now: float) -> tuple[Filtered, dict[str, Decision]]:
        """Return the page without what the rule refuses, and why for the highest few versions. Threads call this."""
        rule, keeps_any = self._rule, False

        def keeps(package: Package) -> bool:
            nonlocal keeps_any
            passes = rule.judge(self._with_advisory(package), now) is None
            keeps_any |= passes
            return passes

        filtered, refusals = index.filtered(self._route, accept, keeps), {}
        ranked = {each: key for each in filtered.hidden if (key := version_key(rule.ecosystem, each.version or ""))}
        for package in filtered.hidden[:1] if filtered.is_gone else nlargest(_MOST_HIDDEN, ranked, ranked.__getitem__):
            operation = package_operation(self._with_advisory(package))
            refusals[printable(str(package))] = judge_packages(self.permit.decision, [operation], now, reports=False)
        is_too_new = any(each.reason is Reason.PACKAGE_TOO_NEW for each in refusals.values())
        if is_too_new and not (keeps_any or any(index.dates.values())):  # An empty page would not tell the user why.
            filtered = replace(filtered, is_gone=True)
        return filtered, {name: each for name, each in refusals.items() if not each.passes}


@asynccontextmanager
async def _holding_nothing(account: Account) -> AsyncIterator[None]:
    """Give back what is set aside for a response while another request is waited for, since that may need the room."""
    held = account.held
    account.give_back(held)
    yield
    await account.take(held)


async def _pieces(account: Account, index: IndexPage, filtered: Filtered) -> Body:
    """Yield the answer. Then keep the index alive until a request that waits for its room has borrowed it."""
    for piece in filtered.pieces():
        yield piece
        await account.pace()
    account.give_back(index.weight)
    await asyncio.sleep(0)  # The ledger grants the room in the next turn of the loop,
    await asyncio.sleep(0)  # and the request that waited runs in the turn after that.


def _own_headers(url: Url, accept: str) -> Headers:
    return Headers(
        [("Host", url.authority), ("User-Agent", _OWN_AGENT), ("Accept", accept), ("Accept-Encoding", "gzip")]
    )


def _location(url: Url, response: Response) -> Url | None:
    """Return where a response redirects to, if it does so plainly."""
    location = response.headers.get("location", "") if response.status in _REDIRECTS else ""
    if not (location and location.isascii() and location.isprintable()):
        return None
    try:
        whole = urljoin(f"{url.scheme}://{url.destination}{url.path}", location.replace(" ", "%20"))
        return parse_url(whole.partition("#")[0])
    except ValueError:
        return None


def _failure(url: Url, reason: Reason, why: str) -> Refused:
    return Refused(Decision.refusal(reason, why, url.destination))
