"""Plain HTTP through a corporate proxy, which reads the request itself and so wants a whole URL and its login."""

from collections.abc import Iterable, Iterator
from functools import cache

from msgspec.structs import replace

from egressgate.proxy.content.masking import BlockMasker, Masker
from egressgate.proxy.http.filters.base import Filter, Wait
from egressgate.proxy.http.filters.decompression import Decompress
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.filters.redaction import Searches
from egressgate.proxy.http.messages import End, RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.net.endpoints import UpstreamError
from egressgate.proxy.policy.credentials import Credential, Secret


class ThroughUpstream(Filter):
    def __init__(self, permit: RequestPermit, authorization: str | None) -> None:
        self._permit, self._authorization = permit, authorization
        self._error_page: _ErrorPage | None = None

    def request(self, part: RequestPart) -> Iterable[RequestPart]:
        if not isinstance(part, RequestHead):
            return (part,)
        url = f"http://{str(self._permit.destination).removesuffix(':80')}{part.target}"
        headers = (
            part.headers.replacing("Proxy-Authorization", self._authorization) if self._authorization else part.headers
        )
        return (replace(part, target=url, headers=headers),)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart | Wait]:
        if isinstance(part, ResponseHead):
            if part.status == 407 or "x-squid-error" in part.headers:
                error = UpstreamError.of_status(part.status)
                raise self._permit.fail(error.reason, str(error))
            if part.status >= 400 and self._authorization:
                self._error_page = _ErrorPage(self._permit, _searches_for(self._authorization))
        return self._error_page.redact(part) if self._error_page else (part,)


class _ErrorPage:
    """An error may be the upstream's own page, and those often quote the request, with the login."""

    def __init__(self, permit: RequestPermit, searches: Searches) -> None:
        self._permit, self._searches, self._decompress = permit, searches, Decompress(permit)
        self._masker = Masker(searches.in_bodies)

    def redact(self, encoded: ResponsePart) -> Iterator[ResponsePart | Wait]:
        for part in self._decompress.response(encoded):
            if isinstance(part, ResponseHead):
                if self._decompress.is_decoding:
                    self._masker = BlockMasker(self._searches.in_bodies, None)
                yield self._searches.head(part)
            elif isinstance(part, bytes):
                for piece in filter(None, self._masker.feed(part)):
                    yield from (piece, Wait(self._permit.bodies.pause))
            elif isinstance(part, End):
                yield from filter(None, [self._masker.finish()])
                yield replace(part, trailers=self._searches.fields(part.trailers))
            else:
                yield part


@cache
def _searches_for(authorization: str) -> Searches:
    return Searches((Credential("upstream"), Secret(authorization.removeprefix("Basic ").rstrip("="))))
