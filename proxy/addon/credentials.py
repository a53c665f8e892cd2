"""Putting a secret into a request, and keeping it out of the head of the response."""

import re
from urllib.parse import quote, quote_plus

from mitmproxy import http

from proxy.gate.connection import Passage
from proxy.policy.terms import Credential

_REDACTED = b"REDACTED"


class Injection:
    def __init__(self, credential: Credential, secret: str) -> None:
        self._header = credential.header
        self._value = credential.header_value(secret)
        plain = {secret, self._value.removeprefix("Basic ").rstrip("=")} if credential.basic is not None else {secret}
        forms = {form for text in plain for form in (text, quote(text), quote(text, safe=""), quote_plus(text))}
        self._forms = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))).encode(), re.IGNORECASE)

    @classmethod
    def of(cls, passage: Passage) -> "Injection | None":
        rule = passage.decision.matched
        return cls(rule.credential, passage.secret) if rule and rule.credential and passage.secret else None

    def add_to(self, request: http.Request) -> None:
        """In place of all that the sandbox sent under that name, in any spelling that an origin may take for it."""
        for name in list(request.headers):
            if name.lower().replace("_", "-") == self._header.lower().replace("_", "-"):
                del request.headers[name]
        request.headers[self._header] = self._value

    def hide_from(self, request: http.Request, response: http.Response) -> None:
        """The request has been sent, and whoever sees the flow from here on has no need of the secret."""
        request.headers[self._header] = _REDACTED
        response.headers.fields = tuple(
            (self._redact(name), self._redact(value)) for name, value in response.headers.fields
        )
        response.data.reason = self._redact(response.data.reason)

    def _redact(self, text: bytes) -> bytes:
        return self._forms.sub(_REDACTED, text)
