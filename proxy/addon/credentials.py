"""Putting a secret into a request, and keeping it out of the head and the trailers of the response."""

import re
from urllib.parse import quote, quote_plus

from mitmproxy import http

from egressgate.proxy.gate.connection import Permit
from egressgate.proxy.policy.credentials import Credential
from egressgate.proxy.policy.stripping import Stripper
from egressgate.proxy.policy.targets import encode

_REDACTED = b"REDACTED"


class Injection:
    def __init__(self, credential: Credential, secret: str) -> None:
        self._stripper = Stripper(credential)
        self._header = credential.header
        self._value = credential.header_value(secret)
        plain = {secret, self._value.removeprefix("Basic ").rstrip("=")} if credential.basic is not None else {secret}
        forms = {form for text in plain for form in (text, quote(text), quote(text, safe=""), quote_plus(text))}
        self._forms = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))).encode(), re.IGNORECASE)

    @classmethod
    def of(cls, permit: Permit) -> "Injection | None":
        rule = permit.decision.matched
        return cls(rule.credential, permit.secret) if rule and rule.credential and permit.secret else None

    def add_to(self, request: http.Request) -> None:
        """Put the secret in place of the sandbox's own credentials."""
        request.path = self._stripper.target(request.path)
        self.strip(request.headers)
        if self._stripper.adds_secret(request.headers.items(multi=True)):
            request.headers[self._header] = self._value

    def strip(self, headers: http.Headers) -> None:
        rest = self._stripper.headers(headers.items(multi=True))
        headers.fields = tuple((encode(name), encode(value)) for name, value in rest)

    def hide_from(self, request: http.Request, response: http.Response) -> None:
        """The request has been sent, and whoever sees the flow from here on has no need of the secret."""
        request.headers[self._header] = _REDACTED
        for headers in filter(None, (response.headers, response.trailers)):
            headers.fields = tuple((self._redact(name), self._redact(value)) for name, value in headers.fields)
        response.data.reason = self._redact(response.data.reason)

    def _redact(self, text: bytes) -> bytes:
        return self._forms.sub(_REDACTED, text)
