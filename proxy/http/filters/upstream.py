"""Plain HTTP through a corporate proxy, which reads the request itself and so wants a whole URL and its login."""

from functools import cache

from egressgate.proxy.content.masking import BlockMasker, Masker
from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.filters.bodies import decompress
from egressgate.proxy.http.filters.redaction import Searches, redact
from egressgate.proxy.http.messages import Request, Response
from egressgate.proxy.net.endpoints import UpstreamError
from egressgate.proxy.policy.credentials import Credential, Secret


class ThroughUpstream(Filter):
    @property
    def _authorization(self) -> str | None:
        upstream = self.permit.services.upstream
        return upstream.authorization if upstream else None

    async def request(self, request: Request) -> None:
        request.target = f"http://{str(self.permit.destination).removesuffix(':80')}{request.target}"
        if self._authorization:
            request.headers = request.headers.replacing("Proxy-Authorization", self._authorization)

    async def response(self, response: Response) -> None:
        if response.status == 407 or "x-squid-error" in response.headers:
            error = UpstreamError.of_status(response.status)
            raise self.permit.fail(error.reason, str(error))
        # An error may be the upstream's own page, and those often quote the request, with the login.
        if response.status >= 400 and self._authorization:
            searches, is_decoded = _searches_for(self._authorization), decompress(self.permit.account, response)
            masker = BlockMasker(searches.in_bodies, None) if is_decoded else Masker(searches.in_bodies)
            redact(self.permit, response, searches, masker)


@cache
def _searches_for(authorization: str) -> Searches:
    return Searches((Credential("upstream"), Secret(authorization.removeprefix("Basic ").rstrip("="))))
