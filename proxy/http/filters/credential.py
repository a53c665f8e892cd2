"""Putting a rule's secret into a request, in place of the sandbox's own credentials."""

from collections.abc import Iterable
from functools import lru_cache

from msgspec.structs import replace

from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.filters.permit import RequestPermit
from egressgate.proxy.http.messages import End, Fields, Headers, RequestHead, RequestPart
from egressgate.proxy.policy.credentials import Credential
from egressgate.proxy.policy.stripping import Stripper

stripper_for = lru_cache(maxsize=256)(Stripper)


class AddCredential(Filter):
    __slots__ = ("_credential", "_permit", "_stripper")

    def __init__(self, permit: RequestPermit, credential: Credential) -> None:
        self._permit, self._credential, self._stripper = permit, credential, stripper_for(credential)

    def request(self, part: RequestPart) -> Iterable[RequestPart]:
        if isinstance(part, RequestHead):
            fields = self._stripper.headers(part.headers.fields)
            if self._stripper.adds_secret(fields):
                assert self._permit.secret
                fields.append((self._credential.header, self._credential.header_value(self._permit.secret)))
            return (replace(part, target=self._stripper.target(part.target), headers=self._end_to_end(fields)),)
        if isinstance(part, End) and part.trailers:
            return (End(self._stripper.headers(part.trailers)),)
        return (part,)

    def _end_to_end(self, fields: Fields) -> Headers:
        """The next hop drops a header that Connection names, so a client could have the secret taken off again."""
        headers, added = Headers(fields), self._credential.header.lower()
        if added not in (named := headers.words("connection")):
            return headers
        rest = ", ".join(name for name in named if name != added)
        return headers.replacing("Connection", rest) if rest else headers.without(("connection",))
