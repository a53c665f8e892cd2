"""Keeping a secret out of the heads and the trailers of a response. Bodies are not scanned."""

import re
from collections.abc import Iterable
from itertools import chain
from urllib.parse import quote, quote_plus

from msgspec.structs import replace

from egressgate.proxy.http.filters.base import Filter
from egressgate.proxy.http.messages import End, Fields, Headers, ResponseHead, ResponsePart
from egressgate.proxy.policy.credentials import Credential

_REDACTED = "REDACTED"


class Redact(Filter):
    """It keeps nothing of an exchange, so one can serve every request that has the same secret."""

    def __init__(self, credential: Credential, secret: str) -> None:
        plain = {secret}
        if credential.basic is not None:
            plain.add(credential.header_value(secret).removeprefix("Basic ").rstrip("="))
        forms = {form.lower() for text in plain for form in (text, quote(text), quote(text, safe=""), quote_plus(text))}
        self._forms = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._forms)), re.IGNORECASE)

    def response(self, part: ResponsePart) -> Iterable[ResponsePart]:
        if isinstance(part, ResponseHead) and self._is_in(part.reason, *chain.from_iterable(part.headers.fields)):
            headers = Headers(self._redacted(part.headers.fields))
            return (replace(part, reason=self._pattern.sub(_REDACTED, part.reason), headers=headers),)
        if isinstance(part, End) and part.trailers:
            return (replace(part, trailers=self._redacted(part.trailers)),)
        return (part,)

    def _is_in(self, *texts: str) -> bool:
        return any(map("\n".join(texts).lower().__contains__, self._forms))

    def _redacted(self, fields: Fields) -> Fields:
        return [(self._pattern.sub(_REDACTED, name), self._pattern.sub(_REDACTED, value)) for name, value in fields]
