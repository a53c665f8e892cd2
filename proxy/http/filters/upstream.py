"""Plain HTTP through a corporate proxy, which reads the request itself and so wants a whole URL and its login."""

from collections.abc import Iterable

from msgspec.structs import replace

from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import RequestHead, RequestPart, ResponseHead, ResponsePart
from egressgate.proxy.net.endpoints import UpstreamError


class ThroughUpstream(Filter):
    def __init__(self, permit: RequestPermit, authorization: str | None) -> None:
        self._permit, self._authorization = permit, authorization

    def request(self, part: RequestPart) -> Iterable[RequestPart]:
        if not isinstance(part, RequestHead):
            return (part,)
        url = f"http://{str(self._permit.destination).removesuffix(':80')}{part.target}"
        headers = (
            part.headers.replacing("Proxy-Authorization", self._authorization) if self._authorization else part.headers
        )
        return (replace(part, target=url, headers=headers),)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart]:
        if isinstance(part, ResponseHead) and (part.status == 407 or "x-squid-error" in part.headers):
            error = UpstreamError.of_status(part.status)
            raise self._permit.fail(error.reason, str(error))
        return (part,)
