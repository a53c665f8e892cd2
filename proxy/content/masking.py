"""Overwriting a secret in a stream of bytes. The stream keeps its length, so what describes it stays true."""

import html
import json
import re
from collections.abc import Sequence
from urllib.parse import quote, quote_plus

REDACTED = "REDACTED"


def spellings_of(secret: str) -> set[str]:
    """Return the secret as an origin might write it in a URL, in JSON or in HTML."""
    quoted, in_json = {quote(secret), quote(secret, safe=""), quote_plus(secret)}, json.dumps(secret)[1:-1]
    quoted.add(quote(quote(secret, safe=""), safe=""))  # A redirect may hold the request's URL in a parameter.
    in_lower_case = {re.sub("%..", lambda match: match[0].lower(), each) for each in quoted}
    in_go = re.sub("[<>&]", lambda match: f"\\u{ord(match[0]):04x}", in_json)
    return {secret, *quoted, *in_lower_case, in_json, in_json.replace("/", "\\/"), in_go, html.escape(secret)}


class Masker:
    __slots__ = ("_holds_back", "_secrets", "has_masked", "rest")

    def __init__(self, secrets: Sequence[bytes], *, holds_back: bool = True) -> None:
        """`secrets` has the longest first."""
        self._secrets, self._holds_back = secrets, holds_back
        self.has_masked = False
        self.rest = b""
        """The last bytes, for as long as they could be the start of a secret. Nothing else is ever delayed."""

    def feed(self, data: bytes) -> bytes:
        data = self.rest + data
        for secret in self._secrets:
            if secret in data:
                data, self.has_masked = (
                    data.replace(secret, REDACTED.encode().ljust(len(secret), b"*")[: len(secret)]),
                    True,
                )
        end = min(_start_of(secret, data) for secret in self._secrets) if self._holds_back else len(data)
        self.rest = data[end:]
        return data[:end]


def _start_of(secret: bytes, data: bytes) -> int:
    """Return where the longest end of the data begins that the secret starts with."""
    at = data.find(secret[0], max(len(data) - len(secret) + 1, 0))
    while at >= 0 and not secret.startswith(data[at:]):
        at = data.find(secret[0], at + 1)
    return len(data) if at < 0 else at
